#include "client/opctl/io/new_model.h"

#include "client/opctl/io/files.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"
#include "proto/util/inifile.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MOST_LABELS = 64, /* as many as a file may have sections */
    COPY_BYTES = 1 << 30,
};

static const char *folder_of(const char *path)
{
    return dirname(arena_text("%s", path));
}

static const char *name_of(const char *path)
{
    return strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
}

static void add_file(struct new_model *model, const char *draft, const char *path)
{
    struct stat status;

    if (lstat(path, &status) == 0) {
        fail(OPD_INVALID_ARGUMENT, "%s exists; remove it, or give another name with -o", path);
    }
    if (errno != ENOENT || access(folder_of(path), W_OK | X_OK) != 0) {
        fail(errno == ENOENT ? OPD_NOT_FOUND : OPD_INVALID_ARGUMENT, "cannot write %s: %s", path,
             strerror(errno));
    }
    model->files[model->count++] = (struct new_file){draft, path};
}

struct settings_draft {
    struct new_model *model;
    const char *from_folder;
    const char *stem; /* of the new paths */
    FILE *file;
};

static const char *add_labels(struct settings_draft *draft, const char *name)
{
    const char *from =
        name[0] == '/' ? arena_text("%s", name) : arena_text("%s/%s", draft->from_folder, name);
    size_t count = draft->model->count;

    if (access(from, R_OK) != 0) {
        fail(OPD_NOT_FOUND, "cannot read the labels %s: %s", from, strerror(errno));
    }
    char *path = count == 0 ? arena_text("%s.labels", draft->stem)
                            : arena_text("%s.%zu.labels", draft->stem, count + 1);
    /* The settings would take these for a comment, or change them. */
    for (char *at = (char *)name_of(path); (at = strpbrk(at, "#;'\" \t\r\n"));) {
        *at = '_';
    }
    add_file(draft->model, from, path);
    return name_of(path);
}

/* The new model has its own precision. */
static opd_status draft_entry(void *context, const struct inifile_entry *entry, opd_error *error)
{
    struct settings_draft *draft = context;
    const char *key = entry->key ? entry->key : "";

    if (strcmp(key, "labels") == 0 && draft->model->count == MOST_LABELS) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "there are too many labels files");
    }
    if (strcmp(key, "labels") == 0) {
        (void)fprintf(draft->file, "labels = %s\n", add_labels(draft, entry->value));
    } else if (strcmp(key, "precision") != 0) {
        (void)fprintf(draft->file, "%s%s\n", !entry->key && ftell(draft->file) > 0 ? "\n" : "",
                      entry->text);
    }
    return OPD_OK;
}

struct new_model new_model_plan(const struct model_files *original, const char *path,
                                const char *scratch)
{
    struct new_model model = {arena_array(MOST_LABELS + 2, sizeof *model.files), 0};
    struct model_files place = model_files_at(path);
    const char *stem = place.is_version
                           ? arena_text("%s/config", folder_of(folder_of(place.file)))
                           : arena_text("%.*s", (int)(strlen(path) - strlen(".onnx")), path);
    const char *draft = arena_text("%s/new.onnx", scratch);
    opd_error error;

    /* A taken name is reported for the model itself first. */
    add_file(&model, draft, path);
    model.count = 0;
    /* A model's versions share its settings. */
    if (original->settings && !(place.is_version && place.settings)) {
        const char *settings = arena_text("%s/new.ini", scratch);
        struct settings_draft context = {&model, folder_of(original->settings), stem,
                                         file_open(settings, "w")};

        fail_unless_ok(inifile_read(original->settings, draft_entry, &context, &error), &error,
                       NULL);
        file_close(context.file, settings);
        add_file(&model, settings, arena_text("%s.ini", stem));
    }
    add_file(&model, draft, path);
    return model;
}

/* These two return 0 or an errno. */
static int copy_contents(const char *draft, int to)
{
    int from = open(draft, O_RDONLY | O_CLOEXEC);
    mode_t mask = umask(0);
    ssize_t copied = -1;

    (void)umask(mask);
    while (from >= 0 && (copied = sendfile(to, from, NULL, COPY_BYTES)) > 0) {
    }
    (void)fchmod(to, 0666 & ~mask);
    int cause = copied == 0 && fsync(to) == 0 ? 0 : errno;
    if (from >= 0) {
        (void)close(from);
    }
    return cause;
}

/* Some file systems have no such rename, and others no links. */
static int save_file(const struct new_file *file)
{
    char *hidden = arena_text("%s/.opctl-XXXXXX", folder_of(file->path));
    int to = mkostemp(hidden, O_CLOEXEC);

    if (to < 0) {
        return errno;
    }
    int cause = copy_contents(file->draft, to);
    if (cause == 0 && renameat2(AT_FDCWD, hidden, AT_FDCWD, file->path, RENAME_NOREPLACE) != 0 &&
        (errno != EINVAL || link(hidden, file->path) != 0)) {
        cause = errno;
    }
    (void)close(to);
    (void)unlink(hidden);
    return cause;
}

/* The model comes last, so a daemon that watches the folder finds its settings there. */
void new_model_save(const struct new_model *model)
{
    sigset_t all;
    sigset_t before;

    (void)sigfillset(&all);
    (void)sigprocmask(SIG_BLOCK, &all, &before);
    for (size_t i = 0; i < model->count; i++) {
        int cause = save_file(&model->files[i]);

        for (size_t saved = 0; cause != 0 && saved < i; saved++) {
            (void)unlink(model->files[saved].path);
        }
        if (cause != 0) {
            fail(OPD_UNAVAILABLE, "cannot write %s: %s", model->files[i].path, strerror(cause));
        }
    }
    (void)sigprocmask(SIG_SETMASK, &before, NULL);
}
