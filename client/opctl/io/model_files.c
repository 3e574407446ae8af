#include "client/opctl/io/model_files.h"

#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

bool ends_with(const char *text, const char *end)
{
    return strlen(text) > strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

const char *absolute_path(const char *path)
{
    char folder[PATH_MAX];

    return path[0] != '/' && getcwd(folder, sizeof folder) ? arena_text("%s/%s", folder, path)
                                                           : path;
}

static const char *served_file(struct cli *cli)
{
    json_auto_t *model = daemon_ask(cli, model_request(cli, "describe"));

    if (!json_is_string(json_object_get(model, "file"))) {
        fail(OPD_PERMISSION_DENIED,
             "the daemon names the file of \"%s\" only to root and its own user, on a local "
             "socket; give the .onnx file in place of the name",
             cli->subject);
    }
    return field_text(model, "file");
}

/* Cuts off the last part of a path, and returns it. */
static char *cut_name(char *path)
{
    char *slash = strrchr(path, '/');

    if (!slash) {
        return path;
    }
    *slash = '\0';
    return slash + 1;
}

struct model_files model_files_at(const char *file)
{
    char *folder = arena_text("%s", absolute_path(file));
    char *name = cut_name(folder);
    const char *parent = strrchr(folder, '/');
    bool is_version = strcmp(name, "model.onnx") == 0 && parent && parent > folder &&
                      parent[1 + strspn(parent + 1, "0123456789")] == '\0';

    if (is_version) {
        cut_name(folder);
        name = cut_name(folder);
    } else if (ends_with(name, ".onnx")) {
        name[strlen(name) - strlen(".onnx")] = '\0';
    }
    const char *beside = arena_text("%s/%s.ini", folder, name);
    const char *inside = arena_text("%s/%s/config.ini", folder, name);
    return (struct model_files){
        .file = absolute_path(file),
        .name = name[0] == '.' ? "model" : name,
        .is_version = is_version,
        .settings = access(beside, F_OK) == 0   ? beside
                    : access(inside, F_OK) == 0 ? inside
                                                : NULL,
    };
}

struct model_files model_files_find(struct cli *cli)
{
    const char *file = ends_with(cli->subject, ".onnx") ? cli->subject : served_file(cli);

    if (access(file, R_OK) != 0) {
        fail(OPD_NOT_FOUND, "cannot read %s: %s", file, strerror(errno));
    }
    return model_files_at(file);
}
