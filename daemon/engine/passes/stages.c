#include "daemon/engine/passes/stages.h"

#include <stdlib.h>

#include "daemon/base/memory.h"

struct facts {
    bool known;  /* planning can work out its elements, given shapes and keyed inputs */
    bool shaped; /* or, given shapes alone */
    bool needed; /* planning must */
    size_t last_use;
};

struct cutting {
    struct graph *graph;
    struct facts *facts; /* by value id */
    struct stage *stages;
    size_t count;
};

static bool has_flag(const struct node *node, uint32_t flag)
{
    return node->declaration->table.flags & flag;
}

/* Any input of the stage can be keyed, so one that a node reads directly never blocks it. */
static bool is_blocked(const struct cutting *cutting, const struct node *node, size_t first)
{
    for (size_t i = 0; i < node->base.input_count; i++) {
        const struct value *input = node_in(node, i);

        if (input && node_needs_value(node, i) && !cutting->facts[input->id].known &&
            input->base.producer && node_of(input->base.producer)->index >= first) {
            return true;
        }
    }
    return false;
}

static void learn(struct cutting *cutting, const struct node *node)
{
    bool known = true;
    bool shaped = true;

    for (size_t i = 0; !has_flag(node, OPD_OPERATOR_SHAPE_ONLY) && i < node->base.input_count;
         i++) {
        const struct value *input = node_in(node, i);

        known &= !input || cutting->facts[input->id].known;
        shaped &= !input || cutting->facts[input->id].shaped;
    }
    for (size_t i = 0; i < node->base.output_count; i++) {
        cutting->facts[node_out(node, i)->id].known = known;
        cutting->facts[node_out(node, i)->id].shaped = shaped;
    }
}

static void mark_needed(struct cutting *cutting, const struct node *node)
{
    /* Such a node is not cut after, so it has to be folded. */
    bool needed =
        has_flag(node, OPD_OPERATOR_DATA_DEPENDENT) && cutting->facts[node_out(node, 0)->id].shaped;

    for (size_t i = 0; i < node->base.output_count; i++) {
        needed |= cutting->facts[node_out(node, i)->id].needed;
    }
    needed &= !has_flag(node, OPD_OPERATOR_SHAPE_ONLY);
    for (size_t i = 0; i < node->base.input_count; i++) {
        if (node_in(node, i) && (needed || node_needs_value(node, i))) {
            cutting->facts[node_in(node, i)->id].needed = true;
        }
    }
}

static bool mark_keyed(struct cutting *cutting, struct stage *stage)
{
    stage->keyed = pool_allocate(&cutting->graph->pool, stage->input_count, sizeof *stage->keyed);
    if (!stage->keyed) {
        return false;
    }
    for (size_t i = stage->node_count; i-- > 0;) {
        mark_needed(cutting, stage->nodes[i]);
    }
    for (size_t i = 0; i < stage->input_count; i++) {
        struct facts *facts = &cutting->facts[stage->inputs[i]->id];

        stage->keyed[i] = facts->needed;
        facts->needed = false;
    }
    return true;
}

static bool carry(struct cutting *cutting, struct stage *stage, struct value *value, size_t end)
{
    if (cutting->facts[value->id].last_use < end) {
        return true;
    }
    cutting->facts[value->id].needed = false;
    return POOL_APPEND(&cutting->graph->pool, stage->outputs, stage->output_count, value);
}

static bool list_outputs(struct cutting *cutting, struct stage *stage, size_t end)
{
    bool fine = true;

    for (size_t i = 0; fine && i < stage->input_count; i++) {
        fine = carry(cutting, stage, stage->inputs[i], end);
    }
    for (size_t i = 0; i < stage->node_count; i++) {
        for (size_t j = 0; fine && j < stage->nodes[i]->base.output_count; j++) {
            fine = carry(cutting, stage, node_out(stage->nodes[i], j), end);
        }
    }
    return fine;
}

static bool add_stage(struct cutting *cutting, size_t first, size_t end, bool last)
{
    struct graph *graph = cutting->graph;
    struct stage *stages = pool_grow(&graph->pool, cutting->stages, cutting->count, sizeof *stages);

    if (!stages) {
        return false;
    }
    struct stage *stage = &stages[cutting->count];
    *stage = (struct stage){
        .nodes = end > first ? graph->nodes + first : NULL,
        .node_count = end - first,
        .inputs = cutting->count ? stage[-1].outputs : graph->inputs,
        .input_count = cutting->count ? stage[-1].output_count : graph->input_count,
        .outputs = last ? graph->outputs : NULL,
        .output_count = last ? graph->output_count : 0,
    };
    cutting->stages = stages;
    cutting->count++;
    return mark_keyed(cutting, stage) && (last || list_outputs(cutting, stage, end));
}

static bool cut(struct cutting *cutting)
{
    const struct graph *graph = cutting->graph;
    size_t first = 0;

    for (size_t i = 0; i < graph->node_count; i++) {
        const struct node *node = graph->nodes[i];

        if (is_blocked(cutting, node, first)) {
            if (!add_stage(cutting, first, i, false)) {
                return false;
            }
            first = i;
        }
        learn(cutting, node);
        if (has_flag(node, OPD_OPERATOR_DATA_DEPENDENT) &&
            !cutting->facts[node_out(node, 0)->id].shaped) {
            if (!add_stage(cutting, first, i + 1, false)) {
                return false;
            }
            first = i + 1;
        }
    }
    return add_stage(cutting, first, graph->node_count, true);
}

opd_status stages_cut(struct graph *graph, const bool *small, struct stage **stages, size_t *count,
                      opd_error *error)
{
    struct cutting cutting = {graph, calloc(graph->value_count + 1, sizeof(struct facts)), NULL, 0};

    if (!cutting.facts) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < graph->value_count; i++) {
        const opd_value *value = &graph->values[i]->base;
        struct facts *facts = &cutting.facts[i];

        facts->known = facts->shaped = value->flags & OPD_VALUE_CONSTANT;
        if (value->flags & OPD_VALUE_OUTPUT) {
            facts->last_use = SIZE_MAX;
        } else if (value->consumer_count > 0) {
            facts->last_use = node_of(value->consumers[value->consumer_count - 1])->index;
        }
    }
    for (size_t i = 0; i < graph->input_count; i++) {
        cutting.facts[graph->inputs[i]->id].known = small[i];
    }
    bool fine = cut(&cutting);
    free(cutting.facts);
    *stages = cutting.stages;
    *count = cutting.count;
    return fine ? OPD_OK : FAIL_NO_MEMORY(error);
}
