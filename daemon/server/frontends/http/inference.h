/* An inference request of the protocol, and its translation to a native message and back. Nothing
 * here uses the server, so any thread may call it.
 *
 *     inference_decode.c   the body       -> struct inference
 *     inference.c          that           -> the native message
 *     inference_encode.c   native reply   -> the response */
#ifndef SERVER_FRONTENDS_HTTP_INFERENCE_H
#define SERVER_FRONTENDS_HTTP_INFERENCE_H

#include "daemon/server/frontends/http/image_files.h"
#include "daemon/server/frontends/http/json_reader.h"
#include "daemon/server/frontends/http/json_writer.h"
#include "daemon/server/frontends/http/response.h"
#include "proto/messages/interface.h"

enum {
    /* The protocol's priority 1 is its highest, and 0 stands for this level. */
    DEFAULT_PRIORITY_LEVEL = 2,
};

struct infer_input {
    const char *name;
    bool is_json;
    struct http_span source; /* in the body; those that are not JSON follow each other */
    opd_tensor tensor;       /* dense in its format, with its shape in the model's order; no data */
    const char *color;       /* if it is pixels for the model's preprocessing */
    struct image_file *files; /* if it is image files, in place of a tensor */
    size_t file_count;
};

struct infer_output {
    const char *name;
    bool binary;
    int64_t classes; /* 0 for the tensor itself */
};

struct infer_layout {
    const char *name;
    int rank;
    opd_format format;
};

/* Its strings are NULL when absent, and lie in its JSON values. */
struct inference {
    json_t *parameters; /* from the query, and then from the body */
    json_t *root;
    struct http_span body;
    size_t json_size;

    const char *id;
    const struct infer_layout *layout;  /* as the client names it */
    const struct infer_layout *reorder; /* what that makes of the model's tensors */
    const char *device;
    bool strict;
    bool binary; /* the outputs, if none are named */
    int64_t timeout_ms;
    int64_t priority; /* as the native protocol counts */

    struct infer_input *inputs;
    size_t input_count;
    struct infer_output *outputs; /* none for all */
    size_t output_count;

    int64_t top_k;      /* for a photograph, whose response is its classes alone */
    bool batches;       /* the model does */
    bool channels_last; /* its settings say that its own axes are N,H,W,C */
};

void inference_free(struct inference *inference); /* takes NULL */

/* Keeps what the translation needs to know of the model, which may be unloaded meanwhile. */
void inference_note_model(struct inference *inference, const struct interface *interface);

/* Each of these reads `parameters` and `body`. The first finds JSON at its start. */
opd_status inference_decode(struct inference *inference, opd_error *error);
opd_status inference_decode_raw(struct inference *inference, const struct interface *interface,
                                opd_error *error);
opd_status inference_decode_photograph(struct inference *inference,
                                       const struct interface *interface, opd_error *error);

/* The bytes of the inputs that are JSON. */
size_t inference_text_size(const struct inference *inference);
bool inference_has_classes(const struct inference *inference);

/* Whether its message may overlap the body, and end where that ends. */
bool inference_packs_in_place(const struct inference *inference);

/* Fills and ends the open map of a native request, in fixed memory. If that is in place, the last
 * input stays where it is. */
opd_status inference_pack(const struct inference *inference, struct pack *pack, opd_error *error);

/* Makes the response, whose binary tensors stay in the reply. With a zeroed writer it only tells
 * how much memory the writer needs, at most. */
opd_status inference_encode(const struct inference *inference, const char *model,
                            const msgpack_object *reply, struct json_writer *writer,
                            struct http_response *response, opd_error *error);

#endif
