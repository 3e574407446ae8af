/* The user's files. Any trouble is a failure that names the file. */
#ifndef OPCTL_IO_FILES_H
#define OPCTL_IO_FILES_H

#include "client/opctl/util/input_list.h"

FILE *file_open(const char *path, const char *mode);
void file_close(FILE *file, const char *path);

/* "-" is standard input. The elements, or an image's bytes, are arena memory. */
opd_tensor file_load_tensor(const char *path);
void file_load_input(const char *path, bool may_be_image, struct opctl_input *input);
void file_save_tensor(const char *path, const opd_tensor *tensor);

/* UTF-8, in arena memory. The file may be a pipe. */
char *file_load_text(const char *path);
/* The first line that is neither blank nor a comment, as arena memory. */
const char *file_load_token(const char *path);

#endif
