#include "plugins/common/shuffle.h"

#include "plugins/common/arguments.h"

static bool swaps_groups(const opd_node *transpose)
{
    int permutation[OPD_MAX_RANK];

    (void)transpose_permutation(transpose, permutation, NULL);
    for (int axis = 0; axis < transpose->inputs[0]->rank; axis++) {
        if (permutation[axis] != (axis == 1 || axis == 2 ? 3 - axis : axis)) {
            return false;
        }
    }
    return true;
}

void shuffle_claim(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    const opd_value *input = node->inputs[0];
    const opd_value *grouped = node->outputs[0];
    const opd_node *transpose = value_sole_consumer(grouped);

    (void)kernel;
    if (input->rank < 2 || input->rank == OPD_MAX_RANK || grouped->rank < 3 ||
        value_count(input) == 0 || grouped->shape[0] != input->shape[0] ||
        grouped->shape[1] * grouped->shape[2] != input->shape[1] ||
        !node_is(transpose, "Transpose") || !swaps_groups(transpose)) {
        return;
    }
    const opd_node *merge = value_sole_consumer(transpose->outputs[0]);

    if (!node_is(merge, "Reshape") || !value_same_shape(merge->outputs[0], input)) {
        return;
    }
    offer->take(offer, &(opd_region){
                           .size = sizeof(opd_region),
                           .nodes = (const opd_node *[]){node, transpose, merge},
                           .node_count = 3,
                           .inputs = &input,
                           .input_count = 1,
                           .heaviest = 1,
                           .tag = (uint64_t)grouped->shape[1],
                       });
}

void block_views(const opd_node *node, opd_tensor *deep, opd_tensor *wide)
{
    bool channels_first = strcmp(node_string(node, "mode", "DCR"), "CRD") == 0;
    int64_t block = node_int(node, "blocksize", 1);
    int64_t channel_step = deep->strides[1] * (channels_first ? block * block : 1);
    int64_t block_step = deep->strides[1] * (channels_first ? 1 : wide->shape[1]);
    const int64_t strides[] = {deep->strides[0],   channel_step,     deep->strides[2],
                               block_step * block, deep->strides[3], block_step};
    opd_tensor rows = tensor_split(wide, 3, deep->shape[3]);

    *wide = tensor_split(&rows, 2, deep->shape[2]);
    deep->rank = wide->rank;
    memcpy(deep->shape, wide->shape, sizeof wide->shape);
    memcpy(deep->strides, strides, sizeof strides);
}
