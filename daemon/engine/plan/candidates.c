#include "daemon/engine/plan/candidates.h"

#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/engine/plan/costs.h"
#include "proto/util/text.h"

struct finder {
    opd_offer offer;
    const opd_host *host;
    const struct policy *policy;
    const struct node *node;
    const struct kernel *kernel;
    const struct candidate *like;
    struct pool *pool;
    struct candidate *list;
    bool out_of_memory;
    opd_error *refusal; /* set when only the reasons are wanted */
    bool taken;
};

static bool region_has(const opd_region *region, const opd_node *node)
{
    for (size_t i = 0; node && i < region->node_count; i++) {
        if (region->nodes[i] == node) {
            return true;
        }
    }
    return false;
}

static bool region_lists(const opd_region *region, const opd_value *value)
{
    for (size_t i = 0; i < region->input_count; i++) {
        if (region->inputs[i] == value) {
            return true;
        }
    }
    return false;
}

size_t region_first_use(const opd_region *region, const opd_value *value)
{
    size_t first = SIZE_MAX;

    for (size_t i = 0; i < region->node_count; i++) {
        const struct node *node = node_of(region->nodes[i]);

        for (size_t j = 0; node->index < first && j < node->base.input_count; j++) {
            first = node->inputs[j] == value ? node->index : first;
        }
    }
    return first;
}

static bool stays_inside(const opd_region *region, const opd_value *value)
{
    for (size_t i = 0; i < value->consumer_count; i++) {
        if (!region_has(region, value->consumers[i])) {
            return false;
        }
    }
    return !(value->flags & OPD_VALUE_OUTPUT);
}

static bool member_is_valid(const opd_region *region, size_t member)
{
    const struct node *node = node_of(region->nodes[member]);
    const struct node *last = region_last(region);
    bool valid =
        node->index >= node_of(region->nodes[0])->index && node->index <= last->index &&
        !(region->node_count > 1 && (node->declaration->table.flags & OPD_OPERATOR_DATA_DEPENDENT));

    for (size_t i = 0; valid && i < member; i++) {
        valid = region->nodes[i] != &node->base;
    }
    for (size_t i = 0; valid && node != last && i < node->base.output_count; i++) {
        valid = stays_inside(region, node->base.outputs[i]);
    }
    for (size_t i = 0; valid && i < node->base.input_count; i++) {
        const opd_value *input = node->inputs[i];

        valid = !input || input->data || region_has(region, input->producer) ||
                region_lists(region, input);
    }
    return valid;
}

/* The node that alone reads the result of a DequantizeLinear, or NULL. */
static const struct node *dequantized_reader(const struct node *node)
{
    const opd_value *output = node_has_op(node, "DequantizeLinear") ? node->base.outputs[0] : NULL;

    return output && output->consumer_count == 1 ? node_of(output->consumers[0]) : NULL;
}

bool region_is_valid(const opd_region *region, const struct node *first)
{
    bool valid = region->size >= sizeof *region && region->heaviest < region->node_count &&
                 region->nodes[0] == &first->base;

    for (size_t i = 0; valid && i < region->node_count; i++) {
        valid = region->nodes[i];
    }
    for (size_t i = 0; valid && i < region->node_count; i++) {
        valid = member_is_valid(region, i);
    }
    for (size_t i = 0; valid && i < region->input_count; i++) {
        const opd_value *input = region->inputs[i];

        valid = !input || (!region_has(region, input->producer) &&
                           region_first_use(region, input) != SIZE_MAX);
    }
    return valid;
}

bool region_is_valid_for(const opd_region *region, const struct node *claimed)
{
    if (region->size < sizeof *region || region->node_count == 0) {
        return false;
    }
    const struct node *first = node_of(region->nodes[0]);

    return region_is_valid(region, dequantized_reader(first) == claimed ? first : claimed);
}

bool regions_equal(const opd_region *a, const opd_region *b)
{
    return a->node_count == b->node_count && a->input_count == b->input_count &&
           memcmp(a->nodes, b->nodes, a->node_count * sizeof *a->nodes) == 0 &&
           memcmp(a->inputs, b->inputs, a->input_count * sizeof *a->inputs) == 0;
}

opd_region *region_copy(struct pool *pool, const opd_region *region)
{
    opd_region *copy = pool_copy(pool, region, 1, sizeof *region);

    if (!copy) {
        return NULL;
    }
    copy->size = sizeof *copy;
    copy->nodes = pool_copy(pool, region->nodes, region->node_count, sizeof *region->nodes);
    copy->inputs = pool_copy(pool, region->inputs, region->input_count, sizeof *region->inputs);
    return copy->nodes && copy->inputs ? copy : NULL;
}

static bool is_sensitive(const opd_node *node)
{
    return node->declaration->flags & OPD_OPERATOR_SENSITIVE;
}

static bool has_sensitive_reader(const opd_region *region, const opd_value *value)
{
    for (size_t i = 0; i < region->node_count; i++) {
        const opd_node *node = region->nodes[i];

        for (size_t j = 0; is_sensitive(node) && j < node->input_count; j++) {
            if (node->inputs[j] == value) {
                return true;
            }
        }
    }
    return false;
}

/* All that the operand offers: no storage, one, or a wide and a narrow one in the same memory. */
static unsigned offered_storages(const struct candidate *candidate, size_t index, bool output)
{
    const opd_region *region = candidate->region;
    const opd_node *last = &region_last(region)->base;
    const opd_value *value = output ? last->outputs[index] : region->inputs[index];

    if (!candidate->signature) {
        return OPD_BIT(candidate->storage);
    }
    const opd_operand *operand = output ? signature_output(candidate->signature, index)
                                        : signature_input(candidate->signature, index);
    if (!output && (operand->flags & OPD_OPERAND_PACKED)) {
        return OPD_BIT(STORAGE_PLAIN);
    }
    unsigned side = operand->flags & OPD_OPERAND_HOST ? 0 : candidate->storage & STORAGE_DEVICE;
    if (value->dtype != OPD_FLOAT32 || !operand->held) {
        return OPD_BIT(side);
    }
    bool narrow = candidate->narrow && (operand->held & OPD_BIT(candidate->narrow)) &&
                  !(output ? is_sensitive(last) : has_sensitive_reader(region, value));
    return (operand->held & OPD_BIT(OPD_FLOAT32) ? OPD_BIT(side) : 0) |
           (narrow ? OPD_BIT(side | STORAGE_NARROW) : 0);
}

static bool has_two(unsigned storages)
{
    return storages & (storages - 1);
}

unsigned candidate_storages(const struct candidate *candidate, size_t index, bool output)
{
    unsigned storages = offered_storages(candidate, index, output);

    if (output && has_two(storages)) {
        return OPD_BIT((unsigned)__builtin_ctz(storages) | (candidate->storage & STORAGE_NARROW));
    }
    return storages;
}

opd_call candidate_call(const opd_host *host, const struct policy *policy,
                        const struct candidate *candidate)
{
    opd_call call = call_new(host, candidate->kernel, candidate->signature, candidate->region);

    call.precision = policy->narrow ? policy->narrow : OPD_FLOAT32;
    call.options = policy->options;
    call.variant = candidate->estimate.variant;
    return call;
}

static bool same_order(const opd_operand *a, const opd_operand *b)
{
    return a->layout == b->layout && memcmp(a->order, b->order, sizeof a->order) == 0;
}

static bool same_storages(const struct candidate *a, const struct candidate *b)
{
    const opd_region *region = a->region;
    bool same = true;

    for (size_t i = 0; same && i < region->input_count; i++) {
        same = !region->inputs[i] || (region->inputs[i]->flags & OPD_VALUE_CONSTANT) ||
               candidate_storages(a, i, false) == candidate_storages(b, i, false);
    }
    for (size_t i = 0; same && i < region_last(region)->base.output_count; i++) {
        same = candidate_storages(a, i, true) == candidate_storages(b, i, true);
    }
    return same;
}

/* Whether `a` can stand in for `b` wherever the planner could choose `b`, at no more cost. */
static bool beats(const struct candidate *a, const struct candidate *b)
{
    const opd_region *region = a->region;
    bool same = a->action == ACTION_KERNEL && b->action == ACTION_KERNEL && a->cost <= b->cost &&
                regions_equal(region, b->region);

    for (size_t i = 0; same && i < region->input_count; i++) {
        const opd_value *input = region->inputs[i];
        const opd_operand *mine = signature_input(a->signature, i);
        const opd_operand *other = signature_input(b->signature, i);

        same = !input || (input->flags & OPD_VALUE_CONSTANT) ||
               (same_order(mine, other) && mine->density == other->density &&
                !((mine->flags ^ other->flags) & OPD_OPERAND_PACKED));
    }
    for (size_t i = 0; same && i < region_last(region)->base.output_count; i++) {
        const opd_operand *mine = signature_output(a->signature, i);
        const opd_operand *other = signature_output(b->signature, i);

        same = same_order(mine, other) && mine->density == other->density;
    }
    return same && (!(a->narrow || a->storage || b->storage) || same_storages(a, b));
}

static void add(struct finder *finder, const struct candidate *candidate)
{
    struct candidate **end = &finder->list;

    for (const struct candidate *known = finder->list; known; known = known->next) {
        if (!finder->policy->exhaustive && beats(known, candidate)) {
            return;
        }
    }
    struct candidate *kept = pool_copy(finder->pool, candidate, 1, sizeof *candidate);
    if (!kept || !(kept->region = region_copy(finder->pool, candidate->region))) {
        finder->out_of_memory = true;
        return;
    }
    while (*end) {
        if (!finder->policy->exhaustive && beats(kept, *end)) {
            *end = (*end)->next;
        } else {
            end = &(*end)->next;
        }
    }
    *end = kept;
}

static bool resembles(const struct candidate *like, const opd_signature *signature,
                      const opd_region *region)
{
    return like->signature == signature && like->region->node_count == region->node_count &&
           region_last(like->region)->index == region_last(region)->index;
}

/* Where a signature fits, only a sensitive operator can leave an operand with no storage. */
static opd_status check_storages(const struct candidate *candidate, opd_error *error)
{
    const opd_region *region = candidate->region;
    bool fits = true;

    for (size_t i = 0; candidate->narrow && i < region->input_count; i++) {
        fits &= !region->inputs[i] || offered_storages(candidate, i, false);
    }
    for (size_t i = 0; candidate->narrow && i < region_last(region)->base.output_count; i++) {
        fits &= offered_storages(candidate, i, true) != 0;
    }
    return fits ? OPD_OK : OPD_FAIL(error, OPD_UNSUPPORTED, "the operator needs float32");
}

/* A kernel that can write either dtype makes a candidate for each. */
static void add_kernel(struct finder *finder, struct candidate candidate)
{
    const struct node *last = region_last(candidate.region);
    const struct candidate *like = finder->like;
    double cost = candidate_cost(finder->policy, &candidate);
    size_t saved = 0;

    for (size_t i = 0; candidate.narrow && i < last->base.output_count; i++) {
        if (has_two(offered_storages(&candidate, i, true))) {
            saved += storage_bytes(node_out(last, i), STORAGE_NARROW);
        }
    }
    if (saved == 0 || !like || like->storage == candidate.storage) {
        candidate.cost = cost + traffic_cost(finder->policy, candidate.storage, saved);
        add(finder, &candidate);
    }
    candidate.storage |= STORAGE_NARROW;
    if (saved > 0 && (!like || like->storage == candidate.storage)) {
        candidate.cost = cost;
        add(finder, &candidate);
    }
}

static void consider(struct finder *finder, const opd_region *region)
{
    const opd_kernel *table = &finder->kernel->table;

    for (size_t i = 0; i < table->signature_count; i++) {
        struct candidate candidate = {.action = ACTION_KERNEL,
                                      .kernel = finder->kernel,
                                      .signature = &table->signatures[i],
                                      .region = region,
                                      .narrow = finder->policy->narrow,
                                      .storage = finder->kernel->on_device ? STORAGE_DEVICE
                                                                           : STORAGE_PLAIN};
        opd_call call = candidate_call(finder->host, finder->policy, &candidate);

        if ((finder->like && !resembles(finder->like, candidate.signature, region)) ||
            call_supports(&call, &candidate.estimate, finder->refusal) ||
            check_storages(&candidate, finder->refusal)) {
            continue;
        }
        finder->taken = true;
        if (!finder->refusal) {
            add_kernel(finder, candidate);
        }
    }
}

static void take(opd_offer *offer, const opd_region *region)
{
    struct finder *finder = (struct finder *)offer;

    if (finder->refusal ? region_is_valid_for(region, finder->node)
                        : region_is_valid(region, finder->node)) {
        consider(finder, region);
    }
}

static void ask(struct finder *finder, const struct kernel *kernel)
{
    const opd_node *node = &finder->node->base;

    finder->kernel = kernel;
    if (kernel->table.claim) {
        kernel->table.claim(&kernel->table, node, &finder->offer);
    } else {
        opd_region region = region_of_node(&node);

        consider(finder, &region);
    }
}

static bool allows(const struct policy *policy, const struct kernel *kernel)
{
    return kernel->usable && !(kernel->table.flags & policy->excluded) &&
           (!kernel->on_device || policy->device) &&
           (!policy->plugin || policy->plugin == kernel->plugin);
}

static void add_own(struct finder *finder, enum action action, unsigned storage)
{
    const opd_node *node = &finder->node->base;
    opd_region region = region_of_node(&node);
    struct candidate candidate = {.action = action, .region = &region, .storage = storage};

    if (!finder->like || (finder->like->action == action && finder->like->storage == storage)) {
        candidate.cost = candidate_cost(finder->policy, &candidate);
        add(finder, &candidate);
    }
}

opd_status candidates_find(const opd_host *host, const struct node *node,
                           const struct policy *policy, const struct candidate *like,
                           struct pool *pool, struct candidate **list, opd_error *error)
{
    const struct declaration *declaration = node->declaration;
    struct finder finder = {{take}, host, policy, node, .like = like, .pool = pool};

    if (!policy->plugin || policy->plugin == declaration->plugin) {
        if (declaration->table.view) {
            add_own(&finder, ACTION_VIEW, STORAGE_PLAIN);
        }
        for (unsigned storage = 0; declaration->table.place && storage < STORAGE_COUNT; storage++) {
            if (policy_has_storage(policy, node->base.outputs[0], storage)) {
                add_own(&finder, ACTION_PLACE, storage);
            }
        }
    }
    for (const struct kernel *kernel = declaration->family->kernels; kernel;
         kernel = kernel->next) {
        if (allows(policy, kernel) && (!like || like->kernel == kernel)) {
            ask(&finder, kernel);
        }
    }
    /* A region starts at its earliest node, which may come before the one that is claimed. */
    const struct node *reader = dequantized_reader(node);

    for (finder.kernel = reader ? reader->declaration->family->kernels : NULL; finder.kernel;
         finder.kernel = finder.kernel->next) {
        const opd_kernel *table = &finder.kernel->table;

        if (allows(policy, finder.kernel) && (!like || like->kernel == finder.kernel) &&
            table->claim && kernel_is_quantized(table)) {
            table->claim(table, &reader->base, &finder.offer);
        }
    }
    *list = finder.list;
    return finder.out_of_memory ? FAIL_NO_MEMORY(error) : OPD_OK;
}

static bool list_refusals(const opd_host *host, const struct node *node,
                          const struct policy *policy, bool only_quantized, opd_error *error)
{
    opd_error refusal;
    bool taken = false;

    for (const struct kernel *kernel = node->declaration->family->kernels; kernel;
         kernel = kernel->next) {
        struct finder finder = {{take}, host, policy, node, .refusal = &refusal};

        if (!allows(policy, kernel) || (only_quantized && !kernel_is_quantized(&kernel->table))) {
            continue;
        }
        opd_error_set(&refusal, OPD_UNSUPPORTED, "the pattern does not match");
        ask(&finder, kernel);
        if (!finder.taken) {
            error_append(error, "; %s %s: %s", kernel->plugin->table.name, kernel->table.name,
                         refusal.message);
        }
        taken |= finder.taken;
    }
    return taken;
}

void candidates_explain(const opd_host *host, const struct node *node, const struct policy *policy,
                        opd_error *error)
{
    (void)list_refusals(host, node, policy, false, error);
}

bool candidates_explain_quantized(const opd_host *host, const struct node *node,
                                  const struct policy *policy, opd_error *error)
{
    return list_refusals(host, node, policy, true, error);
}
