/* The files in which a command saves one result for each image file. */
#ifndef OPCTL_IO_RESULT_FILES_H
#define OPCTL_IO_RESULT_FILES_H

#include "client/opctl/util/options.h"

/* Makes the folder, and returns a path in it for each image, as arena memory. That has the image's
 * name with another ending, and a number too if an earlier result or an image itself lies there. */
const char **result_files_name(const char *folder, const struct words *images, const char *ending);

#endif
