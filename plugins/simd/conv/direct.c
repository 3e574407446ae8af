/* The kernel for any convolution, which runs on igemm.h. */
#include "plugins/simd/conv/igemm.h"

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct conv conv;
    opd_status status = conv_read(&conv, call, error);

    if (!status) {
        igemm_estimate(&conv, estimate);
    }
    return status;
}

static opd_status prepare(opd_call *call, opd_error *error)
{
    struct conv conv;
    opd_status status = conv_read(&conv, call, error);

    return status ? status : igemm_prepare(call, &conv, error);
}

static opd_status bind(opd_call *call, opd_error *error)
{
    struct conv conv;
    opd_status status = conv_read(&conv, call, error);

    return status ? status : igemm_bind(call, &conv, error);
}

static opd_status run(const opd_call *call, opd_error *error)
{
    struct epilogue_target target = conv_target(call);

    (void)error;
    igemm_run(call, pixel_pitch(call->inputs[FUSED_INPUT_X]), &target);
    return OPD_OK;
}

static const opd_signature signatures[] = {
    {INPUTS(PIXELS, PACKED, PACKED, PACKED, PIXELS_WITH(OPD_OPERAND_IN_PLACE)),
     OUTPUTS(EITHER_PIXELS)},
};

static const opd_kernel kernels[] = {
    {
        PACKING_KERNEL,
        .name = WITH_DTYPE("direct"),
        .op = "Conv",
        .fuses = "Conv" CONV_FUSES,
        .flags = OPD_KERNEL_THREADED,
        SIGNATURES(signatures),
        .claim = conv_claim,
        .supports = supports,
        .prepare = prepare,
        .bind = bind,
        .run = run,
    },
};

DEFINE_TABLE(direct, kernels);
