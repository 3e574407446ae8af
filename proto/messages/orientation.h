/* How a picture is to be turned, by the rules of Pillow's exif_transpose(), since that is what
 * models are trained with. */
#ifndef PROTO_MESSAGES_ORIENTATION_H
#define PROTO_MESSAGES_ORIENTATION_H

#include <opd/types.h>

#include "proto/util/bytes.h"

enum {
    /* Of compressed text in all the files of a request, which opd inflates on its loop. */
    ORIENTATION_MAX_INFLATED = 16 << 20,
    ORIENTATION_MAX_SEGMENTS = 16,
};

struct metadata {
    struct bytes bytes; /* without data if the file has none of this kind */
    bool compressed;
};

/* The parts of a file that may tell. */
struct orientation_sources {
    struct metadata exif;
    struct bytes more_exif[ORIENTATION_MAX_SEGMENTS]; /* a JPEG's later segments continue it */
    size_t more_count;
    struct metadata exif_profile; /* ImageMagick's hexadecimal form, which `exif` overrides */
    struct metadata xmp;          /* counts only if EXIF has no orientation */
};

/* Gives EXIF's number, from 1 to 8. Broken metadata counts as none, as it does for viewers.
 * `inflated` is the request's running total. */
opd_status orientation_find(const struct orientation_sources *sources, size_t *inflated,
                            int *orientation, opd_error *error);

#endif
