/* One job from opd: a request, or several that may share runs, and their replies. */
#ifndef WORKER_JOB_H
#define WORKER_JOB_H

#include "daemon/engine/run.h"
#include "daemon/worker/worker.h"

struct item {
    struct request request;
    struct query query; /* of the request as a whole */
    int64_t samples;    /* along axis 0, if it can be cut there; else 0 */
    int64_t queue_us;
    struct samples *pictures; /* by input, if any input is one */
    struct memory room;       /* for its reply */

    bool finished;
    opd_status status;
    struct pack reply;   /* may have passed the room, and then only counts */
    size_t least_room;   /* set if it is known not to fit before anything runs */
    opd_tensor *outputs; /* inside the reply, once the first run has shown their shapes */
    size_t conversions;  /* as if it ran alone */
    size_t conversion_bytes;
    bool used_device;  /* in some run */
    bool rounded;      /* to the model's precision, in some run */
    struct pack steps; /* the items of a profile */
};

struct job {
    struct worker *worker;
    struct model *model; /* NULL for run_op, until its request is read */
    int64_t version;
    int64_t max_batch;
    int64_t id;
    int64_t progress_ns; /* between notices to opd; 0 for none */

    struct pool pool;
    struct item *items;
    size_t item_count;
    int64_t start_ns;
    int64_t told_ns; /* its start, or its last notice */
    int64_t runs;
};

/* The fields before `pool` are set. Adds the keys of the answer to its open map. */
opd_status job_run(struct job *job, const msgpack_object *items, struct pack *answer,
                   opd_error *error);

/* Between two runs, so that opd does not take a long job for a hung one. */
void job_tell_progress(struct job *job);

/* Plans the item's request, which is checked and has no data, and runs that plan once on zeros. */
opd_status job_rehearse(struct job *job, struct item *item, opd_error *error);

/* Runs the unfinished items together, and finishes them. After a failure none is finished. */
opd_status batch_run(struct job *job, struct item *items, size_t count, opd_error *error);

/* The plan of the item's first run if it ran alone, and how many runs that would take. */
opd_status batch_plan_alone(struct job *job, const struct item *item, struct entry **entry,
                            int64_t *runs, opd_error *error);

/* The query at which the kernels of those runs are chosen. */
opd_status batch_typical_query(struct job *job, const struct item *item, struct query *query,
                               opd_error *error);

/* Decodes and resizes the pictures of the unfinished items. An item with a bad one fails. */
void pictures_prepare(struct job *job);
void pictures_fini(struct item *item);

/* As run_gather(), for `length` rows of an input that is a picture. */
void pictures_gather(struct run *run, const struct item *item, size_t input, int64_t in_item,
                     int64_t in_run, int64_t length);

/* Adds `transforms` to the open map, if the item has pictures. */
void pictures_pack_transforms(const struct item *item, struct pack *pack);

/* Starts a success reply, and gives item->outputs, whose shapes and formats are set, their place in
 * it. Where there is no room, their data is NULL. */
void reply_open(const struct job *job, struct item *item, size_t output_count);

/* Checks what the request asks of an output before it is computed. */
opd_status reply_check_output(const struct item *item, const char *name, const opd_tensor *output,
                              opd_error *error);

/* These finish the item. `batch` counts the samples that it ran with. */
void reply_close(const struct job *job, struct item *item, int64_t batch);
void reply_explain(const struct job *job, struct item *item, const struct plan *plan, int64_t runs);
opd_status reply_tune(struct job *job, struct item *item, opd_error *error);
void reply_fail(struct item *item, const opd_error *error);

#endif
