/* Any convolution, as a matrix product whose rows are read in place through a table of pixels. */
#include "plugins/simd/layer.h"

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct conv conv;
    opd_status status = conv_read(&conv, call, error);

    if (!status) {
        layer_estimate(&conv, estimate);
    }
    return status;
}

static opd_status prepare(opd_call *call, opd_error *error)
{
    struct conv conv;
    opd_status status = conv_read(&conv, call, error);

    return status ? status : layer_prepare(call, &conv, error);
}

static opd_status bind(opd_call *call, opd_error *error)
{
    struct conv conv;
    opd_status status = conv_read(&conv, call, error);

    return status ? status : layer_bind(call, &conv, error);
}

static opd_status run(const opd_call *call, opd_error *error)
{
    struct target target = conv_target(call);

    (void)error;
    layer_run(call, pixel_pitch(call->inputs[TAIL_INPUT_X]), &target);
    return OPD_OK;
}

static const opd_signature signatures[] = {
    {INPUTS(PIXELS, PACKED, PACKED, PACKED, PIXELS_WITH(OPD_OPERAND_IN_PLACE)),
     OUTPUTS(EITHER_PIXELS)},
};

static const opd_kernel kernels[] = {
    {
        PACKING_KERNEL,
        .name = TWIN("direct"),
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
