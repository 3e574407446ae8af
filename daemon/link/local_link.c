#include "daemon/link/local_link.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/link/parent_socket.h"

#define SCHEME "ipc://"

enum {
    OWN_WORDS = 8
};

struct local_link {
    struct worker_link base;
    struct sockaddr_un address;
    bool stopping;
    bool killed;
    struct start_reader reader;
    char bytes[256]; /* of the parent socket */

    uv_process_t process;
    uv_pipe_t parent_socket;
    unsigned open_handles;
};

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

static void link_free(struct local_link *link)
{
    pair_close(link->base.pair);
    (void)unlink(link->address.sun_path);
    release(&link->parent_socket);
    release(&link->process);
}

/* A process that is dying already keeps its own exit status. */
static void kill_process(struct local_link *link)
{
    if (uv_is_active((uv_handle_t *)&link->process)) {
        (void)uv_process_kill(&link->process, SIGKILL);
    }
}

static void kill_worker(struct worker_link *base)
{
    struct local_link *link = (struct local_link *)base;

    link->killed = true;
    kill_process(link);
}

static void read_last_lines(struct local_link *link)
{
    uv_os_fd_t parent_socket;
    ssize_t size = uv_fileno((uv_handle_t *)&link->parent_socket, &parent_socket) == 0;

    while (size > 0) {
        size = recv(parent_socket, link->bytes, sizeof link->bytes, MSG_DONTWAIT);
        start_reader_feed(&link->reader, link->bytes, size > 0 ? (size_t)size : 0);
    }
}

/* A worker watches its parent socket only once it listens. */
static void stop_worker(struct worker_link *base)
{
    struct local_link *link = (struct local_link *)base;

    link->stopping = true;
    if (link->reader.listens) {
        release(&link->parent_socket);
    } else {
        kill_worker(base);
    }
}

static void send_message(struct worker_link *link, struct pack *pack, const struct bytes *payloads,
                         size_t count)
{
    (void)payloads;
    (void)count;
    pair_send(link->pair, pack);
}

static opd_status on_message(void *context, const struct link_message *message, opd_error *error)
{
    struct local_link *link = context;

    (void)error;
    if (!link->killed) {
        link->base.events->message(link->base.context, message);
    }
    return OPD_OK;
}

static void on_lost(void *context, enum pair_stage stage, const opd_error *error)
{
    struct local_link *link = context;

    if (stage == PAIR_CONNECTING || error->status != OPD_UNAVAILABLE) {
        log_error("worker process %d: %s", link->base.pid, error->message);
        kill_worker(&link->base);
    } else if (!link->stopping) {
        kill_process(link);
    }
}

static void on_process_exit(uv_process_t *process, int64_t exit_status, int signal)
{
    struct local_link *link = process->data;
    struct link_end end;

    link_end_init(&end, exit_status, signal);
    read_last_lines(link);
    end.complaint = start_reader_last(&link->reader, START_COMPLAINT);
    end.plugin = start_reader_last(&link->reader, START_PLUGIN);
    pair_drain(link->base.pair); /* it may have answered before it died */
    link_free(link);
    link->base.events->ended(link->base.context, &end);
}

static void lend_bytes(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer)
{
    struct local_link *link = handle->data;

    (void)suggested;
    *buffer = uv_buf_init(link->bytes, sizeof link->bytes);
}

static void on_parent_socket(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer)
{
    struct local_link *link = stream->data;

    if (size > 0) {
        start_reader_feed(&link->reader, buffer->base, (size_t)size);
    }
    if (size < 0 || link->reader.listens) {
        (void)uv_read_stop(stream);
    }
    if (link->reader.listens) {
        pair_connect(link->base.pair, (struct sockaddr *)&link->address, sizeof link->address);
    }
}

/* A socket's path is short, and its folder's need not be. */
static void choose_address(struct sockaddr_un *address, const struct local_link_options *options)
{
    address->sun_family = AF_UNIX;
    if ((size_t)snprintf(address->sun_path, sizeof address->sun_path, "%s/worker-%u",
                         options->socket_folder,
                         options->socket_number) >= sizeof address->sun_path - 1) {
        (void)snprintf(address->sun_path, sizeof address->sun_path, "/proc/%d/fd/%d/worker-%u",
                       getpid(), options->socket_folder_descriptor, options->socket_number);
    }
}

/* Copies a list that ends in NULL, with zeroed space for `more` words. */
static const char **copy_words(const char *const *words, size_t more, size_t *count)
{
    for (*count = 0; words[*count];) {
        ++*count;
    }
    const char **copy = calloc(*count + more + 1, sizeof *copy);
    return copy ? memcpy(copy, words, *count * sizeof *copy) : NULL;
}

/* Of two equal flags the later counts, so these override the owner's. */
static const char **make_command(const struct local_link_options *options, const char *url,
                                 const char *id)
{
    const struct quarantine *quarantine = options->quarantine;
    const char *own[] = {"--listen", url, "--id", id, "--parent-socket"};
    size_t count;
    const char **words = copy_words(options->words, OWN_WORDS + 2 * quarantine->count, &count);

    if (!words) {
        return NULL;
    }
    const char **end = mempcpy(words + count, own, sizeof own);
    if (options->shares_memory) {
        *end++ = "--shared-memory";
    }
    for (size_t i = 0; i < quarantine->count; i++) {
        *end++ = "--skip-plugin";
        *end++ = quarantine->items[i];
    }
    *end = options->retry ? "--retry" : NULL;
    return words;
}

/* Only the main process may talk to systemd. */
static const char **make_environment(void)
{
    size_t count;
    const char **variables = copy_words((const char *const *)environ, 0, &count);

    for (size_t i = count; variables && i-- > 0;) {
        if (strncmp(variables[i], "NOTIFY_SOCKET=", strlen("NOTIFY_SOCKET=")) == 0) {
            variables[i] = variables[--count];
            variables[count] = NULL;
        }
    }
    return variables;
}

static int spawn(struct local_link *link, uv_loop_t *loop, const struct local_link_options *options)
{
    char url[sizeof SCHEME + sizeof link->address.sun_path];
    char id[16];
    uv_stdio_flags shared = options->shares_memory ? UV_INHERIT_FD : UV_IGNORE;
    uv_stdio_container_t descriptors[] = {
        [STDIN_FILENO] = {UV_IGNORE, {0}},
        [STDOUT_FILENO] = {UV_INHERIT_FD, {.fd = STDOUT_FILENO}},
        [STDERR_FILENO] = {UV_INHERIT_FD, {.fd = STDERR_FILENO}},
        [LINK_FD_REQUESTS] = {shared, {.fd = options->requests_descriptor}},
        [LINK_FD_REPLIES] = {shared, {.fd = options->replies_descriptor}},
        [LINK_FD_PARENT] = {UV_CREATE_PIPE | UV_READABLE_PIPE | UV_WRITABLE_PIPE,
                            {.stream = (uv_stream_t *)&link->parent_socket}},
    };
    int result = UV_ENOMEM;

    (void)snprintf(url, sizeof url, SCHEME "%s", link->address.sun_path);
    (void)snprintf(id, sizeof id, "%u", options->id);
    uv_process_options_t process = {
        .exit_cb = on_process_exit,
        .file = options->program,
        .args = (char **)make_command(options, url, id),
        .env = (char **)make_environment(),
        /* In a session of its own, so that Ctrl-C lets it finish the accepted work. */
        .flags = UV_PROCESS_DETACHED,
        .stdio = descriptors,
        .stdio_count = COUNT_OF(descriptors),
    };
    if (process.args && process.env) {
        result = uv_spawn(loop, &link->process, &process);
        adopt(link, &link->process);
        link->base.pid = link->process.pid;
    }
    free(process.args);
    free(process.env);
    return result;
}

struct worker_link *local_link_start(uv_loop_t *loop, const struct local_link_options *options,
                                     const struct link_events *events, void *context,
                                     opd_error *error)
{
    static const struct link_methods methods = {send_message, stop_worker, kill_worker};
    static const struct pair_events pair_events = {.message = on_message, .lost = on_lost};
    struct local_link *link = calloc(1, sizeof *link);

    if (!link) {
        opd_error_set(error, OPD_UNAVAILABLE, "out of memory");
        return NULL;
    }
    link->base = (struct worker_link){.methods = &methods,
                                      .events = events,
                                      .context = context,
                                      .pair = pair_new(loop, NULL, &pair_events, link),
                                      .shares_memory = options->shares_memory};
    choose_address(&link->address, options);
    (void)uv_pipe_init(loop, &link->parent_socket, 0);
    adopt(link, &link->parent_socket);

    int result = link->base.pair ? spawn(link, loop, options) : UV_ENOMEM;
    if (result != 0) {
        opd_error_set(error, OPD_UNAVAILABLE, "cannot run %s: %s", options->words[0],
                      uv_strerror(result));
        link_free(link);
        return NULL;
    }
    result = uv_read_start((uv_stream_t *)&link->parent_socket, lend_bytes, on_parent_socket);
    if (result != 0) {
        log_error("worker process %d: cannot follow it: %s", link->base.pid, uv_strerror(result));
        kill_worker(&link->base);
    }
    return &link->base;
}
