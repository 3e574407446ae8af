/* The table of models.
 *
 * A struct served_model is one reading of one version's files, and never changes what it computes.
 * It is in one of three places:
 *
 *     listed      in `all`, where requests find it
 *     successor   behind a listed one that serves, whose place it takes once it is warm
 *     retired     out of reach, until its accepted requests are done and the workers let it go */
#ifndef SERVER_MODELS_MODEL_TABLE_H
#define SERVER_MODELS_MODEL_TABLE_H

#include "daemon/server/config/settings.h"
#include "daemon/server/core/list.h"
#include "daemon/server/models/unloaded_versions.h"
#include "daemon/server/scheduler/scheduler_state.h"
#include "proto/messages/interface.h"

enum model_state {
    MODEL_LOADING,
    MODEL_READY,
    MODEL_FAILED
};

/* Which workers have a model, and which failed to. workers/placement.c keeps it. */
struct model_placement {
    /* Sets of workers. */
    uint64_t holders;
    uint64_t loaders;
    uint64_t refused; /* could not load it, but may after a restart */
    uint64_t crashed; /* crashed or hung while they loaded it */

    bool has_loaded; /* a worker has loaded it, so several may at once */
    bool has_snapshot;
    unsigned kills;             /* from outside, of workers that were loading it; in a row */
    unsigned ambiguous_crashes; /* crashes while it loaded beside a job */

    int64_t retry_ns; /* when the refused try again, after a fault that may pass; or 0 */
    unsigned retries; /* in a row */

    struct circuit_breaker breaker;
    int64_t cool_until_ns; /* 0 unless it is failed only for a cool-down */
};

/* Whether the local workers are to have a model, and what that takes. residency.c keeps it. */
struct model_residency {
    /* Its owner sets these two before each review. */
    uint64_t hosts; /* the set of local workers that have it while it is admitted */
    bool in_use;    /* a request waits or runs */

    bool admitted;
    bool superseded; /* it has left once for a higher version */
    bool was_in_use; /* at the last review */
    bool has_estimate;
    bool small_weights;   /* the planner is to prefer them */
    bool loads_slowly;    /* for the first time */
    bool lacks_memory;    /* its load waits until the evicted have left */
    size_t displaced;     /* other models, since its last load that found memory */
    size_t private_bytes; /* in each worker. These two are estimates until it has been loaded */
    size_t shared_bytes;  /* in all of them together */
    size_t held_bytes;    /* by the local workers, now */
    int64_t since_ns;     /* its admission or eviction */
    int64_t loaded_ns;    /* the end of the first load since its admission, or 0 */
    int64_t used_ns;
};

/* What a pipeline knows of its members. pipeline_review.c keeps it. */
struct model_members {
    uint64_t stamp; /* of those that its interface was made from */
    bool resident;  /* all of them */
    bool reshapes;  /* one of them does, so tensors pass in row-major order */
    bool verified;  /* its own files were finished */
};

struct served_model {
    char *name;
    int64_t version;
    char *path;
    char *root;     /* of the models folder, when it was read */
    uint64_t stamp; /* of its entry */
    size_t file_bytes;
    struct dependencies dependencies;
    size_t settle_ms; /* for which those must have stayed the same */
    struct settings settings;
    int64_t created_ns;

    enum model_state state;
    opd_error error;            /* once failed; before that, why a worker could not load it */
    struct interface interface; /* once ready; it lives in `zone` */
    msgpack_zone *zone;
    struct queue queue;
    struct model_placement placement;
    struct model_residency residency;
    struct model_members members;

    struct served_model *successor; /* loading, or failed */
    bool has_bad_files;             /* no worker is to load or serve it */
    bool read_again; /* once it has failed: that may pass without a change to its files */
    bool has_served;
    bool retired;
    bool gone;     /* its file is, but it serves until another version can */
    bool at_start; /* its name was found at start, so readiness depends on it */
    TAILQ_ENTRY(served_model) link;
    TAILQ_ENTRY(served_model) alive_link;
};

struct models {
    TAILQ_HEAD(model_list, served_model) all; /* by name, then from the highest version down */
    struct model_list alive; /* those, their successors and the retired, oldest first */
    struct unloaded unloaded;
    struct batcher pipelines; /* of their queues, which hold the requests under way */
    bool changed;             /* the supervisor has to look at them again */
    size_t held_bytes;        /* of them all */
    int64_t last_id;
    const struct config *config;
    struct scheduler *scheduler;
};

/* Counts by name, as `health` does. */
struct model_summary {
    int64_t loading;
    int64_t failed;
    bool all_ready; /* of those found at start */
    bool all_warm;  /* the same, if a version that only cools down counts too */
};

void models_init(struct models *models, struct scheduler *scheduler);
void models_fini(struct models *models);

/* Reads the entry's settings, and adds it as loading or failed. If that version serves already, or
 * may do so again, it becomes its successor. NULL if out of memory. */
struct served_model *models_add(struct models *models, const struct listing *listing,
                                const struct listing_entry *entry);

/* Makes a warm model ready, in the place of the one that it succeeds. */
void models_publish(struct models *models, struct served_model *model);

/* Takes a listed model, and its successor, out of reach. */
void models_retire(struct models *models, struct served_model *model);

/* Frees a retired model that nothing refers to. */
void models_remove(struct models *models, struct served_model *model);

/* Version 0 is the highest that is ready. Fails unless the model is ready. */
opd_status models_find(const struct models *models, const char *name, int64_t version,
                       struct served_model **model, opd_error *error);

/* Among the listed, whatever their state. Version 0 is the highest. NULL if there is none. */
struct served_model *models_get(const struct models *models, const char *name, int64_t version);
struct served_model *model_next_version(const struct served_model *model);

/* From this model, which may be NULL, down to the lowest version of its name. */
#define FOR_EACH_VERSION(item, first) FOR_EACH_LINKED(item, first, model_next_version(item))

/* The highest version of the next name, or NULL. */
struct served_model *model_next_name(const struct served_model *model);

/* Whether a version of the name is ready. */
bool models_serve(const struct models *models, const char *name);

struct model_summary models_summary(const struct models *models);

/* NULL for the queue of run_op, and for NULL. */
static inline struct served_model *model_of(const struct queue *queue)
{
    return queue && queue->model_id
               ? (struct served_model *)((char *)queue - offsetof(struct served_model, queue))
               : NULL;
}

/* Of the latest files that were read for a listed model's version. */
static inline struct served_model *model_newest(struct served_model *model)
{
    return model->successor ? model->successor : model;
}

/* Whether a worker has it, so that a request need not wait for a load. */
static inline bool model_is_resident(const struct served_model *model)
{
    return model->queue.workers != 0 || model->members.resident;
}

/* Whether it was idle, and no local worker has loaded it since. */
static inline bool model_is_waking(const struct served_model *model)
{
    return model->state == MODEL_READY && model->residency.loaded_ns == 0;
}

/* A request has joined its queue. */
void model_note_request(struct models *models, struct served_model *model, int64_t now_ns);

void model_fail(struct served_model *model, const opd_error *cause);

/* Whether a load that failed so may succeed later with the same files, as after a full disk. */
static inline bool fault_may_pass(opd_status status)
{
    return status == OPD_UNAVAILABLE || status == OPD_OVERLOADED;
}

/* What a request for a model that is not ready gets. Returns OPD_UNAVAILABLE. */
opd_status model_refusal(const struct served_model *model, opd_error *error);

/* Adds the keys of a listed model's entry in `list_models` to the open map. */
void model_pack(const struct served_model *model, struct pack *pack);

#endif
