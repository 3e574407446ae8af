/* A value's root is the 8-bit tensor of which it is a pointwise function. A tensor that other nodes
 * need anyway becomes a root itself, so that each table continues where the last one ended, and the
 * kernel before can take that one into its epilogue. */
#include "daemon/engine/passes/lookup_tables.h"

#include <string.h>

#include "daemon/base/size.h"
#include "daemon/engine/passes/quantized_nodes.h"

#define MOST_INPUTS 3

struct function_of_root {
    struct value *root;    /* NULL if there is none */
    struct value *samples; /* a constant: the value for each byte of the root */
    bool needed;           /* by a node that is no function of the same root */
};

struct tabulation {
    struct function_of_root *values; /* by id */
    struct rewriter sampler;         /* of a graph that only holds the samples */
    uint8_t identity[TABLE_ENTRIES];
};

static bool is_pointwise(const struct node *node)
{
    static const char *const ops[] = {
        "Abs",      "Add",         "Ceil",      "Celu",  "Clip",      "Div",  "Elu",
        "Erf",      "Exp",         "Floor",     "Gelu",  "LeakyRelu", "Log",  "Max",
        "Min",      "HardSigmoid", "HardSwish", "Mish",  "Mul",       "Neg",  "Pow",
        "PRelu",    "Reciprocal",  "Relu",      "Round", "Selu",      "Sqrt", "Sigmoid",
        "Softplus", "Softsign",    "Sub",       "Swish", "Tanh",
    };

    for (size_t i = 0; i < COUNT_OF(ops); i++) {
        if (node_has_op(node, ops[i])) {
            /* Integers could fail on a byte that never occurs, as in a division by zero. */
            return !node_find_attribute(node, "broadcast") &&
                   (node_out(node, 0)->base.dtype == OPD_FLOAT32 || node_has_op(node, "Relu") ||
                    node_has_op(node, "Clip"));
        }
    }
    return quantizes_bytes(node) || dequantizes_bytes(node) || is_lookup(node);
}

static bool is_bytes(const struct value *value)
{
    return value->base.dtype == OPD_UINT8 || value->base.dtype == OPD_INT8;
}

static struct value *root_of(const struct tabulation *tabulation, struct value *value)
{
    const struct function_of_root *function = &tabulation->values[value->id];

    if (function->root && !function->needed) {
        return function->root;
    }
    return is_bytes(value) ? value : NULL;
}

/* The one root of all inputs that are not scalar constants, or NULL. */
static struct value *common_root(const struct tabulation *tabulation, const struct node *node)
{
    struct value *root = NULL;

    if (node->base.input_count > MOST_INPUTS || !is_pointwise(node)) {
        return NULL;
    }
    for (size_t i = 0; i < node->base.input_count; i++) {
        struct value *input = node_in(node, i);

        if (!input ||
            (input->constant && ((i > 0 && is_lookup(node)) ||
                                 opd_shape_count(input->base.rank, input->base.shape) == 1))) {
            continue;
        }
        struct value *own = input->constant ? NULL : root_of(tabulation, input);
        if (!own || (root && own != root)) {
            return NULL;
        }
        root = own;
    }
    return root && root->base.rank == node_out(node, 0)->base.rank ? root : NULL;
}

/* Goes backwards: a float is needed only on behalf of the bytes that it is made from. */
static void find_needed(struct tabulation *tabulation, const struct graph *graph)
{
    struct function_of_root *values = tabulation->values;

    for (size_t i = 0; i < graph->node_count; i++) {
        values[node_out(graph->nodes[i], 0)->id].root = common_root(tabulation, graph->nodes[i]);
    }
    for (size_t i = 0; i < graph->output_count; i++) {
        values[graph->outputs[i]->id].needed = true;
    }
    for (size_t i = graph->node_count; i-- > 0;) {
        const struct node *node = graph->nodes[i];
        const struct value *output = node_out(node, 0);
        bool runs = !values[output->id].root || (values[output->id].needed && !is_bytes(output));

        for (size_t j = 0; runs && j < node->base.input_count; j++) {
            if (node_in(node, j)) {
                values[node_in(node, j)->id].needed = true;
            }
        }
    }
    for (size_t id = 0; id < graph->value_count; id++) {
        values[id].root = NULL;
        values[id].needed &= is_bytes(graph->values[id]);
    }
}

/* `root` is that of the node's output. */
static struct value *sample(struct tabulation *tabulation, const struct node *node,
                            const struct value *root)
{
    struct rewriter *sampler = &tabulation->sampler;
    struct node like = *node;
    const opd_value *inputs[MOST_INPUTS];

    for (size_t i = 0; i < node->base.input_count; i++) {
        struct value *input = node_in(node, i);

        if (input == root) {
            input =
                rewrite_constant(sampler, root->base.dtype, TABLE_ENTRIES, tabulation->identity);
        } else if (input && !input->constant) {
            input = tabulation->values[input->id].samples;
        } else if (input && value_bytes(input) != TABLE_ENTRIES) {
            input = rewrite_constant(sampler, input->base.dtype, 0, input->base.data);
        }
        inputs[i] = input ? &input->base : NULL;
    }
    like.base.inputs = inputs;

    struct node *copy = rewrite_copy(sampler, &like, NULL, 0);

    sampler->failed = !copy || fold_node(sampler->folding, copy, sampler->error);
    return sampler->failed ? NULL : node_out(copy, 0);
}

static void tabulate(struct rewriter *rewriter, struct node *node)
{
    struct tabulation *tabulation = rewriter->context;
    struct value *output = node_out(node, 0);
    struct value *root = common_root(tabulation, node);
    struct value *samples = root ? sample(tabulation, node, root) : NULL;

    rewriter->failed = tabulation->sampler.failed;
    tabulation->values[output->id].root = root;
    tabulation->values[output->id].samples = samples;
    if (!samples || !is_bytes(output)) {
        rewrite_keep(rewriter, node);
    } else if (output->base.dtype == root->base.dtype &&
               memcmp(samples->base.data, tabulation->identity, TABLE_ENTRIES) == 0) {
        rewrite_bypass(rewriter, node, root);
    } else {
        rewrite_take_over(output,
                          add_lookup(rewriter, node, root, output->base.dtype, samples->base.data));
    }
}

void make_lookup_tables(struct rewriter *rewriter)
{
    struct graph samples = {0};
    struct tabulation tabulation = {
        .values = rewrite_allocate(rewriter, &samples.pool, rewriter->graph->value_count,
                                   sizeof *tabulation.values),
        .sampler = {rewriter->folding, &samples, .error = rewriter->error},
    };

    for (size_t i = 0; i < TABLE_ENTRIES; i++) {
        tabulation.identity[i] = (uint8_t)i;
    }
    if (tabulation.values) {
        find_needed(&tabulation, rewriter->graph);
        rewriter->context = &tabulation;
        rewrite_graph(rewriter, tabulate);
        rewriter->context = NULL;
    }
    graph_fini(&samples);
}
