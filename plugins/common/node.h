/* Reading nodes and their tensors, and writing tables, without ceremony. */
#ifndef COMMON_NODE_H
#define COMMON_NODE_H

#include <opd/plugin.h>
#include <string.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Initialisers: {INPUTS({...}, {...}), OUTPUTS({...})} is a signature, and SIGNATURES(array),
 * OPERATORS(array) and KERNELS(array) set a pointer and its count. */
#define OPERANDS(...) ((const opd_operand[]){__VA_ARGS__})
#define INPUTS(...) .inputs = OPERANDS(__VA_ARGS__), .input_count = COUNT_OF(OPERANDS(__VA_ARGS__))
#define OUTPUTS(...)                                                                               \
    .outputs = OPERANDS(__VA_ARGS__), .output_count = COUNT_OF(OPERANDS(__VA_ARGS__))
#define SIGNATURES(array) .signatures = (array), .signature_count = COUNT_OF(array)
#define OPERATORS(array) .operators = (array), .operator_count = COUNT_OF(array)
#define KERNELS(array) .kernels = (array), .kernel_count = COUNT_OF(array)

/* Whether `node`, which may be NULL, is this ONNX operator. */
static inline bool node_is(const opd_node *node, const char *op)
{
    return node && node->domain[0] == '\0' && strcmp(node->op, op) == 0;
}

/* NULL when absent. */
static inline const opd_value *node_input(const opd_node *node, size_t index)
{
    return index < node->input_count ? node->inputs[index] : NULL;
}

static inline const opd_tensor *call_input(const opd_call *call, size_t index)
{
    return index < call->input_count ? call->inputs[index] : NULL;
}

static inline const opd_attribute *node_attribute(const opd_node *node, const char *name)
{
    for (size_t i = 0; i < node->attribute_count; i++) {
        if (strcmp(node->attributes[i]->name, name) == 0) {
            return node->attributes[i];
        }
    }
    return NULL;
}

static inline int64_t node_int(const opd_node *node, const char *name, int64_t fallback)
{
    const opd_attribute *attribute = node_attribute(node, name);

    return attribute ? attribute->ints[0] : fallback;
}

static inline float node_float(const opd_node *node, const char *name, float fallback)
{
    const opd_attribute *attribute = node_attribute(node, name);

    return attribute ? attribute->floats[0] : fallback;
}

static inline const char *node_string(const opd_node *node, const char *name, const char *fallback)
{
    const opd_attribute *attribute = node_attribute(node, name);

    return attribute ? attribute->strings[0] : fallback;
}

static inline int64_t value_count(const opd_value *value)
{
    return opd_shape_count(value->rank, value->shape);
}

static inline int64_t tensor_count(const opd_tensor *tensor)
{
    return opd_shape_count(tensor->rank, tensor->shape);
}

/* One axis as two, of which the first has size `outer`. The rank must be below OPD_MAX_RANK. */
static inline opd_tensor tensor_split(const opd_tensor *tensor, int axis, int64_t outer)
{
    opd_tensor split = *tensor;

    for (int i = split.rank++; i > axis; i--) {
        split.shape[i] = split.shape[i - 1];
        split.strides[i] = split.strides[i - 1];
    }
    split.shape[axis] = outer;
    split.shape[axis + 1] /= outer;
    split.strides[axis] *= tensor_count(tensor) > 0 ? split.shape[axis + 1] : 0;
    return split;
}

static inline bool value_same_shape(const opd_value *a, const opd_value *b)
{
    return a->rank == b->rank && memcmp(a->shape, b->shape, a->rank * sizeof a->shape[0]) == 0;
}

/* The node that alone uses this value, once, or NULL. */
static inline const opd_node *value_sole_consumer(const opd_value *value)
{
    bool inner = value->consumer_count == 1 && !(value->flags & OPD_VALUE_OUTPUT);

    return inner ? value->consumers[0] : NULL;
}

/* An opd_kernel.claim for a node whose other inputs are small constants, read from the node. */
static inline void claim_first_input(const opd_kernel *kernel, const opd_node *node,
                                     opd_offer *offer)
{
    opd_region region = {
        .size = sizeof region,
        .nodes = &node,
        .node_count = 1,
        .inputs = node->inputs,
        .input_count = 1,
    };

    (void)kernel;
    offer->take(offer, &region);
}

#endif
