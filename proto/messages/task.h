/* What a model's outputs mean, and so how they become boxes, a class map, an embedding or a
 * picture. docs/reference/tasks.md explains each key. */
#ifndef PROTO_MESSAGES_TASK_H
#define PROTO_MESSAGES_TASK_H

#include "proto/messages/preprocess.h"

/* From TASK_DETECT on, each is also a method: an `infer` whose outputs the worker decodes. */
enum task_type {
    TASK_NONE,
    TASK_CLASSIFY,
    TASK_DETECT,
    TASK_SEGMENT,
    TASK_EMBED,
    TASK_RENDER,
    TASK_TYPES
};

enum task_picture {
    TASK_PICTURE_NONE, /* by the output's channels, and the input's colours */
    TASK_PICTURE_RGB,
    TASK_PICTURE_BGR,
    TASK_PICTURE_GRAY,
    TASK_PICTURE_ALPHA, /* of the request's own picture */
};

/* A model's settings and metadata give one, and a request overrides some of it. */
struct task {
    enum task_type type;

    char decoder[SETTING_TEXT_BYTES];
    double min_score;
    double iou; /* SETTING_UNSET leaves it to the decoder */
    int64_t max_detections;
    bool agnostic;        /* boxes of different classes suppress each other */
    int64_t keypoints[2]; /* how many each box has, and the values of each */
    bool oriented;
    int64_t classes; /* no key, and only in the worker; 0 if nothing tells */

    char output[SETTING_TEXT_BYTES]; /* for the tasks that read one */
    enum task_picture picture;
    double scale; /* as for an input, of which this is the inverse; 0 goes by the dtype */
    double mean[3];
    double std[3];
};

extern const struct setting_key task_keys[];
extern const struct task task_defaults;

/* NULL for TASK_NONE. */
const char *task_name(enum task_type type);

/* The key of a reply that has the method's results, with one item for each sample. */
const char *task_results_key(enum task_type type);

#endif
