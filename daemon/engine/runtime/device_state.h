/* What the engine keeps on its device: two streams, the arenas, and two sets of staging buffers.
 * All of it belongs to whoever has its lock, except `lost`.
 *
 * Transfers are double-buffered. A run's inputs are gathered into pinned memory, and uploaded on a
 * stream of their own while the work stream still computes the run before. Only then do they move
 * into the arena, whose addresses the recordings hold. */
#ifndef ENGINE_RUNTIME_DEVICE_STATE_H
#define ENGINE_RUNTIME_DEVICE_STATE_H

#include <pthread.h>
#include <stdatomic.h>

#include "daemon/engine/plan/plan.h"

#define DRIVE(device, function, ...) (device)->driver->function((device)->host, __VA_ARGS__)

enum {
    STAGING_COUNT = 2
};

/* Memory that is replaced when it must grow. */
struct device_buffer {
    opd_memory kind;
    char *data;
    size_t bytes;
    size_t reserved; /* for the plans that were made at load */
    uint64_t serial; /* of the allocation, since the next may get the same address */
};

/* Where the inputs and outputs of one run wait. */
struct staging {
    struct device_buffer inputs;
    struct device_buffer device_inputs;
    struct device_buffer outputs;
    void *uploaded; /* events */
    void *done;
    bool busy;
};

struct device_state {
    const struct device *device; /* NULL in a CPU worker */
    pthread_mutex_t lock;        /* recursive */
    void *work;                  /* streams */
    void *uploads;
    void *timers[2]; /* events around a step that is timed */
    bool queued;     /* the work stream may have work left */
    struct device_buffer arena;
    struct device_buffer host_arena;
    struct staging stagings[STAGING_COUNT];
    atomic_bool lost;
};

/* Of `state`, only the lock is set. Call device_state_fini() whatever the result. */
opd_status device_state_init(struct device_state *state, const struct device *device,
                             opd_error *error);
void device_state_fini(struct device_state *state);

/* Takes the lock and a free set of staging buffers, and grows them and the arenas. A thread may
 * enter twice: the second time is for a run that follows the first, and shares its arenas. */
opd_status device_state_enter(struct device_state *state, const struct footprint *bytes,
                              struct staging **staging, opd_error *error);

/* If the run is `unfinished`, this first waits for both streams. */
void device_state_leave(struct device_state *state, struct staging *staging, bool unfinished);

/* Grows the arenas and all staging buffers, for good. */
opd_status device_state_reserve(struct device_state *state, const struct footprint *bytes,
                                opd_error *error);

/* Unless a run is under way, frees each buffer that is larger than both `keep_bytes` and what is
 * reserved. */
void device_state_trim(struct device_state *state, size_t keep_bytes);

/* Waits for the work stream. */
opd_status device_state_wait(struct device_state *state, opd_error *error);

/* Passes on a failure, as OPD_WORKER_CRASHED if the device is lost. Any thread may call. */
opd_status device_state_check(struct device_state *state, opd_status status, opd_error *error);

#endif
