#include "daemon/engine/runtime/run_log.h"

#include <opd/tensor.h>

#include "daemon/base/memory.h"
#include "daemon/engine/runtime/plan_cache.h"
#include "daemon/registry/thread_pool.h"

/* Of a plan, or of a node that ran without one. */
struct log_entry {
    struct log_key {
        const void *what; /* the plan, or the operator */
        size_t origin;
        const void *kernel;
        size_t action;
    } key;
    const struct plan *plan;
    struct eager_step step; /* as it first ran */
    struct step_time *times;
    int64_t calls;
};

enum {
    MOST_ENTRIES = 1 << 16 /* a loop may have another plan for each iteration */
};

void run_log_fini(struct run_log *log)
{
    for (size_t i = 0; i < log->entry_count; i++) {
        plan_release(log->entries[i]->plan);
    }
    map_fini(&log->by_key);
    pool_fini(&log->pool);
    *log = (struct run_log){0};
}

int64_t run_log_clock(const struct run_log *log)
{
    return log->timed ? thread_pool_clock_ns() : 0;
}

/* Adds the times to the entry with this key, which is new if its `calls` are then 1. */
static opd_status add_times(struct run_log *log, struct log_key key, const struct step_time *times,
                            size_t count, struct log_entry **found, opd_error *error)
{
    struct log_entry *entry = map_find(&log->by_key, &key, sizeof key);

    for (size_t i = 0; entry && i < count; i++) {
        entry->times[i].time_ns += times[i].time_ns;
    }
    if (!entry && log->entry_count == MOST_ENTRIES) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "the profile has more than %d plans and nodes",
                        MOST_ENTRIES);
    }
    if (!entry) {
        entry = pool_copy(&log->pool, &(struct log_entry){.key = key}, 1, sizeof *entry);
        if (!entry || !(entry->times = pool_copy(&log->pool, times, count, sizeof *times)) ||
            !map_put(&log->by_key, &entry->key, sizeof key, entry) ||
            !POOL_APPEND(&log->pool, log->entries, log->entry_count, entry)) {
            return FAIL_NO_MEMORY(error);
        }
    }
    entry->calls++;
    *found = entry;
    return OPD_OK;
}

opd_status run_log_plan(struct run_log *log, const struct context *context, opd_error *error)
{
    const struct plan *plan = context->plan;
    struct log_entry *entry = NULL;

    log->conversions += plan->conversions;
    log->conversion_bytes += plan->conversion_bytes;
    log->used_device |= plan->uses_device;
    log->rounded |= plan->precision != OPD_FLOAT32;
    if (!log->timed) {
        return OPD_OK;
    }
    opd_status status = add_times(log, (struct log_key){.what = plan}, context->times,
                                  plan->step_count, &entry, error);
    if (entry && !entry->plan) {
        entry->plan = plan_retain(plan);
    }
    return status;
}

static bool copy_step(struct pool *pool, struct eager_step *copy, const struct eager_step *step)
{
    size_t count = step->input_count + step->output_count;
    opd_tensor **tensors = pool_allocate(pool, count, sizeof *tensors);
    const opd_value **values = pool_allocate(pool, count, sizeof *values);
    bool fine = tensors && values;

    for (size_t i = 0; fine && i < count; i++) {
        if (step->values[i]) {
            tensors[i] = pool_copy(pool, step->tensors[i], 1, sizeof *tensors[i]);
            values[i] = pool_copy(pool, step->values[i], 1, sizeof *values[i]);
            fine = tensors[i] && values[i];
        }
    }
    *copy = *step;
    copy->tensors = tensors;
    copy->values = values;
    copy->node = pool_copy(pool, step->node, 1, sizeof *step->node);
    return fine && copy->node;
}

opd_status run_log_eager(struct run_log *log, const struct eager_step *step, int64_t start_ns,
                         opd_error *error)
{
    if (!log->timed) {
        return OPD_OK;
    }
    struct log_key key = {step->node->base.name, step->node->origin,
                          step->kernel ? (const void *)step->kernel : step->node->declaration,
                          step->action};
    struct step_time time = {start_ns, run_log_clock(log) - start_ns};
    struct log_entry *entry = NULL;
    opd_status status = add_times(log, key, &time, 1, &entry, error);

    if (!entry) {
        return status;
    }
    if (entry->calls > 1) {
        entry->step.flops += step->flops;
    } else if (!copy_step(&log->pool, &entry->step, step)) {
        log->entry_count--;
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = step->action == ACTION_MOVE;
         step->action != ACTION_VIEW && i < step->input_count + step->output_count; i++) {
        entry->step.bytes += step->values[i] ? opd_tensor_bytes(step->tensors[i]) : 0;
    }
    return OPD_OK;
}

void run_log_pack(const struct run_log *log, int64_t origin_ns, struct pack *pack)
{
    for (size_t i = 0; i < log->entry_count; i++) {
        const struct log_entry *entry = log->entries[i];
        struct timing timing = {origin_ns < 0 ? NULL : entry->times, origin_ns, entry->calls, true};

        if (entry->plan) {
            explain_steps(entry->plan, &timing, pack);
        } else {
            explain_eager_step(&entry->step, &timing, pack);
        }
    }
}
