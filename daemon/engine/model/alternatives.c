#include "daemon/engine/model/alternatives.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/memory.h"

/* No estimate is so far out that a kernel priced this much higher could win. */
#define MAX_COST_RATIO 4.0

enum {
    HASH_DIGITS = 16
};

/* Cuts what would not leave room for the hash, which covers it anyway. */
static void append(struct label *label, uint64_t *hash, const char *separator, const char *text)
{
    size_t used = strlen(label->text);

    *hash = tuning_hash(tuning_hash(*hash, separator, strlen(separator)), text, strlen(text));
    (void)snprintf(label->text + used, sizeof label->text - HASH_DIGITS - 1 - used, "%s%s",
                   used ? separator : "", text);
}

static uint64_t hash_attribute(uint64_t hash, const opd_attribute *attribute)
{
    hash = tuning_hash(hash, attribute->name, strlen(attribute->name));
    switch (attribute->type) {
    case OPD_ATTRIBUTE_INT:
    case OPD_ATTRIBUTE_INTS:
        return tuning_hash(hash, attribute->ints, attribute->count * sizeof *attribute->ints);
    case OPD_ATTRIBUTE_STRING:
        return tuning_hash(hash, attribute->strings[0], strlen(attribute->strings[0]));
    default:
        return hash; /* real numbers change no kernel's speed */
    }
}

static void make_one_field(struct label *label)
{
    for (char *at = label->text; (at = strpbrk(at, "\t\n"));) {
        *at = ' ';
    }
}

struct label step_label(const struct step *step)
{
    const opd_region *region = step->candidate.region;
    uint64_t hash = TUNING_HASH_START;
    struct label label = {""};
    char number[24];

    for (size_t i = 0; i < region->node_count; i++) {
        append(&label, &hash, "+", region->nodes[i]->op);
        for (size_t j = 0; j < region->nodes[i]->attribute_count; j++) {
            hash = hash_attribute(hash, region->nodes[i]->attributes[j]);
        }
    }
    for (size_t i = 0; i < step->input_count; i++) {
        const struct plan_slot *slot = step->inputs[i].slot;

        for (int axis = 0; slot && axis < slot->value->base.rank; axis++) {
            (void)snprintf(number, sizeof number, "%" PRId64, slot->value->base.shape[axis]);
            append(&label, &hash, axis ? "x" : ",", number);
        }
        if (slot && slot->storage != STORAGE_PLAIN) {
            hash = tuning_hash(hash, (uint8_t[]){(uint8_t)slot->storage, (uint8_t)slot->dtype}, 2);
        }
        if (slot && !slot->value->constant) {
            hash = tuning_hash(hash, slot->order.axes, sizeof slot->order.axes);
        }
    }
    size_t used = strlen(label.text);
    (void)snprintf(label.text + used, sizeof label.text - used, ",%016" PRIx64, hash);
    make_one_field(&label);
    return label;
}

struct label kernel_label(const struct kernel *kernel)
{
    struct label label;

    (void)snprintf(label.text, sizeof label.text, "%s/%s", kernel->plugin->table.name,
                   kernel->table.name);
    make_one_field(&label);
    return label;
}

static bool takes(const struct step *step, const struct candidate *other, size_t index, bool output)
{
    const struct plan_slot *slot = (output ? step->outputs : step->inputs)[index].slot;

    return !slot || ((candidate_storages(other, index, output) & OPD_BIT(slot->storage)) &&
                     need_met(candidate_need(other, step->outputs->slot->order, index, output),
                              &slot->value->base, slot->strides));
}

static bool is_alternative(const struct step *step, const struct candidate *other)
{
    const struct candidate *own = &step->candidate;
    bool fits = other->action == ACTION_KERNEL && other->kernel != own->kernel &&
                other->kernel->on_device == step->on_device &&
                other->cost <= own->cost * MAX_COST_RATIO &&
                regions_equal(other->region, own->region);

    for (size_t i = 0; fits && i < step->input_count; i++) {
        fits = takes(step, other, i, false);
    }
    for (size_t i = 0; fits && i < step->output_count; i++) {
        fits = takes(step, other, i, true);
    }
    return fits;
}

/* Keeps the cheapest signature of each kernel. */
static opd_status find_alternatives(const struct plan *plan, const struct step *step,
                                    struct pool *pool, struct candidate **alternatives,
                                    opd_error *error)
{
    struct policy policy = plan->problem.policy;
    struct candidate *all = NULL;
    struct candidate **last = NULL;

    policy.exhaustive = true;
    *alternatives = NULL;
    opd_status status =
        candidates_find(plan->problem.host, node_of(step->candidate.region->nodes[0]), &policy,
                        NULL, pool, &all, error);
    for (struct candidate *next; !status && all; all = next) {
        next = all->next;
        all->next = NULL;
        if (!is_alternative(step, all)) {
            continue;
        }
        if (last && (*last)->kernel == all->kernel) {
            *last = all->cost < (*last)->cost ? all : *last;
        } else {
            last = last ? &(*last)->next : alternatives;
            *last = all;
        }
    }
    return status;
}

static bool replace(struct plan *plan, struct step *step, const struct candidate *alternative)
{
    struct order order = step->outputs->slot->order;
    const opd_region *region = region_copy(&plan->graph.pool, alternative->region);

    if (!region) {
        return false;
    }
    step->candidate = *alternative;
    step->candidate.region = region;
    step->candidate.next = NULL;
    step->node = node_of(region->nodes[region->heaviest]);
    for (size_t i = 0; i < step->input_count; i++) {
        if (step->inputs[i].slot) {
            step->inputs[i].need = candidate_need(alternative, order, i, false);
        }
    }
    for (size_t i = 0; i < step->output_count; i++) {
        step->outputs[i].need = candidate_need(alternative, order, i, true);
    }
    return true;
}

static const struct candidate *pick(const struct step *step, const struct candidate *alternatives,
                                    struct kernel_choice *choice)
{
    const struct tuning_record *record =
        choice->tuning ? tuning_find(choice->tuning, step_label(step).text) : NULL;
    const struct candidate *picked = NULL;

    for (size_t i = 0; alternatives; alternatives = alternatives->next, i++) {
        bool wanted = choice->tuning ? record && strcmp(kernel_label(alternatives->kernel).text,
                                                        record->kernel) == 0
                                     : i == choice->index;

        picked = wanted && !picked ? alternatives : picked;
        choice->count = i < choice->count ? choice->count : i + 1;
    }
    return picked;
}

opd_status use_alternatives(struct plan *plan, void *choice, opd_error *error)
{
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < plan->step_count; i++) {
        struct step *step = plan->steps[i];
        struct pool scratch = {0};
        struct candidate *alternatives = NULL;

        if (step->action == ACTION_KERNEL) {
            status = find_alternatives(plan, step, &scratch, &alternatives, error);
        }
        const struct candidate *picked =
            !status && alternatives ? pick(step, alternatives, choice) : NULL;
        if (picked && !replace(plan, step, picked)) {
            status = FAIL_NO_MEMORY(error);
        }
        pool_fini(&scratch);
    }
    return status;
}
