/* The state of one opd-worker process. */
#ifndef WORKER_WORKER_H
#define WORKER_WORKER_H

#include "daemon/worker/operators.h"

struct memory {
    char *data;
    size_t size;
};

struct worker {
    opd_host host;
    struct registry registry;
    struct engine engine;
    struct operators operators;
    int64_t id;
    const char *state_folder; /* or NULL */
    struct memory requests;
    struct memory replies;
    struct loaded *models;
    pthread_mutex_t models_lock;

    /* Tells opd that a job moves on. Set while it serves. */
    void (*tell_progress)(void *channel, int64_t job_id);
    void *channel;
};

/* Answers opd on `url` until opd goes away. */
opd_status worker_serve(struct worker *worker, const char *url, opd_error *error);

/* Writes to standard output what `opctl check-model` shows. False if that could not be written.
 * `precision` may be NULL. */
bool worker_check_model(struct worker *worker, const char *path, const char *precision);

/* Writes a whole list_ops reply. */
void catalogue_pack(const struct registry *registry, struct pack *pack);

#endif
