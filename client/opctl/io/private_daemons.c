#include "client/opctl/io/private_daemons.h"

#include "client/opctl/io/files.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"
#include "client/opctl/util/timing.h"
#include "proto/util/folder.h"
#include "proto/util/inifile.h"
#include "proto/util/installed.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    PAUSE_US = 20000,
    CANNOT_RUN = 127,
};

struct settings_copy {
    FILE *file;
    int line;
};

/* The daemons take their precision and device from their flags, and need no labels. The other lines
 * keep their numbers, for the daemons' messages. */
static opd_status copy_entry(void *context, const struct inifile_entry *entry, opd_error *error)
{
    struct settings_copy *copy = context;
    const char *key = entry->key ? entry->key : "";

    (void)error;
    for (; copy->line < entry->line; copy->line++) {
        (void)fputc('\n', copy->file);
    }
    if (strcmp(key, "precision") != 0 && strcmp(key, "device") != 0 && strcmp(key, "labels") != 0) {
        (void)fputs(entry->text, copy->file);
    }
    return OPD_OK;
}

static void copy_settings(const char *from, const char *to)
{
    struct settings_copy copy = {file_open(to, "w"), 1};
    opd_error error;

    fail_unless_ok(inifile_read(from, copy_entry, &copy, &error), &error, NULL);
    file_close(copy.file, to);
}

/* The cleaner waits until opctl and the daemons, which all hold the exit_pipe, have ended. */
static void start_cleaner(struct private_daemons *daemons, const char *folder)
{
    int ends[2];
    char byte;

    if (pipe(ends) != 0 || (daemons->cleaner = fork()) < 0) {
        int cause = errno;

        (void)rmdir(folder);
        fail(OPD_UNAVAILABLE, "cannot start a process: %s", strerror(cause));
    }
    if (daemons->cleaner == 0) {
        (void)setsid();
        (void)close(ends[1]);
        while (read(ends[0], &byte, 1) < 0 && errno == EINTR) {
        }
        tree_remove(folder);
        _exit(EXIT_SUCCESS);
    }
    (void)close(ends[0]);
    daemons->exit_pipe = ends[1];
}

static const char **daemon_arguments(const struct options *options, const char *folder,
                                     const char *models, const char *precision, const char *url)
{
    const struct words *plugins = &options->values[OPTION_PLUGINS];
    const char *gpu = option_text(options, OPTION_GPU);
    char program[PATH_MAX];

    installed_path(INSTALLED_DAEMON, program, sizeof program);
    const char *fixed[] = {
        arena_text("%s", program),
        "--watch=false",
        "--log-level=error",
        arena_text("--models=%s", models),
        arena_text("--state-dir=%s/state", folder),
        arena_text("--listen=%s", url),
        arena_text("--precision=%s", precision),
        gpu ? "--workers=0" : "--workers=1",
    };
    const char **arguments = arena_array(COUNT_OF(fixed) + plugins->count + 3, sizeof *arguments);
    size_t count = COUNT_OF(fixed);

    memcpy(arguments, fixed, sizeof fixed);
    for (size_t i = 0; i < plugins->count; i++) {
        arguments[count++] = arena_text("--plugins=%s", plugins->items[i]);
    }
    if (gpu) {
        arguments[count++] = arena_text("--gpu=%s", gpu);
    }
    if (option_is_set(options, OPTION_THREADS)) {
        arguments[count++] =
            arena_text("--threads=%d", (int)option_int(options, OPTION_THREADS, 0, 1, INT16_MAX));
    }
    return arguments;
}

static pid_t start_daemon(const char **arguments)
{
    pid_t parent = getpid();

    if (access(arguments[0], X_OK) != 0) {
        fail(OPD_UNAVAILABLE, "cannot run %s: %s; this needs opd installed beside opctl",
             arguments[0], strerror(errno));
    }
    pid_t pid = fork();
    if (pid < 0) {
        fail(OPD_UNAVAILABLE, "cannot start a process: %s", strerror(errno));
    }
    if (pid == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
            unsetenv("NOTIFY_SOCKET") == 0) {
            execv(arguments[0], (char **)arguments);
        }
        _exit(CANNOT_RUN);
    }
    return pid;
}

static bool serves(struct cli *cli, const char *file)
{
    opd_error error;
    json_auto_t *json = daemon_try(cli, "list_models", &error);
    const json_t *model = json_array_get(json_object_get(json, "models"), 0);

    if (strcmp(field_text(model, "state"), "failed") == 0) {
        fail(OPD_INVALID_ARGUMENT, "%s does not load: %s", file, field_text(model, "error"));
    }
    return strcmp(field_text(model, "state"), "ready") == 0;
}

static void await_model(struct cli *cli, pid_t daemon, const char *file)
{
    int64_t timeout_ms = option_timeout_ms(cli->options);
    double deadline = now_us() + (double)timeout_ms * 1000;

    opd_client_set_timeout(cli->client, timeout_ms);
    while (!serves(cli, file)) {
        if (waitpid(daemon, NULL, WNOHANG) != 0) {
            fail(OPD_UNAVAILABLE, "the daemon that was started for %s has ended", file);
        }
        if (timeout_ms > 0 && now_us() > deadline) {
            fail(OPD_DEADLINE_EXCEEDED, "%s had not loaded after %g s; see --timeout", file,
                 (double)timeout_ms / 1000);
        }
        (void)usleep(PAUSE_US);
    }
}

struct private_daemons private_daemons_prepare(const struct cli *cli,
                                               const struct model_files *model)
{
    const char *base = getenv("TMPDIR");
    char *folder = arena_text("%s/opctl-XXXXXX", absolute_path(base && base[0] ? base : "/tmp"));
    struct options *options = arena_array(1, sizeof *options);
    struct private_daemons daemons = {.folder = folder, .model = *model};

    *options = *cli->options;
    options->values[OPTION_MODEL_VERSION].count = 0;
    if (!mkdtemp(folder)) {
        fail(OPD_UNAVAILABLE, "cannot make a folder like %s: %s", folder, strerror(errno));
    }
    start_cleaner(&daemons, folder);
    for (int side = 0; side < SIDE_COUNT; side++) {
        daemons.clis[side] = (struct cli){.options = options, .subject = model->name};
    }
    return daemons;
}

void private_daemons_start(struct private_daemons *daemons, enum side side, const char *file,
                           const char *precision)
{
    const struct model_files *model = &daemons->model;
    const char *models = arena_text("%s/models-%d", daemons->folder, side);
    const char *url = arena_text("ipc://%s/%d", daemons->folder, side);
    struct cli *cli = &daemons->clis[side];
    opd_error error;

    if (mkdir(models, 0700) != 0 ||
        symlink(file, arena_text("%s/%s.onnx", models, model->name)) != 0) {
        fail(OPD_UNAVAILABLE, "cannot link the model into %s: %s", models, strerror(errno));
    }
    if (model->settings) {
        copy_settings(model->settings, arena_text("%s/%s.ini", models, model->name));
    }
    fail_unless_ok(opd_client_new(&cli->client, url, &error), &error, NULL);
    daemons->pids[side] =
        start_daemon(daemon_arguments(cli->options, daemons->folder, models, precision, url));
}

void private_daemons_await(struct private_daemons *daemons, enum side side)
{
    await_model(&daemons->clis[side], daemons->pids[side], daemons->model.file);
}

void private_daemons_stop(struct private_daemons *daemons)
{
    for (int side = 0; side < SIDE_COUNT; side++) {
        opd_client_free(daemons->clis[side].client);
        (void)kill(daemons->pids[side], SIGTERM);
        (void)waitpid(daemons->pids[side], NULL, 0);
    }
    (void)close(daemons->exit_pipe);
    (void)waitpid(daemons->cleaner, NULL, 0);
}
