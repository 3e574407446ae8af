/* Each node on half floats gets float32 copies of its inputs and outputs, and a Cast back to the
 * original of each output. Linking then drops the casts that nobody reads. */
#include <stdlib.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/engine/passes/passes.h"

enum {
    ONNX_FLOAT = 1,
    ONNX_FLOAT16 = 10,
    ONNX_BFLOAT16 = 16
};

struct widening {
    const struct folding *folding;
    const struct declaration *cast;
    struct graph *graph;
    struct value **widened; /* by id, for the values that the graph came with */
    opd_error *error;
};

static bool is_half(const struct value *value)
{
    return value && (value->base.dtype == OPD_FLOAT16 || value->base.dtype == OPD_BFLOAT16);
}

static bool is_heavy_half(const struct node *node)
{
    static const char *const heavy[] = {"Conv", "ConvTranspose", "Gemm", "MatMul"};

    for (size_t i = 0; i < COUNT_OF(heavy); i++) {
        if (node_has_op(node, heavy[i])) {
            return is_half(node_in(node, 0));
        }
    }
    return false;
}

static bool wants_widening(const struct node *node)
{
    bool half = false;

    for (size_t i = 0; i < node->base.input_count; i++) {
        half |= is_half(node_in(node, i));
    }
    return half && !node->base.domain[0] && !node_has_op(node, "CastLike");
}

static struct node *add_cast(struct widening *widening, struct value *from, struct value *to,
                             opd_dtype dtype)
{
    static const int64_t codes[] = {ONNX_FLOAT, ONNX_FLOAT16, ONNX_BFLOAT16};
    static const opd_attribute targets[] = {
        {"to", OPD_ATTRIBUTE_INT, 1, {.ints = &codes[0]}},
        {"to", OPD_ATTRIBUTE_INT, 1, {.ints = &codes[1]}},
        {"to", OPD_ATTRIBUTE_INT, 1, {.ints = &codes[2]}},
    };
    static const opd_attribute *const lists[] = {
        [OPD_FLOAT32] = &targets[0], [OPD_FLOAT16] = &targets[1], [OPD_BFLOAT16] = &targets[2]};
    struct node *node = to ? graph_add_node(widening->graph, widening->cast, OPD_OPSET_NEWEST,
                                            from->base.name, 1, 1)
                           : NULL;

    if (!node) {
        (void)FAIL_NO_MEMORY(widening->error);
        return NULL;
    }
    node->origin = SIZE_MAX;
    node->inputs[0] = &from->base;
    node->base.attributes = &lists[dtype];
    node->base.attribute_count = 1;
    node_set_output(node, 0, to);
    return node_infer(node, widening->error) ? NULL : node;
}

/* A constant keeps its float32 copy, so that every plan of the model shares the packing made from
 * it. */
static opd_status widen_constant(struct widening *widening, struct node *cast)
{
    struct constant *narrow = node_in(cast, 0)->constant;
    struct value *wide = node_out(cast, 0);

    if (narrow->wide) {
        return value_set_constant(wide, constant_retain(narrow->wide), widening->error);
    }
    if (fold_node(widening->folding, cast, widening->error)) {
        return widening->error->status;
    }
    narrow->wide = constant_retain(wide->constant);
    if (narrow->store) {
        constant_spill(wide->constant, widening->folding->spill);
    }
    return OPD_OK;
}

static struct value *widened_value(struct widening *widening, struct value *value)
{
    if (!widening->widened[value->id]) {
        struct value *wide = graph_add_value(widening->graph, value->base.name);
        struct node *cast = add_cast(widening, value, wide, OPD_FLOAT32);

        if (!cast || (value->constant && widen_constant(widening, cast))) {
            return NULL;
        }
        widening->widened[value->id] = wide;
    }
    return widening->widened[value->id];
}

/* Appends a copy of the node, which is widened if need be. */
static opd_status append(struct widening *widening, struct node *old)
{
    bool widen = wants_widening(old);

    for (size_t i = 0; widen && i < old->base.input_count; i++) {
        if (is_half(node_in(old, i))) {
            const struct value *wide = widened_value(widening, node_in(old, i));
            if (!wide) {
                return widening->error->status;
            }
            old->inputs[i] = &wide->base;
        }
    }
    struct node *node = graph_copy_node(widening->graph, old);
    if (!node) {
        return FAIL_NO_MEMORY(widening->error);
    }
    for (size_t i = 0; i < old->base.output_count; i++) {
        struct value *output = node_out(old, i);

        if (widen && is_half(output)) {
            output = graph_add_value(widening->graph, output->base.name);
        }
        if (!output) {
            return FAIL_NO_MEMORY(widening->error);
        }
        node_set_output(node, i, output);
    }
    if (widen && node_infer(node, widening->error)) {
        return widening->error->status;
    }
    for (size_t i = 0; i < old->base.output_count; i++) {
        struct value *narrow = node_out(old, i);
        struct value *wide = node_out(node, i);

        if (wide != narrow) {
            widening->widened[narrow->id] = is_half(wide) ? NULL : wide;
            if (!add_cast(widening, wide, narrow, narrow->base.dtype)) {
                return widening->error->status;
            }
        }
    }
    return OPD_OK;
}

opd_status widen_halves(const struct folding *folding, struct graph *graph, opd_error *error)
{
    struct widening widening = {folding,
                                registry_find(folding->registry, "", "Cast", OPD_OPSET_NEWEST),
                                graph, NULL, error};
    struct node **nodes = graph->nodes;
    size_t count = graph->node_count;
    bool heavy = false;

    for (size_t i = 0; i < count; i++) {
        heavy |= is_heavy_half(nodes[i]);
    }
    if (!heavy || !widening.cast) {
        return OPD_OK;
    }
    widening.widened = calloc(graph->value_count, sizeof *widening.widened);
    opd_status status = widening.widened ? OPD_OK : FAIL_NO_MEMORY(error);
    graph->nodes = NULL;
    graph->node_count = 0;
    for (size_t i = 0; !status && i < count; i++) {
        status = append(&widening, nodes[i]);
    }
    free(widening.widened);
    return status ? status : graph_link(graph, error);
}
