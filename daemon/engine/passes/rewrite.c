#include "daemon/engine/passes/rewrite.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/memory.h"

static bool check_memory(struct rewriter *rewriter, bool allocated)
{
    if (!allocated && !rewriter->failed) {
        rewriter->failed = FAIL_NO_MEMORY(rewriter->error);
    }
    return !rewriter->failed;
}

void rewrite_graph(struct rewriter *rewriter, rewrite_visitor *visit)
{
    struct graph *graph = rewriter->graph;
    struct node **nodes = graph->nodes;
    size_t count = graph->node_count;

    rewriter->alias_count = graph->value_count;
    rewriter->aliases = calloc(graph->value_count + 1, sizeof *rewriter->aliases);
    graph->nodes = NULL;
    graph->node_count = 0;
    for (size_t i = 0; check_memory(rewriter, rewriter->aliases) && i < count; i++) {
        for (size_t j = 0; j < nodes[i]->base.input_count; j++) {
            const struct value *input = node_in(nodes[i], j);

            if (input && input->id < rewriter->alias_count && rewriter->aliases[input->id]) {
                nodes[i]->inputs[j] = &rewriter->aliases[input->id]->base;
            }
        }
        visit(rewriter, nodes[i]);
    }
    free(rewriter->aliases);
    rewriter->failed = rewriter->failed || graph_link(graph, rewriter->error);
}

void *rewrite_allocate(struct rewriter *rewriter, struct pool *pool, size_t count, size_t size)
{
    void *memory = pool_allocate(pool, count, size);

    return check_memory(rewriter, memory) ? memory : NULL;
}

void rewrite_keep(struct rewriter *rewriter, struct node *node)
{
    struct graph *graph = rewriter->graph;

    (void)check_memory(rewriter, POOL_APPEND(&graph->pool, graph->nodes, graph->node_count, node));
}

static struct node *connect(struct rewriter *rewriter, struct node *node, const struct node *like,
                            struct value *const *inputs, size_t count)
{
    for (size_t i = 0; check_memory(rewriter, node) && i < node->base.output_count; i++) {
        struct value *output = graph_add_value(rewriter->graph, node_out(like, i)->base.name);

        if (check_memory(rewriter, output)) {
            node_set_output(node, i, output);
        }
    }
    for (size_t i = 0; !rewriter->failed && i < count; i++) {
        node->inputs[i] = &inputs[i]->base;
    }
    rewriter->failed = rewriter->failed || node_infer(node, rewriter->error);
    return rewriter->failed ? NULL : node;
}

struct node *rewrite_copy(struct rewriter *rewriter, const struct node *like,
                          struct value *const *inputs, size_t count)
{
    return rewriter->failed
               ? NULL
               : connect(rewriter, graph_copy_node(rewriter->graph, like), like, inputs, count);
}

struct value *rewrite_apply(struct rewriter *rewriter, const struct node *like, struct value *input)
{
    struct node *node = rewrite_copy(rewriter, like, &input, 1);

    if (node && input->constant) {
        rewriter->failed = fold_node(rewriter->folding, node, rewriter->error);
    }
    return node && !rewriter->failed ? node_out(node, 0) : NULL;
}

struct value *rewrite_add(struct rewriter *rewriter, const struct node *like, const char *domain,
                          const char *op, struct value *const *inputs, size_t count)
{
    const struct declaration *declaration =
        registry_find(rewriter->folding->registry, domain, op, OPD_OPSET_NEWEST);

    if (!rewriter->failed && !declaration) {
        rewriter->failed = OPD_FAIL(rewriter->error, OPD_UNSUPPORTED,
                                    "the model needs the operator %s, which no plugin has", op);
    }
    if (rewriter->failed) {
        return NULL;
    }
    struct node *node = connect(
        rewriter,
        graph_add_node(rewriter->graph, declaration, OPD_OPSET_NEWEST, like->base.name, count, 1),
        like, inputs, count);

    if (!node) {
        return NULL;
    }
    node->origin = like->origin;
    return node_out(node, 0);
}

struct value *rewrite_constant(struct rewriter *rewriter, opd_dtype dtype, int64_t count,
                               const void *data)
{
    struct value *value = rewriter->failed ? NULL
                                           : graph_add_constant(rewriter->graph, "", dtype,
                                                                count > 0, &count, rewriter->error);

    rewriter->failed = !value;
    if (value) {
        memcpy(value->constant->data, data, value_bytes(value));
    }
    return value;
}

void rewrite_take_over(struct value *value, const struct value *made)
{
    struct node *node = made ? node_of(made->base.producer) : NULL;

    for (size_t i = 0; node && i < node->base.output_count; i++) {
        if (node_out(node, i) == made) {
            node_set_output(node, i, value);
        }
    }
}

void rewrite_bypass(struct rewriter *rewriter, const struct node *node, struct value *with)
{
    struct value *value = node_out(node, 0);

    if (value->base.flags & OPD_VALUE_OUTPUT) {
        rewrite_take_over(value, rewrite_add(rewriter, node, "", "Identity", &with, 1));
    }
    rewriter->aliases[value->id] = with;
}
