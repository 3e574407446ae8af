/* The table of models.
 *
 * A struct model is one reading of one version's files, and never changes what it computes. It is
 * in one of three places:
 *
 *     listed      in `all`, where requests find it
 *     successor   behind a listed one that serves, whose place it takes once it is warm
 *     retired     out of reach, until its accepted requests are done and the workers let it go */
#ifndef SERVER_MODELS_MODELS_H
#define SERVER_MODELS_MODELS_H

#include "daemon/server/calls/batcher.h"
#include "daemon/server/calls/counters.h"
#include "daemon/server/config/settings.h"
#include "daemon/server/models/holds.h"
#include "daemon/server/models/listing.h"
#include "daemon/server/workers/strikes.h"
#include "proto/interface.h"

/* Where requests wait and are counted. Each model has one, and so has run_op. */
struct lane {
    struct model *model; /* NULL for run_op */
    int64_t model_id;    /* on the channel; 0 for run_op */
    struct queue queue;
    struct counters *counters; /* in the ledger */
    double reply_ratio;        /* the most reply bytes per input byte so far */
    size_t largest_reply;
};

enum model_state {
    MODEL_LOADING,
    MODEL_READY,
    MODEL_FAILED
};

/* What the workers have made of a model. Only placement.c writes it. */
struct standing {
    /* Sets of workers. */
    uint64_t holders;
    uint64_t loaders;
    uint64_t refusers; /* could not load it, but may in another life */
    uint64_t victims;  /* crashed or hung while they loaded it */

    bool proven; /* a worker has loaded it, so several may at once */
    bool has_snapshot;
    bool has_external_data;
    unsigned kills;      /* from outside, of workers that were loading it; in a row */
    unsigned suspicions; /* crashes while it loaded beside a job */

    struct strikes strikes;
    int64_t cool_until_ns; /* 0 unless it is failed only for a cool-down */
};

struct model {
    char *name;
    int64_t version;
    char *path;
    char *root; /* of the models folder, when it was read */
    struct stamp stamp;
    uint64_t labels_stamp;
    struct settings settings;
    int64_t created_ns;

    enum model_state state;
    opd_error error;            /* once failed; before that, why a worker could not load it */
    struct interface interface; /* once ready; it lives in `zone` */
    msgpack_zone *zone;
    struct lane lane;
    struct standing standing;

    struct model *successor; /* loading, or failed */
    bool has_served;
    bool retired;
    bool gone;     /* its file is, but it serves until another version can */
    bool at_start; /* its name was found at start, so readiness depends on it */
    TAILQ_ENTRY(model) link;
    TAILQ_ENTRY(model) alive_link;
};

struct models {
    TAILQ_HEAD(model_list, model) all; /* by name, then from the highest version down */
    struct model_list alive;           /* those, their successors and the retired, oldest first */
    struct holds holds;
    bool changed; /* the supervisor has to look at them again */
    int64_t last_id;
    const struct config *config;
    struct batcher *batcher;
    struct ledger ledger;
};

/* Counts by name, as `health` does. */
struct census {
    int64_t loading;
    int64_t failed;
    bool all_ready; /* of those found at start */
    bool all_warm;  /* the same, if a version that only cools down counts too */
};

void models_init(struct models *models, const struct config *config, struct batcher *batcher);
void models_fini(struct models *models);

/* Reads the entry's settings, and adds it as loading or failed. If that version serves already, or
 * may do so again, it becomes its successor. NULL if out of memory. */
struct model *models_add(struct models *models, const char *root, const struct entry *entry);

/* Makes a warm model ready, in the place of the one that it succeeds. */
void models_publish(struct models *models, struct model *model);

/* Takes a listed model, and its successor, out of reach. */
void models_retire(struct models *models, struct model *model);

/* Frees a retired model that nothing refers to. */
void models_remove(struct models *models, struct model *model);

/* Version 0 is the highest that is ready. Fails unless the model is ready. */
opd_status models_find(const struct models *models, const char *name, int64_t version,
                       struct model **model, opd_error *error);

/* Among the listed, whatever their state. Version 0 is the highest. NULL if there is none. */
struct model *models_get(const struct models *models, const char *name, int64_t version);
struct model *model_next_version(const struct model *model);

/* The highest version of the next name, or NULL. */
struct model *model_next_name(const struct model *model);

/* Whether a version of the name is ready. */
bool models_serve(const struct models *models, const char *name);

struct census models_census(const struct models *models);

/* Of the latest files that were read for a listed model's version. */
static inline struct model *model_newest(struct model *model)
{
    return model->successor ? model->successor : model;
}

void model_fail(struct model *model, const opd_error *cause);

/* What a request for a model that is not ready gets. Returns OPD_UNAVAILABLE. */
opd_status model_refusal(const struct model *model, opd_error *error);

/* Adds the keys of a listed model's entry in `list_models` to the open map. */
void model_pack(const struct model *model, struct pack *pack);

#endif
