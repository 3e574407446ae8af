/* A client's request, parsed and checked as far as that needs no model. The daemon parses it to
 * refuse and to route it, and the worker parses the same bytes again to run it. */
#ifndef PROTO_MESSAGES_REQUEST_H
#define PROTO_MESSAGES_REQUEST_H

#include <msgpack.h>
#include <opd/tensor.h>

#include "proto/messages/task.h"

enum {
    REQUEST_MAX_ITEMS = 1 << 16, /* msgpack items in all; a bin is one */
    REQUEST_MAX_NAMES = 1024,    /* inputs, outputs or attributes */
    REQUEST_MAX_TEXT = 1024,     /* bytes in a name or a token */
};

enum method {
    METHOD_INFER,
    METHOD_RUN_OP,
    METHOD_EXPLAIN,
    METHOD_TUNE,
    METHOD_DESCRIBE,
    METHOD_LIST_OPS,
    METHOD_LIST_MODELS,
    METHOD_STATS,
    METHOD_HEALTH,
    METHOD_LOAD,
    METHOD_UNLOAD,
    METHOD_CANCEL,
};

/* Why a request was refused, where a front end has advice in its own protocol's terms. */
enum request_fault {
    REQUEST_FAULT_OTHER,
    REQUEST_FAULT_CHANNELS_LAST, /* an input would fit if it were described as channels last */
};

struct request_input {
    const char *name; /* NULL in run_op, and in a task's list until interface_check() */
    /* Valid, and inside its data. The format is always set, by the protocol's rules, although the
     * tensor may be a view that is not dense in it. Data points into the message at any alignment,
     * and is NULL in explain. The dtype is OPD_DTYPE_NONE for a nil input of run_op. */
    opd_tensor tensor;
    /* Set for an `image` or `pixels`. The tensor is then blank until interface_check() makes it
     * describe the preprocessed samples, and never has data. */
    struct picture *picture;
    const struct preprocess *preprocess; /* of that picture, from interface_check() */
    bool supplied; /* by interface_check(), which adds what a detector takes beside its picture */
};

/* What a task's request says. The model's own task fills in what is absent. */
struct task_request {
    enum task_type type; /* TASK_NONE for a plain infer */
    const char *decoder;
    double min_score; /* SETTING_UNSET when absent, as is the next */
    double iou;
    int64_t max_detections; /* 0 when absent */
    int agnostic;           /* 0, 1 or SETTING_UNSET */
    bool masks;
    bool draw;
    const msgpack_object_array *classes; /* indices and labels; NULL for all */
    const char *output;
    bool png; /* results are files, and not tensors */

    /* From interface_check(). */
    size_t input; /* the picture that the results are about, or its tensor */
    bool serial;  /* its samples run in turns, and the inputs describe one turn */
};

/* Strings are terminated, hold no NUL, and are NULL when absent. */
struct request {
    enum method method; /* METHOD_INFER for a task */
    const char *token;

    const char *model;
    int64_t version; /* 0 when absent */
    struct request_input *inputs;
    size_t input_count;
    const char **outputs; /* distinct; NULL for all */
    size_t output_count;
    int64_t top_k; /* 0 when absent, or when it is a map from outputs to counts: */
    const char **ranked;
    const msgpack_object_map *ranked_counts;
    struct task_request task;
    bool labels; /* of describe, as is the next */
    bool metadata;
    int64_t round; /* of tune; 0 when absent */
    uint32_t *ids; /* of cancel */
    size_t id_count;

    const char *op;
    const char *domain;
    const char *plugin;
    int32_t opset;               /* 0 when absent */
    uint32_t num_outputs;        /* 0 when absent */
    const msgpack_object *attrs; /* a map with distinct string keys and no nil, or NULL */

    opd_format format;
    bool strict;
    bool profile;
    const char *device;
    int64_t timeout_ms; /* 0 when absent */
    int64_t priority;

    enum request_fault fault; /* after request_parse() or interface_check() has failed */

    msgpack_unpacked unpacked; /* its zone owns all of the above */
};

/* `message` must outlive the request. A tensor whose dense copy would pass `max_tensor_bytes` is
 * too large. Call request_fini() whatever the result. */
opd_status request_parse(struct request *request, const void *message, size_t size,
                         size_t max_tensor_bytes, opd_error *error);

/* The same for a message that may hold the references of references.h, unless `memories` is NULL.
 */
struct bytes;
opd_status request_parse_shared(struct request *request, const void *message, size_t size,
                                const struct bytes *memories, size_t max_tensor_bytes,
                                opd_error *error);
void request_fini(struct request *request);

/* Whether it runs on the client's own tensors, which explain and tune only describe. */
static inline bool request_has_data(const struct request *request)
{
    return request->method == METHOD_INFER || request->method == METHOD_RUN_OP;
}

/* The count that a `top_k` map gives this output, or 0. */
int64_t request_top_k_of(const struct request *request, const char *output);

/* The dense format that the protocol gives an output of this rank, or OPD_FORMAT_ANY. */
opd_format request_output_format(const struct request *request, int rank);

#endif
