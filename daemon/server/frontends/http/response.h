/* A response, from its parts to libmicrohttpd's queue. */
#ifndef SERVER_HTTP_ANSWER_H
#define SERVER_HTTP_ANSWER_H

#include "daemon/server/http/buffer.h"
#include "daemon/server/http/coding.h"
#include "proto/pack.h"

#define HEADER_JSON_SIZE "Inference-Header-Content-Length"
#define TYPE_JSON "application/json"

/* Zeroed, it is a success without a body. */
struct answer {
    unsigned code;     /* 0 for 200 */
    const char *type;  /* NULL without a body */
    const char *allow; /* for a wrong method */
    size_t json_size;  /* if binary tensors follow the JSON */

    struct MHD_IoVec whole;  /* the body; */
    struct MHD_IoVec *parts; /* or these are, which are on the heap */
    size_t part_count;

    char *heap; /* what the body points into, besides a native reply */
    struct buffer text;

    enum coding coding;
    struct buffer compressed; /* stands for the body, unless its size is 0 */
};

void answer_fini(struct answer *answer);

/* The body before compression. */
const struct MHD_IoVec *answer_body(const struct answer *answer, size_t *count);
size_t answer_size(const struct answer *answer);

/* Makes the body the JSON for a pack's one item, and finishes the pack. False: out of memory. */
bool answer_with_document(struct answer *answer, struct pack *pack);

/* For a document: the protocol's versions are strings. */
void pack_version(struct pack *pack, const char *key, int64_t version);

/* Replaces the answer. */
void answer_with_error(struct answer *answer, const opd_error *error);

/* The answer must last until libmicrohttpd says that the request is complete. */
enum MHD_Result answer_queue(const struct answer *answer, struct MHD_Connection *connection,
                             bool last);

#endif
