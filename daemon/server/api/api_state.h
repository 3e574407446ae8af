/* The daemon as a front end sees it. A front end turns its protocol's requests into native messages
 * for api_submit() in methods.h, and the replies back. It may also read the first group below. */
#ifndef SERVER_API_API_STATE_H
#define SERVER_API_API_STATE_H

#include "daemon/server/api/model_lifecycle.h"
#include "daemon/server/core/access.h"

struct api {
    const struct config *config;
    uv_loop_t *loop;
    const struct access *access;
    struct memory_budget *memory;
    struct models *models;
    struct scheduler *scheduler; /* for caller_init() */

    struct supervisor *supervisor;
    const size_t *connections; /* the number that are open */
    int64_t started_ns;

    struct lifecycle lifecycle;
    TAILQ_HEAD(, pipeline_run) due_runs; /* which have replies to read, */
    uv_idle_t run_turn;                  /* at this; the loop's owner closes it */
    struct queue awaiting_hello;         /* calls of list_ops; no worker takes from here */
    struct pack ops;                     /* their reply, or empty; */
    struct pack public_ops;              /* the same without paths; */
    uint64_t ops_changes;                /* and the worker pool's `changes` when those were made */
};

/* The owner has set the first two groups, and zeroed the rest. Call api_fini() whatever the result.
 * A zeroed api takes that too. */
opd_status api_start(struct api *api, struct state_folder *state, opd_error *error);
void api_fini(struct api *api);

static inline enum daemon_phase api_phase(const struct api *api)
{
    return api->scheduler->phase;
}

/* Nothing counts as ready or warm without a worker, or once the daemon is told to stop. */
struct model_summary api_health(const struct api *api);

/* Reads the models folder, replaces the local workers, and then retries failed models. */
void api_reload(struct api *api);
bool api_is_reloading(const struct api *api);

/* Whether a worker is up, every model is ready or failed, and no reload is under way. */
bool api_is_settled(const struct api *api);

/* Counts an inference that a front end refused before it became a call. */
void api_count_refusal(struct api *api, const opd_error *error);

/* Takes the server's paths out of an error, unless the client is an admin. `token` may be NULL. */
void api_redact(const struct api *api, const struct rpc_caller *caller, const char *token,
                opd_error *error);

#endif
