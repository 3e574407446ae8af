/* An input of Concat moves into the output if its producer and all its readers, through any views,
 * can live with the output's strides. Later steps go first, so that an outer Concat has settled
 * where an inner one lies before that one's own inputs move. Inputs that are all the parts
 * of a Split move as one, as what was split. */
#include <string.h>

#include "daemon/engine/plan/plan.h"

enum {
    DEEPEST_VIEW = 64
};

static bool restride(struct plan_slot *slot, const int64_t *strides, int depth, bool commit);

static bool restride_views(const struct step *step, const int64_t *strides, int depth, bool commit)
{
    for (size_t i = 0; i < step->output_count; i++) {
        struct plan_slot *view = step->outputs[i].slot;
        int64_t viewed[OPD_MAX_RANK];
        int64_t offset;

        if (!step_view(step, i, strides, viewed, &offset) ||
            !restride(view, viewed, depth + 1, commit)) {
            return false;
        }
        view->offset = commit ? offset : view->offset;
    }
    return true;
}

static bool restride(struct plan_slot *slot, const int64_t *strides, int depth, bool commit)
{
    const opd_value *value = &slot->value->base;
    bool fits = depth < DEEPEST_VIEW;

    for (const struct plan_operand *reader = slot->readers; fits && reader;
         reader = reader->next_reader) {
        fits = reader->step->action == ACTION_VIEW
                   ? restride_views(reader->step, strides, depth, commit)
                   : need_met(reader->need, value, strides);
    }
    if (fits && commit) {
        memcpy(slot->strides, strides, sizeof slot->strides);
    }
    return fits;
}

static bool can_move(const struct plan_slot *slot, const struct plan_slot *whole)
{
    const opd_value *value = &slot->value->base;

    if (slot->base || !slot->source || value_bytes(slot->value) == 0) {
        return false;
    }
    const struct node *producer = slot->source->step->node;
    if (producer && (producer->declaration->table.flags & OPD_OPERATOR_DATA_DEPENDENT)) {
        return false;
    }
    /* The planner priced this order; a strided producer could write another, but slowly. */
    return order_followed(slot->order, value->rank, value->shape, whole->strides) &&
           need_met(slot->source->need, value, whole->strides);
}

/* What the inputs from `first` on are views of, if they are all of it and would each be in place.
 * Otherwise the first itself. */
static struct plan_slot *find_undivided(const struct step *step, size_t first)
{
    struct plan_slot *slot = step->inputs[first].slot;
    const struct step *split = slot && slot->source ? slot->source->step : NULL;
    const int64_t *strides = step->outputs->slot->strides;
    size_t bytes = 0;

    if (!split || split->action != ACTION_VIEW || split->output_count < 2 ||
        first + split->output_count > step->input_count ||
        split->inputs->slot->value->base.rank != slot->value->base.rank) {
        return slot;
    }
    for (size_t i = 0; i < split->output_count; i++) {
        const struct plan_slot *part = split->outputs[i].slot;
        int64_t viewed[OPD_MAX_RANK];
        int64_t offset;

        if (part != step->inputs[first + i].slot ||
            !step_view(split, i, strides, viewed, &offset) ||
            place_offset(step->node, first, strides) + offset !=
                place_offset(step->node, first + i, strides)) {
            return slot;
        }
        for (int axis = 0; axis < part->value->base.rank; axis++) {
            if (part->value->base.shape[axis] > 1 && viewed[axis] != strides[axis]) {
                return slot;
            }
        }
        bytes += value_bytes(part->value);
    }
    return bytes == value_bytes(split->inputs->slot->value) ? split->inputs->slot : slot;
}

static void embed_inputs(const struct step *step)
{
    struct plan_slot *whole = step->outputs->slot;

    for (size_t i = 0; i < step->input_count; i++) {
        struct plan_slot *slot = find_undivided(step, i);

        if (slot && can_move(slot, whole) && restride(slot, whole->strides, 0, false)) {
            (void)restride(slot, whole->strides, 0, true);
            slot->base = whole;
            slot->offset = place_offset(step->node, i, whole->strides);
        }
    }
}

void plan_embed(struct plan *plan)
{
    for (size_t i = plan->step_count; i-- > 0;) {
        if (plan->steps[i]->action == ACTION_PLACE) {
            embed_inputs(plan->steps[i]);
        }
    }
}

bool step_has_in_place(const struct step *step, size_t input)
{
    const struct plan_slot *slot = step->inputs[input].slot;
    const struct plan_slot *whole = step->outputs->slot;

    if (!slot || value_bytes(slot->value) == 0) {
        return true;
    }
    int64_t offset = 0;

    for (; slot->base && slot != whole; slot = slot->base) {
        offset += slot->offset;
    }
    return slot == whole && offset == place_offset(step->node, input, whole->strides);
}
