/* Finds the files of a model that a command opens itself. */
#ifndef OPCTL_IO_MODEL_FILES_H
#define OPCTL_IO_MODEL_FILES_H

#include "client/opctl/io/daemon.h"

/* The paths are absolute. */
struct model_files {
    const char *file;
    const char *name;
    bool is_version;      /* it lies in NAME/VERSION/ */
    const char *settings; /* or NULL */
};

/* The file need not exist. */
struct model_files model_files_at(const char *file);

/* The subject is a file that ends in .onnx, or else a model whose file the user's daemon names. */
struct model_files model_files_find(struct cli *cli);

const char *absolute_path(const char *path);
bool ends_with(const char *text, const char *end); /* and has more before that */

#endif
