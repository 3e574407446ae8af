#include "client/opctl/twins.h"

#include "client/opctl/files.h"
#include "client/opctl/report.h"
#include "client/opctl/scratch.h"
#include "client/opctl/timing.h"
#include "proto/installed.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <iconv.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MOST_SETTINGS_BYTES = 1 << 20,
    PAUSE_US = 20000,
    CANNOT_RUN = 127,
};

/* ---- The model's files ---- */

struct source {
    const char *file; /* absolute */
    const char *name;
    const char *folder; /* the models folder that it lies in */
};

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) > strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static const char *absolute(const char *path)
{
    char folder[PATH_MAX];

    return path[0] != '/' && getcwd(folder, sizeof folder) ? scratch_text("%s/%s", folder, path)
                                                           : path;
}

static const char *served_file(struct session *session)
{
    json_auto_t *model = session_ask(session, session_model_request(session, "describe"));

    if (!json_is_string(json_object_get(model, "file"))) {
        fail(OPD_PERMISSION_DENIED,
             "the daemon names the file of \"%s\" only to root and its own user, on a local "
             "socket; give the .onnx file in place of the name",
             session->subject);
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

static struct source find_source(struct session *session)
{
    const char *file =
        ends_with(session->subject, ".onnx") ? session->subject : served_file(session);

    if (access(file, R_OK) != 0) {
        fail(OPD_NOT_FOUND, "cannot read %s: %s", file, strerror(errno));
    }
    char *folder = scratch_text("%s", absolute(file));
    char *name = cut_name(folder);
    const char *parent = strrchr(folder, '/');

    if (strcmp(name, "model.onnx") == 0 && parent && parent > folder &&
        parent[1 + strspn(parent + 1, "0123456789")] == '\0') {
        cut_name(folder);
        name = cut_name(folder);
    } else if (ends_with(name, ".onnx")) {
        name[strlen(name) - strlen(".onnx")] = '\0';
    }
    return (struct source){absolute(file), name[0] == '.' ? "model" : name, folder};
}

static char *read_text(const char *path)
{
    FILE *file = file_open(path, "rb");
    char *text = scratch_array(MOST_SETTINGS_BYTES + 2, 1);
    size_t size = fread(text, 1, MOST_SETTINGS_BYTES + 1, file);

    file_close(file, path);
    if (size > MOST_SETTINGS_BYTES) {
        fail(OPD_TOO_LARGE, "%s is longer than %s", path, bytes_text(MOST_SETTINGS_BYTES));
    }
    if (memcmp(text, "\xff\xfe", 2) != 0 && memcmp(text, "\xfe\xff", 2) != 0) {
        return text + (memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0);
    }
    size_t room = 2 * size;
    char *converted = scratch_array(room + 1, 1);
    char *end = converted;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");

    if ((intptr_t)converter == -1 || iconv(converter, &text, &size, &end, &room) == (size_t)-1) {
        fail(OPD_INVALID_ARGUMENT, "cannot read %s as UTF-16: %s", path, strerror(errno));
    }
    (void)iconv_close(converter);
    return converted;
}

/* The twins take their precision and device from their flags, and need no labels. */
static bool is_left_out(const char *line)
{
    static const char *const keys[] = {"precision", "device", "labels"};

    line += strspn(line, " \t");
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        size_t length = strcspn(line, " \t=:");

        if (length == strlen(keys[i]) && strncasecmp(line, keys[i], length) == 0) {
            return true;
        }
    }
    return false;
}

/* Lines keep their numbers, for the daemon's messages. */
static void copy_settings(const char *from, const char *to)
{
    const char *line = read_text(from);
    FILE *file = file_open(to, "w");

    while (*line != '\0') {
        size_t length = strcspn(line, "\r\n");

        (void)fprintf(file, "%.*s\n", is_left_out(line) ? 0 : (int)length, line);
        line += length;
        line += line[0] == '\r';
        line += line[0] == '\n';
    }
    file_close(file, to);
}

static void lay_out_models(const struct source *source, const char *models)
{
    const char *settings[] = {scratch_text("%s/%s.ini", source->folder, source->name),
                              scratch_text("%s/%s/config.ini", source->folder, source->name)};

    if (mkdir(models, 0700) != 0 ||
        symlink(source->file, scratch_text("%s/%s.onnx", models, source->name)) != 0) {
        fail(OPD_UNAVAILABLE, "cannot link the model into %s: %s", models, strerror(errno));
    }
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        if (access(settings[i], F_OK) == 0) {
            copy_settings(settings[i], scratch_text("%s/%s.ini", models, source->name));
            return;
        }
    }
}

/* ---- The processes ---- */

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    (void)remove(path);
    return 0;
}

/* The sweeper waits until opctl and the daemons, which all hold the lifeline, have ended. */
static void start_sweeper(struct twins *twins, const char *folder)
{
    int ends[2];
    char byte;

    if (pipe(ends) != 0 || (twins->sweeper = fork()) < 0) {
        int cause = errno;

        (void)rmdir(folder);
        fail(OPD_UNAVAILABLE, "cannot start a process: %s", strerror(cause));
    }
    if (twins->sweeper == 0) {
        (void)setsid();
        (void)close(ends[1]);
        while (read(ends[0], &byte, 1) < 0 && errno == EINTR) {
        }
        _exit(nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS) != 0);
    }
    (void)close(ends[0]);
    twins->lifeline = ends[1];
}

static const char **daemon_arguments(const struct options *options, const char *folder,
                                     const char *precision, const char *url)
{
    const struct words *plugins = &options->values[OPTION_PLUGINS];
    const char *gpu = option_text(options, OPTION_GPU);
    char program[PATH_MAX];

    installed_path(INSTALLED_DAEMON, program, sizeof program);
    const char *fixed[] = {
        scratch_text("%s", program),
        "--watch=false",
        "--log-level=error",
        scratch_text("--models=%s/models", folder),
        scratch_text("--state-dir=%s/state", folder),
        scratch_text("--listen=%s", url),
        scratch_text("--precision=%s", precision),
        gpu ? "--workers=0" : "--workers=1",
    };
    const char **arguments = scratch_array(COUNT_OF(fixed) + plugins->count + 3, sizeof *arguments);
    size_t count = COUNT_OF(fixed);

    memcpy(arguments, fixed, sizeof fixed);
    for (size_t i = 0; i < plugins->count; i++) {
        arguments[count++] = scratch_text("--plugins=%s", plugins->items[i]);
    }
    if (gpu) {
        arguments[count++] = scratch_text("--gpu=%s", gpu);
    }
    if (option_is_set(options, OPTION_THREADS)) {
        arguments[count++] =
            scratch_text("--threads=%d", (int)option_int(options, OPTION_THREADS, 0, 1, INT16_MAX));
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

static bool serves(struct session *session, const char *file)
{
    opd_request *request = opd_request_new("list_models");
    opd_reply *reply;
    opd_error error;
    opd_status status = opd_client_call(session->client, request, &reply, &error);

    opd_request_free(request);
    if (status) {
        return false;
    }
    json_auto_t *json = json_from_item(opd_reply_root(reply));
    const json_t *model = json_array_get(json_object_get(json, "models"), 0);

    opd_reply_free(reply);
    if (strcmp(field_text(model, "state"), "failed") == 0) {
        fail(OPD_INVALID_ARGUMENT, "%s does not load: %s", file, field_text(model, "error"));
    }
    return strcmp(field_text(model, "state"), "ready") == 0;
}

static void await_model(struct session *session, pid_t daemon, const char *file)
{
    int64_t timeout_ms = option_timeout_ms(session->options);
    double deadline = now_us() + (double)timeout_ms * 1000;

    opd_client_set_timeout(session->client, timeout_ms);
    while (!serves(session, file)) {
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

struct twins twins_start(struct session *session, const char *const precisions[TWIN_COUNT])
{
    struct source source = find_source(session);
    const char *base = getenv("TMPDIR");
    char *folder = scratch_text("%s/opctl-XXXXXX", absolute(base && base[0] ? base : "/tmp"));
    struct options *options = scratch_array(1, sizeof *options);
    struct twins twins = {0};
    opd_error error;

    *options = *session->options;
    options->values[OPTION_MODEL_VERSION].count = 0;
    if (!mkdtemp(folder)) {
        fail(OPD_UNAVAILABLE, "cannot make a folder like %s: %s", folder, strerror(errno));
    }
    start_sweeper(&twins, folder);
    lay_out_models(&source, scratch_text("%s/models", folder));
    for (int twin = 0; twin < TWIN_COUNT; twin++) {
        const char *url = scratch_text("ipc://%s/%d", folder, twin);

        twins.sessions[twin] = (struct session){.options = options, .subject = source.name};
        fail_unless_ok(opd_client_new(&twins.sessions[twin].client, url, &error), &error, NULL);
        twins.daemons[twin] =
            start_daemon(daemon_arguments(options, folder, precisions[twin], url));
    }
    for (int twin = 0; twin < TWIN_COUNT; twin++) {
        await_model(&twins.sessions[twin], twins.daemons[twin], source.file);
    }
    return twins;
}

void twins_stop(struct twins *twins)
{
    for (int twin = 0; twin < TWIN_COUNT; twin++) {
        session_fini(&twins->sessions[twin]);
        (void)kill(twins->daemons[twin], SIGTERM);
        (void)waitpid(twins->daemons[twin], NULL, 0);
    }
    (void)close(twins->lifeline);
    (void)waitpid(twins->sweeper, NULL, 0);
}
