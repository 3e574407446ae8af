/* A response, from its parts to libmicrohttpd's queue. */
#ifndef SERVER_FRONTENDS_HTTP_RESPONSE_H
#define SERVER_FRONTENDS_HTTP_RESPONSE_H

#include <microhttpd.h>

#include "daemon/server/frontends/oip/body_buffer.h"
#include "daemon/server/frontends/oip/compression.h"
#include "proto/msgpack/pack.h"

#define HEADER_JSON_SIZE "Inference-Header-Content-Length"
#define TYPE_JSON "application/json"

/* Zeroed, it is a success without a body. */
struct http_response {
    unsigned code;      /* 0 for 200 */
    const char *type;   /* NULL without a body */
    const char *allow;  /* for a wrong method */
    const char *policy; /* Content-Security-Policy, for a page */
    size_t json_size;   /* if binary tensors follow the JSON */

    struct byte_span whole;  /* the body; */
    struct byte_span *parts; /* or these are, which are on the heap */
    size_t part_count;

    char *heap; /* what the body points into, besides a native reply */
    struct body_buffer text;

    enum coding coding;
    struct body_buffer compressed; /* stands for the body, unless its size is 0 */
};

void response_fini(struct http_response *response);

/* The body before compression. */
const struct byte_span *response_body(const struct http_response *response, size_t *count);
size_t response_size(const struct http_response *response);

/* Makes the body the JSON for a pack's one item, and finishes the pack.  */
opd_status response_with_document(struct http_response *response, struct pack *pack,
                                  opd_error *error);

/* Replaces the response. `code` is the HTTP status, or 0 for the error's usual one. */
void response_with_error(struct http_response *response, const opd_error *error, unsigned code,
                         bool is_deepstack);

/* The response must last until libmicrohttpd says that the request is complete. */
enum MHD_Result response_queue(const struct http_response *response,
                               struct MHD_Connection *connection, bool last);

#endif
