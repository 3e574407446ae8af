/* A pipeline: a graph of steps, each of which runs a model of the folder. Its steps either crop the
 * boxes that another found, as pipeline_file.h reads them, or pass tensors, as in ensemble.h. */
#ifndef SERVER_CONFIG_PIPELINE_H
#define SERVER_CONFIG_PIPELINE_H

#include "daemon/base/pool.h"
#include "proto/messages/interface.h"

enum {
    PIPELINE_MAX_STEPS = 64,
    PIPELINE_MAX_CROP_DEPTH = 3, /* crops of crops, whose results have to fit UNPACK_MAX_DEPTH */
};

#define PIPELINE_NO_STEP SIZE_MAX

/* Ties an input or an output of a step's model to a tensor of the pipeline. */
struct pipeline_binding {
    const char *port;
    const char *name;
    size_t tensor;
};

struct pipeline_bindings {
    struct pipeline_binding *items;
    size_t count;
};

/* Indices, as digits, and labels. */
struct class_list {
    const char **items;
    size_t count;
};

/* What a step does with pictures. What is absent is as in struct task_request. */
struct crop_options {
    size_t source; /* the step whose boxes it crops; PIPELINE_NO_STEP for the one that begins */
    struct class_list only; /* of those boxes; empty for all */
    double margin;          /* on each side of a box, as a part of its size */

    bool has_method;
    enum task_type method; /* TASK_NONE is `infer`, and TASK_CLASSIFY that with `top_k` */
    const char *output;
    int64_t top_k;
    double min_score;
    double iou;
    int64_t max_detections;
    int agnostic;
    struct class_list classes;
};

struct pipeline_step {
    const char *name; /* in an ensemble, its model's */
    const char *model;
    int64_t version; /* 0 for the highest that is ready */
    int line;
    uint64_t needs; /* the set of steps whose results it takes */

    struct crop_options crop;
    struct pipeline_bindings inputs;
    struct pipeline_bindings outputs;
};

struct pipeline_tensor {
    const char *name;
    size_t producer; /* PIPELINE_NO_STEP for an input */
};

struct pipeline {
    const char *path;
    struct pipeline_step *steps;
    size_t step_count;

    /* The rest is an ensemble's. Its first tensors are its inputs, and then its outputs. */
    bool is_ensemble;
    int64_t max_batch_size; /* unless it is 0, the ports have a batch axis */
    struct port *inputs;    /* one without a dtype takes pictures' files */
    size_t input_count;
    struct port *outputs;
    size_t output_count;
    struct pipeline_tensor *tensors;
    size_t tensor_count;

    struct pool pool;
};

static inline uint64_t step_bit(size_t step)
{
    return step == PIPELINE_NO_STEP ? 0 : (uint64_t)1 << step;
}

/* NULL if out of memory. */
struct pipeline *pipeline_new(const char *path);
void pipeline_free(struct pipeline *pipeline); /* takes NULL */

/* The result holds until the next call. NULL on failure. */
struct pipeline_step *pipeline_add_step(struct pipeline *pipeline, int line, opd_error *error);

/* Puts the step's place and name before a message, and returns its status. */
opd_status pipeline_blame(const struct pipeline *pipeline, const struct pipeline_step *step,
                          opd_error *error);

/* Fails if steps wait for each other. */
opd_status pipeline_check_order(const struct pipeline *pipeline, opd_error *error);

/* One version of a pipeline in the folder. */
struct named_pipeline {
    const char *name;
    int64_t version;
    const struct pipeline *pipeline;
    bool visited; /* scratch, which starts as false */
};

/* Fails if the first of them could come to run itself, through any of the others. */
opd_status pipeline_check_nesting(struct named_pipeline *all, size_t count, opd_error *error);

/* Adds `pipeline`, a key of `describe`, to the open map. It is nil for NULL. */
void pipeline_pack(const struct pipeline *pipeline, struct pack *pack);

/* Adds a map from the ports to their tensors. */
void pipeline_pack_bindings(const struct pipeline_bindings *bindings, const char *key,
                            struct pack *pack);

#endif
