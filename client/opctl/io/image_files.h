/* The image files that a command line names. A bad file does not end the program. */
#ifndef OPCTL_IO_IMAGE_FILES_H
#define OPCTL_IO_IMAGE_FILES_H

#include <opd/types.h>

#include "client/opctl/util/options.h"

struct image_files {
    struct words paths; /* arena memory */
    size_t passed_over; /* files in folders that are not named as images are */
};

/* A folder stands for all the JPEG, PNG and WebP files below it that are not hidden, by name. */
struct image_files image_files_find(const struct words *arguments);

/* "-" is standard input. After a success the caller frees *bytes. */
opd_status image_file_read(const char *path, size_t most_bytes, char **bytes, size_t *size,
                           opd_error *error);

#endif
