/* Decides which models the local workers hold, within --max-model-bytes. It does no I/O and reads
 * no clock.
 *
 * A model is admitted when it is new, pinned or has a request, in the order in which they began to
 * wait. To make room, the least recently used are evicted. One that is in use first serves the
 * requests that it was loaded for, and then has a turn of a few times its load's length, so that
 * loading never takes all of the time. If only pinned models are in its way, a model is admitted
 * whatever its size. A slow first load counts as pinned, so that it holds up no request. */
#ifndef SERVER_MODELS_RESIDENCY_H
#define SERVER_MODELS_RESIDENCY_H

#include "daemon/server/models/model_table.h"

enum {
    RESIDENCY_SLOW_LOAD_NS = 500000000
};

struct residency {
    struct models *models;
    uint64_t local;      /* the set of workers that the budget covers. The owner sets it */
    int64_t last_new_ns; /* when a new model was last admitted */
    bool has_evictions;  /* whose memory has yet to come back */
    bool awaits_job;     /* the next review is due when a job ends */
};

/* Admits and evicts models, and counts their bytes. Returns when to call again if nothing else
 * happens, or INT64_MAX. */
int64_t residency_review(struct residency *residency, int64_t now_ns);

/* Whether one more local worker may start to load an admitted model, or has to wait for others
 * to leave. */
bool residency_has_room(struct residency *residency, const struct served_model *model);

/* A local worker has loaded the model, and measured it. */
void residency_end_load(struct served_model *model, size_t private_bytes, size_t shared_bytes,
                        int64_t now_ns);

/* A local worker has measured it again. Returns whether it has grown, which calls for a review. */
bool residency_grow(struct served_model *model, size_t private_bytes, size_t shared_bytes);

/* A load found too little free memory, although the budget had room. Returns whether another model
 * leaves, so that it is worth trying again. */
bool residency_make_room(struct residency *residency, struct served_model *model, int64_t now_ns);

#endif
