/* Batch rules that many operators share.
 *
 * Every rule keeps one invariant: the indices of a batched tensor that belong to one sample, taken
 * in order, hold the tensor which that sample would give alone. */
#include "plugins/reference/core/operator.h"

bool batch_none_from(const opd_node *node, const opd_batch *inputs, size_t first)
{
    for (size_t i = first; i < node->input_count; i++) {
        if (inputs[i].kind != OPD_BATCH_NONE) {
            return false;
        }
    }
    return true;
}

bool batch_along(const opd_node *node, uint32_t axes, const opd_batch *inputs, opd_batch *outputs)
{
    if (inputs[0].kind != OPD_BATCH_AXIS || (axes & OPD_BIT(inputs[0].axis))) {
        return false;
    }
    for (size_t i = 0; i < node->output_count; i++) {
        outputs[i] = inputs[0];
    }
    return batch_none_from(node, inputs, 1);
}

bool batch_join(opd_batch *result, opd_batch operand, int shift)
{
    if (operand.kind != OPD_BATCH_AXIS) {
        return operand.kind == OPD_BATCH_NONE;
    }
    if (result->kind == OPD_BATCH_NONE) {
        *result = batch_at(operand.axis + shift, operand.inner);
    }
    return result->axis == operand.axis + shift && result->inner == operand.inner;
}

/* Whether an operand either has the result's samples or is repeated along their axis. */
static bool batch_repeats(opd_batch result, opd_batch operand, const opd_value *value, int shift)
{
    int axis = result.axis - shift;

    return operand.kind == OPD_BATCH_AXIS || !value || axis < 0 || axis >= value->rank ||
           value->shape[axis] == 1;
}

static int pointwise_shift(const opd_node *node, size_t input)
{
    const opd_value *value = node->inputs[input];
    int legacy = input == 1 ? legacy_broadcast_shift(node) : 0;

    return value ? node->outputs[0]->rank - value->rank - legacy : 0;
}

bool batch_pointwise(const opd_node *node, int64_t samples, const opd_batch *inputs,
                     opd_batch *outputs)
{
    opd_batch result = {0};

    (void)samples;
    for (size_t i = 0; i < node->input_count; i++) {
        if (!batch_join(&result, inputs[i], pointwise_shift(node, i))) {
            return false;
        }
    }
    for (size_t i = 0; i < node->input_count; i++) {
        if (!batch_repeats(result, inputs[i], node->inputs[i], pointwise_shift(node, i))) {
            return false;
        }
    }
    for (size_t i = 0; i < node->output_count; i++) {
        outputs[i] = result;
    }
    return true;
}

bool batch_images(const opd_node *node, int64_t samples, const opd_batch *inputs,
                  opd_batch *outputs)
{
    (void)samples;
    return batch_along(node, ~OPD_BIT(0), inputs, outputs);
}

bool batch_mapped(const opd_node *node, axis_map *map, const opd_batch *inputs, opd_batch *outputs)
{
    opd_batch result = {0};

    for (size_t i = 0; i < node->input_count; i++) {
        int target = inputs[i].kind == OPD_BATCH_AXIS ? map(node, i, inputs[i].axis) : 0;

        if (target < 0 || !batch_join(&result, inputs[i], target - inputs[i].axis)) {
            return false;
        }
    }
    for (size_t i = 0; i < node->input_count; i++) {
        for (int axis = 0; node->inputs[i] && axis < node->inputs[i]->rank; axis++) {
            bool has_samples = inputs[i].kind == OPD_BATCH_AXIS && inputs[i].axis == axis;

            if (map(node, i, axis) == result.axis && !has_samples &&
                node->inputs[i]->shape[axis] != 1) {
                return false;
            }
        }
    }
    for (size_t i = 0; i < node->output_count; i++) {
        outputs[i] = result;
    }
    return true;
}
