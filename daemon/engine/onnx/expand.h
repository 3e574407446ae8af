/* Expands a node of an operator that is not ONNX's into standard nodes as it is read, so that the
 * passes, the planner and every device see one vocabulary.
 *
 * Only constants have shapes at that time. What an expansion computes from shapes and dtypes, with
 * Shape or CastLike, is folded for each plan. A failure sticks: every later call gives NULL, and an
 * expansion need check nothing. */
#ifndef ONNX_EXPAND_H
#define ONNX_EXPAND_H

#include "daemon/engine/graph/graph.h"

#define EXPANSION_OPSET 23 /* of the nodes that it adds */
#define EXPANSION_MAX_OUTPUTS 4

struct expansion {
    const struct node *node;                      /* checked against the expander's declaration */
    struct value *outputs[EXPANSION_MAX_OUTPUTS]; /* for the expander to set */
    struct graph *graph;
    const struct registry *registry;
    opd_error *error;
    bool failed;
};

struct expander {
    struct declaration declaration; /* its name, counts and attribute rules */
    void (*expand)(struct expansion *expansion);
    const char *op; /* for an `expand` that serves several operators */
};

/* A table of expanders ends with a NULL `expand`, and is listed in expand.c. */
extern const struct expander onnxruntime_expanders[];
extern const struct expander quantized_expanders[];
extern const struct expander random_expanders[];

/* clang-format off */
#define EXPANDER(in_domain, op_name, least_in, most_in, most_out, ...) \
    .declaration = {.table = {.domain = (in_domain), .name = (op_name), .min_inputs = (least_in), \
        .max_inputs = (most_in), .max_outputs = (most_out), \
        .attributes = (const opd_attribute_rule[]){__VA_ARGS__ __VA_OPT__(,) {0}}}}
#define RULE(type, name) {(name), OPD_ATTRIBUTE_##type, false}
#define REQUIRED_RULE(type, name) {(name), OPD_ATTRIBUTE_##type, true}

/* For the attributes of a new node, which are copied. Strings must outlive the graph. */
#define LIST_OF(type, ...) \
    (type const[]){__VA_ARGS__}, sizeof((type const[]){__VA_ARGS__}) / sizeof(type)
#define WITH_INT(name, x) {(name), OPD_ATTRIBUTE_INT, 1, {.ints = &(int64_t){(x)}}}
#define WITH_FLOAT(name, x) {(name), OPD_ATTRIBUTE_FLOAT, 1, {.floats = &(float){(x)}}}
#define WITH_STRING(name, x) {(name), OPD_ATTRIBUTE_STRING, 1, {.strings = &(const char *){(x)}}}
#define WITH_INTS(name, ...) \
    {(name), OPD_ATTRIBUTE_INTS, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), \
     {.ints = (int64_t[]){__VA_ARGS__}}}
#define WITH(...) .attributes = (const opd_attribute[]){__VA_ARGS__, {0}}
/* clang-format on */

struct new_node {
    const char *op;
    const opd_attribute *attributes; /* ends with a NULL name; may be NULL */
    bool inherits; /* it also gets those attributes of the expanded node that its operator takes */
    size_t more_outputs; /* besides the first; see expansion_sibling() */
};

/* Adds a node, and gives its first output. An absent input is NULL. */
struct value *expansion_add(struct expansion *expansion, struct new_node spec,
                            struct value *const *inputs, size_t count);

/* EMIT(expansion, "Add", a, b)
 * EMIT_NODE(expansion, ("Transpose", WITH(WITH_INTS("perm", 1, 0))), a) */
#define EMIT_SPEC(name, ...) ((struct new_node){.op = (name), __VA_ARGS__})
#define EMIT_NODE(expansion, spec, ...)                                                            \
    expansion_add(expansion, EMIT_SPEC spec, LIST_OF(struct value *, __VA_ARGS__))
#define EMIT(expansion, op, ...) EMIT_NODE(expansion, (op), __VA_ARGS__)

/* Another output of the node that made `value`. */
struct value *expansion_sibling(const struct value *value, size_t index);

/* Constants: of any kind, a vector of int64, and a scalar of the dtype of `like`. */
struct value *expansion_constant(struct expansion *expansion, opd_dtype dtype, int rank,
                                 const int64_t *shape, const void *data);
struct value *expansion_ints(struct expansion *expansion, const int64_t *items, size_t count);
struct value *expansion_scalar(struct expansion *expansion, float number, struct value *like);

#define INTS_OF(expansion, ...) expansion_ints(expansion, LIST_OF(int64_t, __VA_ARGS__))

/* Only the first failure is kept. */
__attribute__((format(printf, 3, 4))) void
expansion_fail(struct expansion *expansion, opd_status status, const char *format, ...);

/* Of the expanded node. An absent input is NULL. */
static inline struct value *expansion_input(const struct expansion *expansion, size_t index)
{
    return node_in(expansion->node, index);
}

static inline const struct expander *expander_of(const struct expansion *expansion)
{
    return (const struct expander *)expansion->node->declaration;
}

int64_t expansion_int(const struct expansion *expansion, const char *name, int64_t fallback);
float expansion_float(const struct expansion *expansion, const char *name, float fallback);
const char *expansion_string(const struct expansion *expansion, const char *name,
                             const char *fallback);

/* NULL if there is none. */
const struct expander *expander_find(const char *domain, const char *op);

#endif
