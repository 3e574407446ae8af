/* The signatures and prices of kernels that take any strides. */
#include "plugins/reference/core/operator.h"

/* Nanoseconds. Every element is widened on its own, and arithmetic is scalar and in double. */
#define COST_OF_CALL 2000.0
#define COST_OF_ELEMENT 2.0
#define COST_OF_OPERATION 1.5

const opd_signature strided_any[1] = {
    {INPUTS(STRIDED(OPD_ALL_DTYPES)), OUTPUTS(STRIDED(OPD_ALL_DTYPES))},
};
const opd_signature strided_numbers[1] = {
    {INPUTS(STRIDED(NUMERIC_DTYPES)), OUTPUTS(STRIDED(NUMERIC_DTYPES))},
};
const opd_signature strided_floats[1] = {
    {INPUTS(STRIDED(OPD_FLOAT_DTYPES)), OUTPUTS(STRIDED(OPD_FLOAT_DTYPES))},
};

struct traffic {
    double total;
    double largest;
};

static void traffic_add(struct traffic *traffic, const opd_value *const *values, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        double elements = values[i] ? (double)value_count(values[i]) : 0;

        traffic->total += elements;
        traffic->largest = fmax(traffic->largest, elements);
    }
}

static struct traffic traffic_of(const opd_node *node)
{
    struct traffic traffic = {0};

    traffic_add(&traffic, node->inputs, node->input_count);
    traffic_add(&traffic, node->outputs, node->output_count);
    return traffic;
}

opd_status estimate_plain(const opd_call *call, double flops, opd_estimate *estimate)
{
    estimate->flops = flops;
    estimate->cost =
        COST_OF_CALL + COST_OF_ELEMENT * traffic_of(call->node).total + COST_OF_OPERATION * flops;
    return OPD_OK;
}

opd_status supports_any(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    (void)error;
    return estimate_plain(call, traffic_of(call->node).largest, estimate);
}

opd_status reserve_doubles(opd_call *call, double count, opd_error *error)
{
    if (count >= fmin(0x1p45, (double)(SIZE_MAX / sizeof(double)))) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "the node needs %g bytes of workspace",
                        count * sizeof(double));
    }
    call->workspace_bytes = (size_t)count * sizeof(double);
    return OPD_OK;
}
