#include "daemon/engine/graph/flow.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/size.h"

#define ANY (OPD_VARIADIC - 1) /* without OPD_VARIADIC's rule that none is absent */
#define RULES(...) .attributes = ((const opd_attribute_rule[]){__VA_ARGS__, {0}})
#define OPERATOR(op, first, last, least, most, outputs, ...)                                       \
    {                                                                                              \
        .table = {                                                                                 \
            .data = operators,                                                                     \
            .domain = "",                                                                          \
            .name = (op),                                                                          \
            .first_opset = (first),                                                                \
            .last_opset = (last),                                                                  \
            .min_inputs = (least),                                                                 \
            .max_inputs = (most),                                                                  \
            .max_outputs = (outputs),                                                              \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    }
#define SINCE(op, first, ...) OPERATOR(op, first, INT32_MAX, __VA_ARGS__)

static const struct flow_operator {
    struct declaration declaration;
    enum flow_op op;
    const char *subgraphs[3];
} operators[] = {
    {SINCE("If", 1, 1, 1, OPD_VARIADIC, .value_inputs = OPD_BIT(0)),
     FLOW_IF,
     {"then_branch", "else_branch"}},
    {SINCE("Loop", 1, 0, ANY, OPD_VARIADIC, ), FLOW_LOOP, {"body"}},
    {OPERATOR("Scan", 8, 8, 0, ANY, OPD_VARIADIC,
              RULES({"num_scan_inputs", OPD_ATTRIBUTE_INT, true},
                    {"directions", OPD_ATTRIBUTE_INTS, false})),
     FLOW_SCAN,
     {"body"}},
    {SINCE("Scan", 9, 1, OPD_VARIADIC, OPD_VARIADIC,
           RULES({"num_scan_inputs", OPD_ATTRIBUTE_INT, true},
                 {"scan_input_axes", OPD_ATTRIBUTE_INTS, false},
                 {"scan_input_directions", OPD_ATTRIBUTE_INTS, false},
                 {"scan_output_axes", OPD_ATTRIBUTE_INTS, false},
                 {"scan_output_directions", OPD_ATTRIBUTE_INTS, false})),
     FLOW_SCAN,
     {"body"}},
    {SINCE("SequenceMap", 17, 1, OPD_VARIADIC, OPD_VARIADIC, ), FLOW_SEQUENCE_MAP, {"body"}},
    {SINCE("SequenceEmpty", 11, 0, 0, 1, RULES({"dtype", OPD_ATTRIBUTE_INT, false})),
     .op = FLOW_SEQUENCE_EMPTY},
    {SINCE("SequenceConstruct", 11, 1, OPD_VARIADIC, 1, ), .op = FLOW_SEQUENCE_CONSTRUCT},
    {SINCE("SequenceInsert", 11, 2, 3, 1, .value_inputs = OPD_BIT(2)), .op = FLOW_SEQUENCE_INSERT},
    {SINCE("SequenceErase", 11, 1, 2, 1, .value_inputs = OPD_BIT(1)), .op = FLOW_SEQUENCE_ERASE},
    {SINCE("SequenceAt", 11, 2, 2, 1, .value_inputs = OPD_BIT(1)), .op = FLOW_SEQUENCE_AT},
    {SINCE("SequenceLength", 11, 1, 1, 1, .flags = OPD_OPERATOR_SHAPE_ONLY),
     .op = FLOW_SEQUENCE_LENGTH},
    {SINCE("SplitToSequence", 11, 1, 2, 1, .value_inputs = OPD_BIT(1),
           RULES({"axis", OPD_ATTRIBUTE_INT, false}, {"keepdims", OPD_ATTRIBUTE_INT, false})),
     .op = FLOW_SPLIT_TO_SEQUENCE},
    {SINCE("ConcatFromSequence", 11, 1, 1, 1,
           RULES({"axis", OPD_ATTRIBUTE_INT, true}, {"new_axis", OPD_ATTRIBUTE_INT, false})),
     .op = FLOW_CONCAT_FROM_SEQUENCE},
    {SINCE("Optional", 15, 0, 1, 1, ), .op = FLOW_OPTIONAL},
    {SINCE("OptionalHasElement", 15, 0, 1, 1, .flags = OPD_OPERATOR_SHAPE_ONLY),
     .op = FLOW_OPTIONAL_HAS_ELEMENT},
    {SINCE("OptionalGetElement", 15, 1, 1, 1, ), .op = FLOW_OPTIONAL_GET_ELEMENT},
};

const struct declaration *flow_find(const char *name, int32_t opset)
{
    for (size_t i = 0; i < COUNT_OF(operators); i++) {
        const opd_operator *table = &operators[i].declaration.table;

        if (strcmp(table->name, name) == 0 && opset >= table->first_opset &&
            opset <= table->last_opset) {
            return &operators[i].declaration;
        }
    }
    return NULL;
}

enum flow_op declaration_flow_op(const struct declaration *declaration)
{
    return declaration->table.data == operators ? ((const struct flow_operator *)declaration)->op
                                                : FLOW_NONE;
}

const char *const *flow_subgraph_names(const struct declaration *declaration)
{
    return ((const struct flow_operator *)declaration)->subgraphs;
}

size_t flow_first_parameter(const struct node *node)
{
    return node_flow_op(node) == FLOW_IF ||
           (node_flow_op(node) == FLOW_SCAN && node->base.opset < 9);
}

static opd_status check_count(size_t count, size_t expected, const char *what, opd_error *error)
{
    return count == expected
               ? OPD_OK
               : OPD_FAIL(error, OPD_INVALID_ARGUMENT, "its subgraph has %zu %s; expected %zu",
                          count, what, expected);
}

static opd_status check_scan(const struct node *node, opd_error *error)
{
    size_t parameters = node->subgraphs->parameter_count;
    int64_t scanned = node_find_attribute(node, "num_scan_inputs")->ints[0];

    if (node->base.opset < 9 && node_in(node, 0)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "sequence_lens is not supported; export the model at opset 9 or later");
    }
    if (scanned < 1 || (uint64_t)scanned > parameters ||
        parameters - (size_t)scanned > node->base.output_count) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "num_scan_inputs is %" PRId64 ", which does not fit %zu inputs and %zu "
                        "outputs",
                        scanned, parameters, node->base.output_count);
    }
    size_t stacked = node->base.output_count - (parameters - (size_t)scanned);
    for (size_t i = 0; i < node->base.attribute_count; i++) {
        const opd_attribute *list = node->base.attributes[i];
        size_t expected = strstr(list->name, "output") ? stacked : (size_t)scanned;

        if (list->type == OPD_ATTRIBUTE_INTS && list->count != expected) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s has %zu items; expected %zu",
                            list->name, list->count, expected);
        }
    }
    return OPD_OK;
}

/* A Loop's body also takes the iteration's number and the condition, and gives the condition. */
static opd_status check_subgraph(const struct node *node, const struct subgraph *subgraph,
                                 opd_error *error)
{
    bool loop = node_flow_op(node) == FLOW_LOOP;
    size_t first = flow_first_parameter(node);
    size_t arguments = size_max(node_argument_count(node), loop ? 2 : first);

    if (check_count(subgraph->parameter_count, arguments - first, "inputs", error) ||
        check_count(subgraph->graph.output_count, node->base.output_count + loop, "outputs",
                    error)) {
        return error->status;
    }
    for (size_t i = loop ? 2 : first; i < arguments; i++) {
        if (!node_in(node, i)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "input %zu is required", i);
        }
    }
    if (loop && arguments - 2 > node->base.output_count) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it carries %zu values, but has %zu outputs",
                        arguments - 2, node->base.output_count);
    }
    return node_flow_op(node) == FLOW_SCAN ? check_scan(node, error) : OPD_OK;
}

static bool may_give_container(const struct node *node, size_t output)
{
    const struct subgraph *subgraphs = node->subgraphs;

    switch (node_flow_op(node)) {
    case FLOW_IF:
        return subgraphs[0].graph.outputs[output]->may_be_container ||
               subgraphs[1].graph.outputs[output]->may_be_container;
    case FLOW_LOOP:
        return output + 2 < subgraphs->parameter_count &&
               (node_in(node, output + 2)->may_be_container ||
                subgraphs->graph.outputs[output + 1]->may_be_container);
    case FLOW_SCAN:
    case FLOW_SEQUENCE_AT:
    case FLOW_SEQUENCE_LENGTH:
    case FLOW_CONCAT_FROM_SEQUENCE:
    case FLOW_OPTIONAL_HAS_ELEMENT:
        return false;
    case FLOW_OPTIONAL:
    case FLOW_OPTIONAL_GET_ELEMENT:
        return !node_in(node, 0) || node_in(node, 0)->may_be_container;
    default:
        return true;
    }
}

opd_status flow_check(struct node *node, opd_error *error)
{
    for (size_t i = 0; i < node->subgraph_count; i++) {
        if (check_subgraph(node, &node->subgraphs[i], error)) {
            return node_prefix_error(node, error);
        }
    }
    for (size_t i = 0; i < node->base.output_count; i++) {
        node_out(node, i)->may_be_container = may_give_container(node, i);
    }
    return OPD_OK;
}
