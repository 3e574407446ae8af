#include "daemon/server/workers/local_link.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/progress.h"
#include "daemon/server/server.h"
#include "daemon/server/workers/pair.h"
#include "proto/channel.h"
#include "proto/unpack.h"

#define SCHEME "ipc://"

struct local_link {
    struct link base;
    char url[sizeof SCHEME + sizeof((struct sockaddr_un *)0)->sun_path];
    struct pair *pair;
    int jobs; /* -1 until it is open */
    bool stopping;
    bool killed;
    struct progress progress;
    char bytes[256]; /* of the lifeline */

    uv_process_t process;
    uv_pipe_t lifeline;
    uv_poll_t jobs_readable;
    unsigned open_handles;
};

struct command {
    const char *words[2 * (CONFIG_MAX_REPEATS + QUARANTINE_MAX) + 24];
    size_t count;
    char numbers[3][24];
    size_t number_count;
};

static void add_text(struct command *command, const char *flag, const char *value)
{
    if (value) {
        command->words[command->count++] = flag;
        command->words[command->count++] = value;
    }
}

static void add_number(struct command *command, const char *flag, size_t value)
{
    char *text = command->numbers[command->number_count++];

    (void)snprintf(text, sizeof command->numbers[0], "%zu", value);
    add_text(command, flag, text);
}

static void write_command(struct command *command, const struct server *server, const char *url,
                          const struct local_worker *worker)
{
    const struct config *config = server->config;

    *command = (struct command){.words = {config->worker_program}, .count = 1};
    add_text(command, "--listen", url);
    add_number(command, "--id", worker->id);
    add_text(command, "--device", worker->device);
    add_number(command, "--threads", worker->threads);
    add_text(command, "--plugins", config->installed_plugins);
    for (size_t i = 0; i < config->plugins.count; i++) {
        add_text(command, "--plugins", config->plugins.items[i]);
    }
    for (size_t i = 0; i < worker->quarantine->count; i++) {
        add_text(command, "--skip-plugin", worker->quarantine->items[i]);
    }
    if (worker->retry) {
        command->words[command->count++] = "--retry";
    }
    add_text(command, "--state-dir", server->state.folder);
    add_text(command, "--log-level", log_level_name(config->log_level));
    add_text(command, "--cpu-mask", config->cpu_mask);
    add_number(command, "--max-request-bytes", config->max_request_bytes);
}

static void choose_url(struct local_link *link, const struct state *state, unsigned slot)
{
    size_t limit = sizeof link->url - 2;

    /* A socket's path is short, and the state folder's need not be. */
    if ((size_t)snprintf(link->url, sizeof link->url, SCHEME "%s/worker-%u", state->own, slot) >
        limit) {
        (void)snprintf(link->url, sizeof link->url, SCHEME "/proc/%d/fd/%d/worker-%u", getpid(),
                       state->own_descriptor, slot);
    }
}

static void on_closed(uv_handle_t *handle)
{
    struct local_link *link = handle->data;

    if (--link->open_handles == 0) {
        free(link);
    }
}

static void adopt(struct local_link *link, void *handle)
{
    ((uv_handle_t *)handle)->data = link;
    link->open_handles++;
}

static void release(void *handle)
{
    if (((uv_handle_t *)handle)->data && !uv_is_closing(handle)) {
        uv_close(handle, on_closed);
    }
}

/* The poll goes before its descriptor. */
static void link_free(struct local_link *link)
{
    release(&link->jobs_readable);
    if (link->jobs >= 0) {
        (void)close(link->jobs);
    }
    pair_close(link->pair);
    (void)unlink(link->url + strlen(SCHEME));
    release(&link->lifeline);
    release(&link->process);
}

static void kill_worker(struct link *base)
{
    struct local_link *link = (struct local_link *)base;

    link->killed = true;
    if (uv_is_active((uv_handle_t *)&link->process)) {
        (void)uv_process_kill(&link->process, SIGKILL);
    }
}

static void stop_worker(struct link *base)
{
    struct local_link *link = (struct local_link *)base;

    link->stopping = true;
    release(&link->lifeline);
}

static void give_up(struct local_link *link, const char *what, const char *why)
{
    log_error("worker process %d: %s: %s", link->base.pid, what, why);
    kill_worker(&link->base);
}

static void send_message(struct link *base, struct pack *pack)
{
    struct local_link *link = (struct local_link *)base;
    int result = pair_send(link->pair, pack);

    if (result != 0) {
        give_up(link, "cannot send", uv_strerror(result));
    }
}

static void send_job(struct link *base, struct pack *pack)
{
    struct local_link *link = (struct local_link *)base;

    if (pack->failed) {
        give_up(link, "cannot send", strerror(ENOMEM));
    } else if (send(link->jobs, pack->data, pack->size, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
        give_up(link, "cannot send", strerror(errno));
    }
    pack_fini(pack);
}

static void take_message(void *context, const void *data, size_t size)
{
    struct local_link *link = context;
    msgpack_unpacked unpacked;
    opd_error error;

    if (unpack_message(&unpacked, data, size, CHANNEL_MAX_ITEMS, &error) != OPD_OK) {
        give_up(link, "bad answer", error.message);
    } else if (!link->killed) {
        link->base.events->message(link->base.context, &unpacked.data);
    }
    msgpack_unpacked_destroy(&unpacked);
}

/* False once the worker's end has closed. */
static bool receive_job(struct local_link *link)
{
    char packet[CHANNEL_MAX_PACKET];
    ssize_t size = recv(link->jobs, packet, sizeof packet, MSG_DONTWAIT);

    if (size <= 0) {
        return size < 0 && errno == EAGAIN;
    }
    take_message(link, packet, (size_t)size);
    return true;
}

/* A process that is dying already keeps its own exit status. */
static void lose(struct local_link *link)
{
    if (!link->stopping && uv_is_active((uv_handle_t *)&link->process)) {
        (void)uv_process_kill(&link->process, SIGKILL);
    }
}

static void on_jobs_readable(uv_poll_t *poll, int status, int events)
{
    (void)events;
    if (status != 0 || !receive_job(poll->data)) {
        (void)uv_poll_stop(poll);
        lose(poll->data);
    }
}

static void on_pair_lost(void *link, const char *fault)
{
    if (fault) {
        give_up(link, "cannot receive", fault);
    } else {
        lose(link);
    }
}

static void read_last_words(struct local_link *link)
{
    uv_os_fd_t lifeline;
    ssize_t size = uv_fileno((uv_handle_t *)&link->lifeline, &lifeline) == 0;

    while (size > 0) {
        size = recv(lifeline, link->bytes, sizeof link->bytes, MSG_DONTWAIT);
        progress_read(&link->progress, link->bytes, size > 0 ? (size_t)size : 0);
    }
}

static void on_process_exit(uv_process_t *process, int64_t exit_status, int signal)
{
    struct local_link *link = process->data;
    char how[64];
    struct link_end end = {.cause = LINK_EXITED, .clean = !signal && !exit_status, .how = how};

    if (signal != 0) {
        end.killed = signal == SIGKILL || signal == SIGTERM;
        end.cause = end.killed ? LINK_LOST : LINK_CRASHED;
        (void)snprintf(how, sizeof how, "signal %d (%s)", signal, strsignal(signal));
    } else {
        (void)snprintf(how, sizeof how, "exit status %" PRId64, exit_status);
    }
    read_last_words(link);
    end.complaint = progress_last(&link->progress, PROGRESS_COMPLAINT);
    end.plugin = progress_last(&link->progress, PROGRESS_PLUGIN);
    /* It may have answered before it died. */
    (void)receive_job(link);
    pair_drain(link->pair);
    link_free(link);
    link->base.events->ended(link->base.context, &end);
}

static void lend_bytes(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer)
{
    struct local_link *link = handle->data;

    (void)suggested;
    *buffer = uv_buf_init(link->bytes, sizeof link->bytes);
}

static void on_lifeline(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer)
{
    struct local_link *link = stream->data;

    if (size > 0) {
        progress_read(&link->progress, buffer->base, (size_t)size);
    }
    if (size < 0 || link->progress.listens) {
        (void)uv_read_stop(stream);
    }
    int result = link->progress.listens ? pair_dial(link->pair, link->url + strlen(SCHEME)) : 0;
    if (result != 0) {
        give_up(link, "cannot dial", uv_strerror(result));
    }
}

static int spawn(struct local_link *link, struct server *server, const struct local_worker *worker)
{
    struct command command;
    int jobs[2];

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, jobs) != 0) {
        return -errno;
    }
    link->jobs = jobs[0];
    uv_stdio_container_t descriptors[] = {
        [STDIN_FILENO] = {UV_IGNORE, {0}},
        [STDOUT_FILENO] = {UV_INHERIT_FD, {.fd = STDOUT_FILENO}},
        [STDERR_FILENO] = {UV_INHERIT_FD, {.fd = STDERR_FILENO}},
        [CHANNEL_FD_REQUESTS] = {UV_INHERIT_FD, {.fd = server->requests.worker_descriptor}},
        [CHANNEL_FD_REPLIES] = {UV_INHERIT_FD, {.fd = server->replies.worker_descriptor}},
        [CHANNEL_FD_LIFELINE] = {UV_CREATE_PIPE | UV_READABLE_PIPE | UV_WRITABLE_PIPE,
                                 {.stream = (uv_stream_t *)&link->lifeline}},
        [CHANNEL_FD_JOBS] = {UV_INHERIT_FD, {.fd = jobs[1]}},
    };

    write_command(&command, server, link->url, worker);
    uv_process_options_t options = {
        .exit_cb = on_process_exit,
        .file = command.words[0],
        .args = (char **)command.words,
        /* In a session of its own, so that Ctrl-C lets it finish the accepted work. */
        .flags = UV_PROCESS_DETACHED,
        .stdio = descriptors,
        .stdio_count = sizeof descriptors / sizeof descriptors[0],
    };
    int result = uv_poll_init(&server->loop, &link->jobs_readable, link->jobs);
    if (result == 0) {
        adopt(link, &link->jobs_readable);
        result = uv_poll_start(&link->jobs_readable, UV_READABLE, on_jobs_readable);
    }
    if (result == 0) {
        options.env = service_child_environment();
        result = uv_spawn(&server->loop, &link->process, &options);
        free(options.env);
        adopt(link, &link->process);
        link->base.pid = link->process.pid;
    }
    (void)close(jobs[1]);
    return result;
}

struct link *local_link_start(struct server *server, const struct local_worker *worker,
                              const struct link_events *events, void *context, opd_error *error)
{
    static const struct link_methods methods = {send_message, send_job, stop_worker, kill_worker};
    static const struct pair_events pair_events = {take_message, on_pair_lost};
    struct local_link *link = calloc(1, sizeof *link);

    if (!link) {
        opd_error_set(error, OPD_UNAVAILABLE, "out of memory");
        return NULL;
    }
    link->jobs = -1;
    link->base = (struct link){.methods = &methods, .events = events, .context = context};
    state_restore(&server->state);
    choose_url(link, &server->state, worker->slot);
    (void)uv_pipe_init(&server->loop, &link->lifeline, 0);
    adopt(link, &link->lifeline);

    link->pair = pair_new(&server->loop, &pair_events, link);
    int result = link->pair ? spawn(link, server, worker) : UV_ENOMEM;
    if (result != 0) {
        opd_error_set(error, OPD_UNAVAILABLE, "cannot run %s: %s", server->config->worker_program,
                      uv_strerror(result));
        link_free(link);
        return NULL;
    }
    result = uv_read_start((uv_stream_t *)&link->lifeline, lend_bytes, on_lifeline);
    if (result != 0) {
        give_up(link, "cannot read the lifeline", uv_strerror(result));
    }
    return &link->base;
}
