#include "client/opctl/io/checker.h"

#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"
#include "client/opctl/util/timing.h"
#include "proto/util/installed.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MOST_REPLY = 256 << 20,
};

static const char **checker_arguments(const struct options *options, struct words task)
{
    const struct words *folders = &options->values[OPTION_PLUGINS];
    const char **arguments = arena_array(2 * folders->count + task.count + 4, sizeof *arguments);
    char path[PATH_MAX];
    size_t count = 0;

    installed_path(INSTALLED_CHECK, path, sizeof path);
    arguments[count++] = arena_text("%s", path);
    installed_path(INSTALLED_PLUGINS, path, sizeof path);
    arguments[count++] = "--plugins";
    arguments[count++] = arena_text("%s", path);
    for (size_t i = 0; i < folders->count; i++) {
        arguments[count++] = "--plugins";
        arguments[count++] = folders->items[i];
    }
    memcpy(arguments + count, task.items, task.count * sizeof *arguments);
    return arguments;
}

static pid_t start(const char **arguments, int *output)
{
    posix_spawn_file_actions_t actions;
    int ends[2];
    pid_t pid = 0;

    if (pipe2(ends, O_CLOEXEC) != 0) {
        fail(OPD_UNAVAILABLE, "cannot make a pipe: %s", strerror(errno));
    }
    if (posix_spawn_file_actions_init(&actions) != 0 ||
        posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO) != 0) {
        fail_out_of_memory();
    }
    int result = posix_spawn(&pid, arguments[0], &actions, NULL, (char **)arguments, environ);
    if (result != 0) {
        fail(OPD_UNAVAILABLE, "cannot run %s: %s; this needs opd installed beside opctl",
             arguments[0], strerror(result));
    }
    (void)posix_spawn_file_actions_destroy(&actions);
    (void)close(ends[1]);
    *output = ends[0];
    return pid;
}

/* Lines of "DONE TOTAL STEP" come before the reply, whose first byte is not ASCII. */
struct progress_line {
    char text[128];
    size_t size;
};

/* Returns how many of the bytes belong to such lines. */
static size_t read_progress(struct progress_line *line, const char *bytes, size_t size,
                            const struct checker_listener *listener)
{
    size_t taken = 0;

    for (; taken < size && isascii(bytes[taken]); taken++) {
        if (bytes[taken] != '\n') {
            line->text[line->size] = bytes[taken];
            line->size += line->size < sizeof line->text - 1;
            continue;
        }
        char *rest;
        line->text[line->size] = '\0';
        line->size = 0;
        size_t done = strtoul(line->text, &rest, 10);
        size_t total = strtoul(rest, &rest, 10);
        listener->progress(listener->context, rest + strspn(rest, " "), done, total);
    }
    return taken;
}

/* Reads until opd-check closes its output. */
static opd_status collect(int output, FILE *collected, int64_t timeout_ms,
                          const struct checker_listener *listener)
{
    struct progress_line line = {0};
    double deadline = now_us() + (double)timeout_ms * 1000;
    char buffer[65536];

    while (ftell(collected) <= MOST_REPLY) {
        struct pollfd waiting = {.fd = output, .events = POLLIN};
        int left = timeout_ms > 0 ? (int)((deadline - now_us()) / 1000) : -1;

        if ((timeout_ms > 0 && left < 0) || poll(&waiting, 1, left) == 0) {
            return OPD_DEADLINE_EXCEEDED;
        }
        ssize_t size = read(output, buffer, sizeof buffer);
        if (size <= 0) {
            return OPD_OK;
        }
        size_t taken = listener && ftell(collected) == 0
                           ? read_progress(&line, buffer, (size_t)size, listener)
                           : 0;
        if (taken > 0) {
            deadline = now_us() + (double)timeout_ms * 1000;
        }
        if (fwrite(buffer + taken, 1, (size_t)size - taken, collected) != (size_t)size - taken) {
            break;
        }
    }
    return OPD_TOO_LARGE;
}

json_t *checker_run(const struct options *options, struct words task,
                    const struct checker_listener *listener)
{
    const char *file = task.items[1];
    int64_t timeout_ms = option_timeout_ms(options);
    char *message = NULL;
    size_t size = 0;
    FILE *collected = must_have(open_memstream(&message, &size));
    int ending = 0;
    int output;

    pid_t pid = start(checker_arguments(options, task), &output);
    opd_status status = collect(output, collected, timeout_ms, listener);
    if (listener) {
        listener->progress(listener->context, NULL, 0, 0);
    }
    if (status != OPD_OK) {
        (void)kill(pid, SIGKILL);
    }
    (void)waitpid(pid, &ending, 0);
    (void)close(output);
    if (fclose(collected) != 0) {
        fail_out_of_memory();
    }
    arena_adopt(message);

    if (status == OPD_DEADLINE_EXCEEDED) {
        fail(status, "%s: opd-check had not finished after %g s; see --timeout", file,
             (double)timeout_ms / 1000);
    }
    if (status != OPD_OK) {
        fail(status, "%s: opd-check's answer is past the limit of %s", file,
             bytes_text(MOST_REPLY));
    }
    if (WIFSIGNALED(ending)) {
        fail(OPD_WORKER_CRASHED, "%s: opd-check was ended by signal %d (%s)", file,
             WTERMSIG(ending), strsignal(WTERMSIG(ending)));
    }
    if (size == 0) {
        fail(OPD_WORKER_CRASHED, "%s: opd-check exited with status %d and no answer", file,
             WEXITSTATUS(ending));
    }
    opd_reply *reply;
    opd_error error;
    status = opd_reply_new(&reply, message, size, &error);
    /* opd-check names the file in its own errors, but a malformed reply has none. */
    fail_unless_ok(status, &error, status == OPD_INTERNAL ? "opd-check" : NULL);
    return json_from_reply(reply);
}
