/* The image files that a command line names. Trouble with one of them ends nothing. */
#ifndef OPCTL_PHOTOS_H
#define OPCTL_PHOTOS_H

#include <opd/types.h>

#include "client/opctl/options.h"

struct photos {
    struct words paths; /* scratch memory */
    size_t passed_over; /* files in folders that are not named as JPEG or PNG files are */
};

/* A folder stands for all the JPEG and PNG files below it that are not hidden, by name. */
struct photos photos_find(const struct words *arguments);

/* "-" is standard input. The caller frees *bytes, whatever the result. */
opd_status photo_read(const char *path, size_t most_bytes, char **bytes, size_t *size,
                      opd_error *error);

#endif
