/* An inference request of the protocol, and its translation to a native message and back. Nothing
 * here uses the server, so any thread may call it.
 *
 *     decode.c      the body      -> struct inference
 *     inference.c   that          -> the native message
 *     encode.c      native reply  -> the answer */
#ifndef SERVER_HTTP_INFERENCE_H
#define SERVER_HTTP_INFERENCE_H

#include "daemon/server/http/answer.h"
#include "daemon/server/http/envelope.h"
#include "daemon/server/http/writer.h"
#include "proto/interface.h"

enum {
    /* The protocol's priority 1 is its highest, and 0 stands for this level. */
    DEFAULT_PRIORITY_LEVEL = 2,
};

enum input_form {
    INPUT_BINARY,
    INPUT_JSON,
    INPUT_IMAGE, /* a file */
};

struct input {
    const char *name;
    enum input_form form;
    struct span source; /* in the body; those that are not JSON follow each other */
    opd_tensor tensor;  /* dense in its format, with its shape in the model's order; no data */
    const char *color;  /* if it is pixels for the model's preprocessing */
};

struct output {
    const char *name;
    bool binary;
    int64_t classes; /* 0 for the tensor itself */
};

struct layout {
    const char *name;
    int rank;
    opd_format format;
};

/* Its strings are NULL when absent, and lie in its JSON values. */
struct inference {
    json_t *parameters; /* from the query, and then from the body */
    json_t *root;
    struct span body;
    size_t json_size;

    const char *id;
    const struct layout *layout;
    const char *device;
    bool strict;
    bool binary; /* the outputs, if none are named */
    int64_t timeout_ms;
    int64_t priority; /* as the native protocol counts */

    struct input *inputs;
    size_t input_count;
    struct output *outputs; /* none for all */
    size_t output_count;

    int64_t top_k; /* for a photograph, whose answer is its classes alone */
    bool batches;  /* the model does */
};

void inference_free(struct inference *inference); /* takes NULL */

/* Each of these reads `parameters` and `body`. The first finds JSON at its start. */
opd_status inference_decode(struct inference *inference, opd_error *error);
opd_status inference_decode_raw(struct inference *inference, const struct interface *interface,
                                opd_error *error);
opd_status inference_decode_photograph(struct inference *inference,
                                       const struct interface *interface, opd_error *error);

/* The bytes of the inputs that are JSON. */
size_t inference_text_size(const struct inference *inference);
bool inference_has_classes(const struct inference *inference);

/* Fills and ends the open map of a native request, in fixed memory. If no input is JSON, that may
 * overlap the body and end where it ends; the last input then stays where it is. */
opd_status inference_pack(const struct inference *inference, struct pack *pack, opd_error *error);

/* Makes the answer, whose binary tensors stay in the reply. With a zeroed writer it only tells how
 * much memory the writer needs, at most. */
opd_status inference_encode(const struct inference *inference, const char *model,
                            const msgpack_object *reply, struct writer *writer,
                            struct answer *answer, opd_error *error);

#endif
