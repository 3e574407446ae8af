/* Saves a model that was made from another, with copies of that one's settings and labels beside
 * it. Either all the files appear, whole, or none does, and none replaces another. */
#ifndef OPCTL_IO_NEW_MODEL_H
#define OPCTL_IO_NEW_MODEL_H

#include "client/opctl/io/model_files.h"

struct new_file {
    const char *draft; /* what it is to be a copy of */
    const char *path;
};

struct new_model {
    struct new_file *files; /* the model is the last, and its draft is for the caller to write */
    size_t count;
};

/* Drafts go into `scratch`. Fails at once if a path is taken, or its folder is closed. */
struct new_model new_model_plan(const struct model_files *original, const char *path,
                                const char *scratch);
void new_model_save(const struct new_model *model);

#endif
