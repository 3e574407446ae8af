/* The elements of a BYTES input, each of which is an image file. Any thread may call these. */
#ifndef SERVER_FRONTENDS_OIP_IMAGE_FILES_H
#define SERVER_FRONTENDS_OIP_IMAGE_FILES_H

#include <opd/types.h>

#include "daemon/server/frontends/oip/span.h"

struct image_file {
    struct byte_span source;                             /* in the body */
    size_t size;                                         /* once it is decoded */
    size_t (*decode)(struct byte_span source, char *to); /* NULL if the source is the file */
};

/* Finds exactly `count` files, each of which follows its length. */
opd_status files_find_binary(struct byte_span data, struct image_file *files, size_t count,
                             opd_error *error);

/* The error for any other number. */
opd_status files_wrong_count(size_t count, opd_error *error);

/* Writes file->size bytes. They may overlap a source that needs no decoding. */
void file_read(const struct image_file *file, char *to);

#endif
