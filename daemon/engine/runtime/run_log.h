/* What a run has done after its first stage: its conversions, and for a profile its steps. A step
 * that runs many times, as in a loop, is listed once with the sum of its times. */
#ifndef ENGINE_RUNTIME_RUN_LOG_H
#define ENGINE_RUNTIME_RUN_LOG_H

#include "daemon/engine/plan/explain.h"
#include "daemon/engine/runtime/context.h"

/* Zeroed, it is ready, and keeps no steps. */
struct run_log {
    size_t conversions;
    size_t conversion_bytes;
    bool used_device;
    bool rounded; /* some plan uses the model's narrow dtype */

    bool timed;
    struct pool pool;
    struct map by_key;
    struct log_entry **entries;
    size_t entry_count;
};

void run_log_fini(struct run_log *log);

/* The time less its pauses, if the run is timed, and else 0. */
int64_t run_log_clock(const struct run_log *log);

/* Notes a run of a plan that has just ended, and a node that has just been computed. */
opd_status run_log_plan(struct run_log *log, const struct context *context, opd_error *error);
opd_status run_log_eager(struct run_log *log, const struct eager_step *step, int64_t start_ns,
                         opd_error *error);

/* Adds the steps to the open array, with their times since `origin_ns` unless that is negative. */
void run_log_pack(const struct run_log *log, int64_t origin_ns, struct pack *pack);

#endif
