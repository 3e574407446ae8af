/* The state of one opd-worker process. */
#ifndef WORKER_JOBS_WORKER_H
#define WORKER_JOBS_WORKER_H

#include "daemon/worker/jobs/op_cache.h"

struct worker_process {
    opd_host host;
    struct registry registry;
    struct engine engine;
    struct weight_cache weight_cache;
    struct op_cache op_cache;
    int64_t id;
    const char *state_folder; /* or NULL */
    struct loaded *models;
    pthread_mutex_t models_lock;
};

#endif
