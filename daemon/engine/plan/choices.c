#include "daemon/engine/plan/choices.h"

#include <math.h>
#include <opd/tensor.h>
#include <string.h>

#include "daemon/engine/plan/costs.h"

static struct order channels_last(int rank)
{
    return order_of_format(opd_format_channels_last(rank), rank);
}

struct need candidate_need(const struct candidate *candidate, struct order order, size_t index,
                           bool output)
{
    static const opd_operand any = {.density = OPD_STRIDED};
    const opd_node *last = &region_last(candidate->region)->base;
    const opd_value *value = output ? last->outputs[index] : candidate->region->inputs[index];
    const opd_operand *operand = &any;

    if (candidate->signature) {
        operand = output ? signature_output(candidate->signature, index)
                         : signature_input(candidate->signature, index);
    }
    /* Packing reads any layout, by way of a contiguous copy that is part of its price. */
    if (!output && (operand->flags & OPD_OPERAND_PACKED)) {
        return (struct need){order_contiguous(value->rank), OPD_STRIDED};
    }
    return need_of(operand, value->rank, order, last->outputs[0]->rank);
}

/* ---- The orders worth trying for operands that take any ---- */

static void suggest(struct orders *orders, struct order order)
{
    for (int i = 0; i < orders->count; i++) {
        if (order_equal(orders->items[i], order)) {
            return;
        }
    }
    if (orders->count < MAX_ORDERS) {
        orders->items[orders->count++] = order;
    }
}

void space_survey(struct space *space, const struct candidate *candidate)
{
    const opd_region *region = candidate->region;

    for (size_t i = 0; candidate->signature && i < region->input_count; i++) {
        const opd_operand *operand = signature_input(candidate->signature, i);
        const opd_value *input = region->inputs[i];

        if (input && operand->density != OPD_STRIDED &&
            (operand->layout == OPD_LAYOUT_COLUMN_MAJOR ||
             operand->layout == OPD_LAYOUT_EXPLICIT)) {
            suggest(
                &space->unusual[input->rank],
                need_of(operand, input->rank, order_contiguous(input->rank), input->rank).order);
        }
    }
}

static void suggest_strides(struct orders *orders, const opd_value *value, const int64_t *strides)
{
    for (int i = 0; i < orders->count; i++) {
        if (order_followed(orders->items[i], value->rank, value->shape, strides)) {
            return;
        }
    }
    suggest(orders,
            order_of_strides(value->rank, value->shape, strides, order_contiguous(value->rank)));
}

/* If `consumer` is a transposing view, suggests what makes its output lie in `wanted`. */
static void suggest_through(struct orders *orders, const opd_value *value, const opd_node *consumer,
                            struct order wanted)
{
    const opd_value *output = consumer->outputs[0];
    opd_tensor source = value_tensor(value_of(value), NULL);
    int64_t viewed[OPD_MAX_RANK] = {0};
    int64_t goal[OPD_MAX_RANK];
    int64_t strides[OPD_MAX_RANK] = {0};
    int64_t offset;

    if (!consumer->declaration->view || consumer->inputs[0] != value ||
        output->rank != value->rank ||
        !consumer->declaration->view(consumer, 0, source.strides, viewed, &offset)) {
        return;
    }
    order_strides(wanted, output->rank, output->shape, goal);
    for (int axis = 0; axis < value->rank; axis++) {
        for (int moved = 0; moved < value->rank; moved++) {
            if (output->shape[moved] > 1 && viewed[moved] == source.strides[axis]) {
                strides[axis] = goal[moved];
            }
        }
    }
    suggest_strides(orders, value, strides);
}

static bool has_free_order(const opd_operand *operands, size_t count, bool inputs)
{
    for (size_t i = 0; i < count; i++) {
        if (operands[i].density == OPD_STRIDED ? !inputs
                                               : operands[i].layout == OPD_LAYOUT_SHARED) {
            return true;
        }
    }
    return false;
}

static struct orders find_orders(const struct space *space, const struct candidate *candidate)
{
    const opd_signature *signature = candidate->signature;
    const opd_region *region = candidate->region;
    const opd_value *output = region_last(region)->base.outputs[0];
    struct order usual = problem_order(space->problem, output->rank);
    struct orders orders = {0};

    if (signature && !has_free_order(signature->inputs, signature->input_count, true) &&
        !has_free_order(signature->outputs, signature->output_count, false)) {
        suggest(&orders, need_of(signature->outputs, output->rank, usual, output->rank).order);
        return orders;
    }
    suggest(&orders, usual);
    suggest(&orders, order_contiguous(output->rank));
    suggest(&orders, channels_last(output->rank));
    for (int i = 0; i < space->unusual[output->rank].count; i++) {
        suggest(&orders, space->unusual[output->rank].items[i]);
    }
    for (size_t i = 0; i < region->input_count; i++) {
        const struct value *input = value_of(region->inputs[i]);
        uint32_t present =
            input && input->base.rank == output->rank ? space->present[input->id] : 0;

        for (; present; present &= present - 1) {
            suggest_strides(&orders, &input->base,
                            space->placements[input->id].items[__builtin_ctz(present)].strides);
        }
    }
    for (size_t i = 0; i < output->consumer_count && i < MAX_ORDERS; i++) {
        suggest_through(&orders, output, output->consumers[i], order_contiguous(output->rank));
        suggest_through(&orders, output, output->consumers[i], channels_last(output->rank));
    }
    return orders;
}

/* ---- Choices ---- */

static struct choice *new_choice(struct space *space, const struct candidate *candidate,
                                 size_t demands)
{
    size_t outputs = region_last(candidate->region)->base.output_count;
    struct choice *choice = pool_allocate(space->pool, 1, sizeof *choice);

    if (!choice ||
        !(choice->demands = pool_allocate(space->pool, demands, sizeof(struct demand))) ||
        !(choice->outputs = pool_allocate(space->pool, outputs, sizeof(int)))) {
        space->out_of_memory = true;
        return NULL;
    }
    choice->candidate = candidate;
    return choice;
}

/* Elementwise work in the wrong order is worse than converting first; other work hides some. */
static double surcharge(const struct policy *policy, const struct candidate *candidate,
                        size_t operand)
{
    const opd_value *input = candidate->region->inputs[operand];
    const opd_value *output = region_last(candidate->region)->base.outputs[0];
    bool same_shape = memcmp(input->shape, output->shape, sizeof input->shape) == 0;
    bool packed = candidate->signature &&
                  (signature_input(candidate->signature, operand)->flags & OPD_OPERAND_PACKED);

    if (packed || input->rank != output->rank) {
        return 0;
    }
    return wrong_order_cost(policy, value_of(input), candidate_storage(candidate, operand, false)) *
           (same_shape ? 2 : 1);
}

static struct choice *ordered_choice(struct space *space, const struct candidate *candidate,
                                     struct order order)
{
    const opd_region *region = candidate->region;
    const struct node *last = region_last(region);
    struct choice *choice = new_choice(space, candidate, region->input_count);

    if (!choice) {
        return NULL;
    }
    choice->order = order;
    for (size_t i = 0; i < region->input_count; i++) {
        const struct value *input = value_of(region->inputs[i]);

        if (input && !input->constant) {
            struct need need = candidate_need(candidate, order, i, false);
            unsigned first = candidate_storage(candidate, i, false);
            bool strided = need.density == OPD_STRIDED;

            choice->demands[choice->demand_count++] = (struct demand){
                .value = input,
                .operand = i,
                .node =
                    region->node_count > 1 ? region_first_use(region, &input->base) : last->index,
                .need = need,
                .storages = candidate_storages(candidate, i, false),
                .surcharge = strided ? surcharge(&space->problem->policy, candidate, i) : INFINITY,
                .target = strided ? -1 : space_place_dense(space, input, need.order, first),
            };
        }
    }
    for (size_t i = 0; i < last->base.output_count; i++) {
        choice->outputs[i] = space_place_dense(space, node_out(last, i),
                                               candidate_need(candidate, order, i, true).order,
                                               candidate_storage(candidate, i, true));
        if (choice->outputs[i] < 0) {
            return NULL;
        }
    }
    return choice;
}

static struct choice *view_choice(struct space *space, const struct candidate *candidate,
                                  int source)
{
    const struct node *node = region_last(candidate->region);
    const struct value *input = node_in(node, 0);
    struct placement from = space->placements[input->id].items[source];
    struct choice *choice = new_choice(space, candidate, 1);

    for (size_t i = 0; choice && i < node->base.output_count; i++) {
        int64_t strides[OPD_MAX_RANK] = {0};
        int64_t offset;

        if (!node->declaration->table.view(&node->base, i, from.strides, strides, &offset) ||
            (choice->outputs[i] = space_place(space, node_out(node, i), strides, from.storage)) <
                0) {
            return NULL;
        }
    }
    if (choice && !input->constant) {
        choice->demands[choice->demand_count++] = (struct demand){
            .value = input,
            .node = node->index,
            .storages = OPD_BIT(from.storage),
            .surcharge = INFINITY,
            .target = from.dense ? source : -1,
            .good = 1U << source,
            .examined = MAX_PLACEMENTS,
        };
    }
    return choice;
}

/* A view may start from the input as it lies, or from a conversion to a usual format. An input of
 * the graph may also be gathered to any storage. */
static uint32_t view_sources(struct space *space, const struct value *input)
{
    const opd_value *base = &input->base;
    uint32_t sources = space->present[input->id];
    unsigned storages = input->constant ? OPD_BIT(STORAGE_PLAIN) : 0;

    for (uint32_t rest = sources; rest; rest &= rest - 1) {
        storages |= OPD_BIT(space_at(space, input, __builtin_ctz(rest))->storage);
    }
    for (unsigned storage = 0; storage < STORAGE_COUNT; storage++) {
        bool gathered = !base->producer && !input->constant &&
                        policy_has_storage(&space->problem->policy, base, storage);

        if (gathered || (storages & OPD_BIT(storage))) {
            sources |= placement_bit(
                space_place_dense(space, input, order_contiguous(base->rank), storage));
            sources |= input->constant ? 0
                                       : placement_bit(space_place_dense(
                                             space, input, channels_last(base->rank), storage));
        }
    }
    return sources;
}

static struct choice **append(struct choice **end, struct choice *choice)
{
    *end = choice;
    return choice ? &choice->next : end;
}

struct choice *space_choices(struct space *space, const struct candidate *candidates)
{
    struct choice *choices = NULL;
    struct choice **end = &choices;

    for (const struct candidate *candidate = candidates; candidate; candidate = candidate->next) {
        if (candidate->action == ACTION_VIEW) {
            uint32_t sources = view_sources(space, value_of(candidate->region->inputs[0]));

            for (; sources; sources &= sources - 1) {
                end = append(end, view_choice(space, candidate, __builtin_ctz(sources)));
            }
        } else {
            struct orders orders = find_orders(space, candidate);

            for (int i = 0; i < orders.count; i++) {
                end = append(end, ordered_choice(space, candidate, orders.items[i]));
            }
        }
    }
    return choices;
}
