/* The content codings gzip and deflate. Any thread may call these. */
#ifndef SERVER_FRONTENDS_OIP_COMPRESSION_H
#define SERVER_FRONTENDS_OIP_COMPRESSION_H

#include <opd/types.h>

#include "daemon/server/frontends/oip/span.h"

enum coding {
    CODING_IDENTITY,
    CODING_GZIP,
    CODING_DEFLATE, /* which HTTP means with zlib's wrapper */
};

const char *coding_name(enum coding coding);

/* These read values as Content-Encoding and Accept-Encoding have, which may be NULL. */
opd_status coding_of_body(const char *name, const char *header, enum coding *coding,
                          opd_error *error);
enum coding coding_for_response(const char *header);

/* Sets *size to what the bytes expand to. With `to` NULL it only counts, up to `capacity`. */
opd_status coding_expand(enum coding coding, const char *from, size_t from_size, char *to,
                         size_t capacity, size_t *size, opd_error *error);

/* Returns the compressed size, or 0 if that would pass `capacity` or memory is short. */
size_t coding_compress(enum coding coding, const struct byte_span *parts, size_t count, char *to,
                       size_t capacity);

/* Guesses from a sample whether the bytes would shrink by enough to be worth the time. Most HTTP
 * libraries ask for gzip unbidden, and a tensor of floats is all but noise to it. */
bool coding_pays(enum coding coding, const struct byte_span *parts, size_t count);

#endif
