/* Both walks suppose that the conversion were left out, and follow the order that each tensor would
 * then have, until a step cannot go along. */
#include "daemon/engine/plan/conversion_cause.h"

#include <opd/tensor.h>

struct supposition {
    bool differs; /* from how the slot lies */
    struct order order;
};

struct walk {
    const struct plan *plan;
    struct pool pool;
    struct supposition *slots; /* by id */
};

static void suppose(struct walk *walk, const struct plan_slot *slot, struct order order)
{
    const opd_value *value = &slot->value->base;

    if (!slot->value->constant &&
        !order_followed(order, value->rank, value->shape, slot->strides)) {
        walk->slots[slot->id] = (struct supposition){true, order};
    }
}

static struct order order_of_slot(const struct plan_slot *slot, const int64_t *strides)
{
    return order_of_strides(slot->value->base.rank, slot->value->base.shape, strides, slot->order);
}

/* A kernel for any strides is the slow way, so it counts only where the plan has it anyway. */
static bool candidate_takes(const struct candidate *candidate, const struct step *step,
                            const opd_value *value, struct order order, bool output)
{
    const opd_region *region = candidate->region;
    const opd_node *last = &region_last(region)->base;
    struct order shared = order_align(order, value->rank, last->outputs[0]->rank);
    int64_t strides[OPD_MAX_RANK];

    order_strides(order, value->rank, value->shape, strides);
    for (size_t i = 0; i < (output ? last->output_count : region->input_count); i++) {
        if ((output ? last->outputs[i] : region->inputs[i]) == value) {
            struct need need = candidate_need(candidate, shared, i, output);

            return need.density == OPD_STRIDED ? candidate->kernel == step->candidate.kernel
                                               : need_met(need, value, strides);
        }
    }
    return false;
}

static bool step_takes(struct walk *walk, const struct step *step, const struct plan_slot *slot,
                       bool output)
{
    const struct plan_problem *problem = &walk->plan->problem;
    struct candidate *candidate;
    opd_error error;

    if (step->action != ACTION_KERNEL ||
        candidates_find(problem->host, node_of(step->candidate.region->nodes[0]), &problem->policy,
                        NULL, &walk->pool, &candidate, &error)) {
        return true;
    }
    while (candidate && !candidate_takes(candidate, step, &slot->value->base,
                                         walk->slots[slot->id].order, output)) {
        candidate = candidate->next;
    }
    return candidate != NULL;
}

/* The order of a view's output if its input were dense in `input`; false if it is then no view. */
static bool view_order(const struct step *step, size_t output, struct order input,
                       struct order *order)
{
    const opd_value *value = &step->inputs->slot->value->base;
    int64_t dense[OPD_MAX_RANK];
    int64_t strides[OPD_MAX_RANK];
    int64_t offset;

    order_strides(input, value->rank, value->shape, dense);
    if (!step_view(step, output, dense, strides, &offset)) {
        return false;
    }
    *order = order_of_slot(step->outputs[output].slot, strides);
    return true;
}

/* Hands the supposed order of `slot` on to those of the operands that have its rank. */
static void pass_on(struct walk *walk, const struct plan_slot *slot,
                    const struct plan_operand *operands, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (operands[i].slot && operands[i].slot->value->base.rank == slot->value->base.rank) {
            suppose(walk, operands[i].slot, walk->slots[slot->id].order);
        }
    }
}

static bool goes_forward(struct walk *walk, const struct step *step, const struct plan_slot *input)
{
    struct order order;

    if (step->action == ACTION_SCATTER) {
        return walk->plan->problem.formats[input->value->base.rank] == OPD_FORMAT_ANY;
    }
    if (step->action != ACTION_VIEW) {
        pass_on(walk, input, step->outputs, step->output_count);
        return step_takes(walk, step, input, false);
    }
    for (size_t i = 0; i < step->output_count; i++) {
        if (!view_order(step, i, walk->slots[input->id].order, &order)) {
            return false;
        }
        suppose(walk, step->outputs[i].slot, order);
    }
    return true;
}

static bool goes_back(struct walk *walk, const struct step *step, size_t index)
{
    const struct plan_slot *output = step->outputs[index].slot;
    const opd_value *value = &output->value->base;
    int64_t wanted[OPD_MAX_RANK];
    struct order order;

    if (step->action != ACTION_VIEW) {
        pass_on(walk, output, step->inputs, step->input_count);
        return step_takes(walk, step, output, true);
    }
    int rank = step->inputs->slot->value->base.rank;
    const struct order usual[] = {order_contiguous(rank),
                                  order_of_format(opd_format_channels_last(rank), rank)};

    order_strides(walk->slots[output->id].order, value->rank, value->shape, wanted);
    for (size_t i = 0; i < 2; i++) {
        if (view_order(step, index, usual[i], &order) &&
            order_followed(order, value->rank, value->shape, wanted)) {
            suppose(walk, step->inputs->slot, usual[i]);
            return true;
        }
    }
    return false;
}

static bool stops(struct walk *walk, const struct step *step, bool forward)
{
    const struct plan_operand *operands = forward ? step->inputs : step->outputs;
    size_t count = forward ? step->input_count : step->output_count;

    for (size_t i = 0; !step->conversion && i < count; i++) {
        const struct plan_slot *slot = operands[i].slot;

        if (slot && walk->slots[slot->id].differs &&
            !(forward ? goes_forward(walk, step, slot) : goes_back(walk, step, i))) {
            return true;
        }
    }
    return false;
}

static const struct step *follow(const struct plan *plan, const struct plan_slot *start,
                                 struct order order, bool forward)
{
    struct walk walk = {.plan = plan};
    const struct step *found = NULL;

    walk.slots = pool_allocate(&walk.pool, plan->slot_count, sizeof *walk.slots);
    if (walk.slots) {
        suppose(&walk, start, order);
    }
    for (size_t i = 0; walk.slots && !found && i < plan->step_count; i++) {
        const struct step *step = plan->steps[forward ? i : plan->step_count - 1 - i];

        found = stops(&walk, step, forward) ? step : NULL;
    }
    pool_fini(&walk.pool);
    return found;
}

const struct step *conversion_consumer(const struct plan *plan, const struct step *conversion)
{
    if (conversion->action == ACTION_SCATTER) {
        return NULL;
    }
    struct order order =
        conversion->action == ACTION_GATHER
            ? plan->problem.input_orders[conversion->port]
            : order_of_slot(conversion->inputs->slot, conversion->inputs->slot->strides);

    return follow(plan, conversion->outputs->slot, order, true);
}

const struct step *conversion_producer(const struct plan *plan, const struct step *conversion)
{
    if (conversion->action == ACTION_GATHER) {
        return NULL;
    }
    const struct plan_slot *source = conversion->inputs->slot;
    struct order order = conversion->action == ACTION_SCATTER
                             ? order_of_format(conversion->format, source->value->base.rank)
                             : conversion->outputs->slot->order;

    return follow(plan, source, order, false);
}
