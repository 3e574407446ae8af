/* The elements of a BYTES input, each of which is an image file. Any thread may call these. */
#ifndef SERVER_FRONTENDS_HTTP_IMAGE_FILES_H
#define SERVER_FRONTENDS_HTTP_IMAGE_FILES_H

#include "daemon/server/frontends/http/json_reader.h"

struct image_file {
    struct http_span source; /* in the body */
    size_t size;             /* once it is decoded */
    bool base64;             /* the source is the inside of a JSON string */
};

/* Each finds exactly `count` files: in binary data, or in an array from envelope_array(). */
opd_status files_find_binary(struct http_span data, struct image_file *files, size_t count,
                             opd_error *error);
opd_status files_find_json(struct http_span array, struct image_file *files, size_t count,
                           opd_error *error);

/* Writes file->size bytes. They may overlap a source that is not base64. */
void file_read(const struct image_file *file, char *to);

#endif
