/* One request's way through a pipeline. pipeline_run.c decides when each step's requests are made.
 * What they say, and what becomes of their replies, depends on the kind of pipeline. */
#ifndef SERVER_API_PIPELINE_STATE_H
#define SERVER_API_PIPELINE_STATE_H

#include "daemon/server/api/api_state.h"

/* One request of a step. */
struct step_request {
    size_t step;
    size_t first; /* of the step's items that it covers, and their number */
    size_t count;
    enum task_type method; /* of a step that crops */
    bool keeps_pixels;

    struct rpc_reply reply;
    msgpack_unpacked unpacked; /* of that reply, once it is read */
    STAILQ_ENTRY(step_request) link;
};

STAILQ_HEAD(step_requests, step_request);

struct step_state {
    size_t items; /* that it has to work on, once the steps that it needs are done */
    size_t issued;
    size_t open; /* requests */
    struct step_requests read;
    struct triton_config *triton; /* held, if its member reshapes tensors */

    /* From its requests and replies. */
    const msgpack_object *info; /* of the last, or NULL */
    int64_t version;
    int64_t requests;
    int64_t decodings; /* of picture files, by a step that crops */
    int64_t batch;     /* the largest */
    int64_t conversions;
    int64_t queue_us;
    int64_t compute_us;
};

/* A request that is being written. */
struct step_message {
    opd_error fault;  /* why it cannot be sent, if it has a status */
    struct pack pack; /* an open map */
    struct pipeline_run *run;
    struct shm_block **blocks; /* that it refers to */
    size_t block_count;
};

struct pipeline_kind {
    /* Checks what the interface cannot say, and sets `wanted` and `final`. */
    opd_status (*begin)(struct pipeline_run *run, opd_error *error);

    /* Adds the keys that differ from step to step, for the items from request->first on. It sets
     * request->count if that is not 1. */
    void (*write_request)(struct pipeline_run *run, struct step_request *request,
                          const struct interface *member, struct step_message *message);

    /* Takes a successful reply, and sets the `items` of the steps that need it. */
    opd_status (*read_reply)(struct pipeline_run *run, const struct step_request *request,
                             opd_error *error);

    /* Adds the results to the open map. It may be called twice. */
    void (*write_results)(const struct pipeline_run *run, struct pack *pack);
};

struct pipeline_run {
    struct call_group group; /* first, so that its callbacks find the rest */
    struct api *api;
    struct rpc_call *call;
    const struct served_model *model; /* whose interface may change between two turns */
    const struct pipeline *pipeline;
    const struct pipeline_kind *kind;
    void *values; /* the kind's own */
    struct pool pool;

    /* Sets of steps. */
    uint64_t wanted;
    uint64_t final; /* the run's own reply takes from theirs */
    uint64_t done;

    struct step_requests arrived; /* whose replies have yet to be read */
    struct pipeline_reply *reply; /* its own, while that is written */
    bool is_due;
    TAILQ_ENTRY(pipeline_run) link;
    struct step_state steps[];
};

/* The block of the run's request or of a step's reply in which these bytes lie, or NULL. */
struct shm_block *run_find_block(const struct pipeline_run *run, const void *bytes, size_t size);

/* Adds an item of the run's request or of a step's reply. Its bins become references. */
void step_message_forward(struct step_message *message, const char *key,
                          const msgpack_object *object);

/* The same for a tensor whose data lies there. */
void step_message_tensor(struct step_message *message, const char *key, const opd_tensor *tensor);

/* The same for bytes. */
void step_message_bytes(struct step_message *message, const char *key, const void *bytes,
                        size_t size);

#endif
