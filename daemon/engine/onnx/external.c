/* Finds external data. It is sought in each of the model's folders in turn. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/confine.h"
#include "daemon/base/dependencies.h"
#include "daemon/engine/onnx/files.h"
#include "proto/util/file.h"

opd_status external_open(const struct onnx_source *source, const char *location,
                         struct store **store, opd_error *error)
{
    struct link_walk walk;

    if (path_leaves_folder(location)) {
        return OPD_FAIL(
            error, OPD_INVALID_ARGUMENT,
            "it is outside the model's folder; expected a relative path without \"..\"");
    }
    for (link_walk_init(&walk, source->path); link_walk_next(&walk);) {
        char path[PATH_MAX];
        char real[PATH_MAX];

        if (snprintf(path, sizeof path, "%s/%s", walk.folder, location) >= PATH_MAX) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "its path is too long");
        }
        if (source->snapshot && depfile_append(source->snapshot, path, error)) {
            return error->status;
        }
        if (!realpath(path, real)) {
            if (errno == ENOENT) {
                continue;
            }
            opd_status status = file_status(errno);
            return OPD_FAIL(error, status, "cannot open it: %s", strerror(errno));
        }
        if (!path_is_confined(real, source->root, source->path)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "it is a link to a file outside the model's folder");
        }
        return file_open(real, store, error);
    }
    return OPD_FAIL(error, OPD_NOT_FOUND, "it is missing; expected it beside the model");
}
