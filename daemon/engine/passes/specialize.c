/* Copies a stage of a graph for one set of input shapes. */
#include <stdlib.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/engine/graph/move.h"
#include "daemon/engine/passes/stages.h"

struct copying {
    struct graph *copy;
    struct value **copies; /* by the original's id */
    const struct folding *folding;
    opd_error *error;
};

static struct value *add_copy(struct copying *copying, const struct value *original)
{
    struct value *value = graph_add_value(copying->copy, original->base.name);

    if (!value) {
        (void)FAIL_NO_MEMORY(copying->error);
    }
    return copying->copies[original->id] = value;
}

/* Constants are copied on first use. */
static struct value *copy_of(struct copying *copying, const struct value *original)
{
    const opd_value *base = &original->base;

    if (copying->copies[original->id]) {
        return copying->copies[original->id];
    }
    struct value *value = add_copy(copying, original);
    if (!value || value_set_shape(value, base->dtype, base->rank, base->shape, copying->error) ||
        value_set_constant(value, constant_retain(original->constant), copying->error)) {
        return NULL;
    }
    return value;
}

static opd_status copy_input(struct copying *copying, const struct value *original,
                             const opd_tensor *tensor, bool keyed)
{
    struct value *value = add_copy(copying, original);

    if (!value ||
        value_set_shape(value, tensor->dtype, tensor->rank, tensor->shape, copying->error)) {
        return copying->error->status;
    }
    if (!graph_add_input(copying->copy, value)) {
        return FAIL_NO_MEMORY(copying->error);
    }
    if (!keyed) {
        return OPD_OK;
    }
    if (value_set_constant(value, constant_new(value_bytes(value)), copying->error)) {
        return copying->error->status;
    }
    opd_tensor dense = value_tensor(value, value->constant->data);
    move_tensor(copying->folding->registry->host, &dense, tensor);
    return OPD_OK;
}

static bool is_foldable(const struct node *node)
{
    /* CastLike takes only a dtype from its second input. */
    size_t count = node_has_op(node, "CastLike") ? 1 : node->base.input_count;

    if ((node->declaration->table.flags & OPD_OPERATOR_SHAPE_ONLY) || node_is_empty(node)) {
        return true;
    }
    for (size_t i = 0; i < count; i++) {
        if (node_in(node, i) && !node_in(node, i)->constant) {
            return false;
        }
    }
    return true;
}

/* Whether the node gathers every element of a vector, in order. */
static bool gathers_all(const struct node *node)
{
    const struct value *data = node_in(node, 0);
    const struct value *indices = node_in(node, 1);

    if (!node_has_op(node, "Gather") || data->base.rank != 1 || !indices->constant ||
        !indices->constant->data || indices->base.dtype != OPD_INT64 ||
        opd_shape_count(indices->base.rank, indices->base.shape) != data->base.shape[0]) {
        return false;
    }
    for (int64_t i = 0; i < data->base.shape[0]; i++) {
        if (((const int64_t *)indices->constant->data)[i] != i) {
            return false;
        }
    }
    return true;
}

/* PyTorch exports as_strided as such a Gather. As a Reshape it is a view, and can be batched. */
static opd_status turn_into_reshape(struct copying *copying, struct node *node)
{
    const struct declaration *reshape =
        registry_find(copying->folding->registry, "", "Reshape", node->base.opset);
    const opd_value *output = node->base.outputs[0];
    int64_t rank = output->rank;

    if (!reshape || reshape->table.min_inputs != 2) {
        return OPD_OK;
    }
    struct value *target = graph_add_constant(copying->copy, node->inputs[1]->name, OPD_INT64, 1,
                                              &rank, copying->error);
    if (!target) {
        return copying->error->status;
    }
    memcpy(target->constant->data, output->shape, value_bytes(target));
    node->inputs[1] = &target->base;
    node->declaration = reshape;
    node->base.declaration = &reshape->table;
    node->base.op = reshape->table.name;
    node->base.attribute_count = 0;
    return OPD_OK;
}

static opd_status copy_node(struct copying *copying, const struct node *original)
{
    struct node *node = graph_copy_node(copying->copy, original);

    if (!node) {
        return FAIL_NO_MEMORY(copying->error);
    }
    for (size_t i = 0; i < node->base.input_count; i++) {
        if (node->inputs[i]) {
            const struct value *input = copy_of(copying, node_in(original, i));
            if (!input) {
                return copying->error->status;
            }
            node->inputs[i] = &input->base;
        }
    }
    for (size_t i = 0; i < node->base.output_count; i++) {
        struct value *output = add_copy(copying, node_out(original, i));
        if (!output) {
            return copying->error->status;
        }
        node_set_output(node, i, output);
    }
    if (node_infer(node, copying->error)) {
        return copying->error->status;
    }
    if (is_foldable(node)) {
        return fold_node(copying->folding, node, copying->error);
    }
    return gathers_all(node) ? turn_into_reshape(copying, node) : OPD_OK;
}

static opd_status copy_stage(struct copying *copying, const struct stage *stage,
                             const opd_tensor *inputs, const bool *wanted)
{
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < stage->input_count; i++) {
        status = copy_input(copying, stage->inputs[i], &inputs[i], stage->keyed[i]);
    }
    for (size_t i = 0; !status && i < stage->node_count; i++) {
        status = copy_node(copying, stage->nodes[i]);
    }
    for (size_t i = 0; !status && i < stage->output_count; i++) {
        if (!wanted || wanted[i]) {
            struct value *output = copy_of(copying, stage->outputs[i]);
            if (!output) {
                return copying->error->status;
            }
            status =
                graph_add_output(copying->copy, output) ? OPD_OK : FAIL_NO_MEMORY(copying->error);
        }
    }
    return status ? status : graph_link(copying->copy, copying->error);
}

opd_status stage_specialize(struct graph *copy, const struct graph *graph,
                            const struct stage *stage, const opd_tensor *inputs, const bool *wanted,
                            const struct folding *folding, opd_error *error)
{
    struct copying copying = {copy, calloc(graph->value_count + 1, sizeof(struct value *)), folding,
                              error};
    opd_status status =
        copying.copies ? copy_stage(&copying, stage, inputs, wanted) : FAIL_NO_MEMORY(error);

    free(copying.copies);
    return status;
}
