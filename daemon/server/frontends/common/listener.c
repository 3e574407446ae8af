#include "daemon/server/clients/listener.h"

#include <errno.h>
#include <libgen.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/server/server.h"
#include "proto/address.h"
#include "proto/text.h"

struct listener {
    union {
        uv_handle_t handle;
        uv_stream_t stream;
        uv_pipe_t pipe;
        uv_tcp_t tcp;
    };
    const struct front_end *front_end;
    struct sockaddr_un address;
    struct stat file; /* the one that it made; st_mode is 0 if none */
    bool inherited;
    SLIST_ENTRY(listener) link;
};

static const struct front_end native = {TCP, connection_accept};

static opd_status system_failure(int number, opd_error *error)
{
    return OPD_FAIL(error, OPD_UNAVAILABLE, "%s", strerror(number));
}

static struct listener *listener_new(struct server *server, bool ipc,
                                     const struct front_end *front_end)
{
    struct listener *listener = calloc(1, sizeof *listener);

    if (listener) {
        (void)(ipc ? uv_pipe_init(&server->loop, &listener->pipe, 0)
                   : uv_tcp_init(&server->loop, &listener->tcp));
        listener->handle.data = server;
        listener->front_end = front_end;
        SLIST_INSERT_HEAD(&server->listeners, listener, link);
    }
    return listener;
}

static void on_client(uv_stream_t *stream, int status)
{
    if (status == 0) {
        ((struct listener *)stream)->front_end->accept(stream->data, stream);
    } else {
        log_warning("cannot accept a client: %s", uv_strerror(status));
    }
}

static bool address_of(const struct listener *listener, struct endpoint *endpoint)
{
    uv_os_fd_t descriptor;

    *endpoint = (struct endpoint){.size = sizeof endpoint->storage};
    return uv_fileno(&listener->handle, &descriptor) == 0 &&
           getsockname(descriptor, &endpoint->any, &endpoint->size) == 0;
}

static bool is_same_file(const char *a, const char *b)
{
    struct stat first;
    struct stat second;

    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

/* Gives the front end the inherited sockets with this path, or else port. False if there is none.
 */
static bool claim_inherited(struct server *server, const char *path, unsigned port,
                            const struct front_end *front_end)
{
    struct endpoint endpoint;
    bool found = false;

    for (struct listener *listener = SLIST_FIRST(&server->listeners); listener;
         listener = SLIST_NEXT(listener, link)) {
        if (listener->inherited && address_of(listener, &endpoint) &&
            (path ? endpoint.any.sa_family == AF_UNIX && is_same_file(endpoint.local.sun_path, path)
                  : port != 0 && endpoint_port(&endpoint) == port)) {
            listener->front_end = front_end;
            found = true;
        }
    }
    return found;
}

static void announce(const struct listener *listener)
{
    const char *origin = listener->inherited ? ", passed by systemd" : "";
    struct endpoint endpoint;
    char host[NI_MAXHOST];

    if (!address_of(listener, &endpoint)) {
        return;
    }
    bool six = endpoint.any.sa_family == AF_INET6;
    if (endpoint.any.sa_family == AF_UNIX) {
        log_info("listening on " IPC "%s%s", endpoint.local.sun_path, origin);
    } else if (getnameinfo(&endpoint.any, endpoint.size, host, sizeof host, NULL, 0,
                           NI_NUMERICHOST) == 0) {
        log_info("listening on %s%s%s%s:%u%s", listener->front_end->tcp_scheme, six ? "[" : "",
                 host, six ? "]" : "", endpoint_port(&endpoint), origin);
    }
}

/* Removes a socket that nobody listens on, and nothing else. */
static opd_status clear_path(const struct sockaddr_un *address, opd_error *error)
{
    struct stat file;

    if (lstat(address->sun_path, &file) != 0) {
        return errno == ENOENT ? OPD_OK : system_failure(errno, error);
    }
    if (!S_ISSOCK(file.st_mode)) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the file exists and is not a socket");
    }
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (probe < 0) {
        return system_failure(errno, error);
    }
    int result = connect(probe, (const struct sockaddr *)address, sizeof *address) == 0 ? 0 : errno;
    (void)close(probe);
    if (result == 0 || result == EAGAIN) {
        return OPD_FAIL(error, OPD_UNAVAILABLE,
                        "the socket is in use by another daemon; stop it, or name another socket "
                        "with --listen");
    }
    if (result != ECONNREFUSED) {
        return system_failure(result, error);
    }
    return unlink(address->sun_path) == 0 ? OPD_OK : system_failure(errno, error);
}

/* uv_pipe_bind() would remove the path on close, even if it is another daemon's by then. */
static opd_status bind_path(struct listener *listener, opd_error *error)
{
    const struct sockaddr_un *address = &listener->address;
    int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

    if (descriptor < 0) {
        return system_failure(errno, error);
    }
    int result = uv_pipe_open(&listener->pipe, descriptor);
    if (result != 0) {
        (void)close(descriptor);
        return system_failure(-result, error);
    }
    /* Nobody can connect before listen(), so the mode is set in time. */
    if (bind(descriptor, (const struct sockaddr *)address, sizeof *address) != 0 ||
        lstat(address->sun_path, &listener->file) != 0 || chmod(address->sun_path, 0660) != 0) {
        return system_failure(errno, error);
    }
    result = uv_listen(&listener->stream, SOMAXCONN, on_client);
    return result == 0 ? OPD_OK : system_failure(-result, error);
}

static opd_status open_ipc(struct server *server, const char *path, opd_error *error)
{
    if (claim_inherited(server, path, 0, &native)) {
        return OPD_OK;
    }
    struct listener *listener = listener_new(server, true, &native);
    char folder[sizeof listener->address.sun_path];
    size_t size = strlen(path);

    if (!listener) {
        return system_failure(ENOMEM, error);
    }
    if (endpoint_check_path(path, error)) {
        return error->status;
    }
    listener->address.sun_family = AF_UNIX;
    memcpy(listener->address.sun_path, path, size + 1);
    memcpy(folder, path, size + 1);

    /* Between bind() and listen(), a daemon that starts with this one would see a stale socket. */
    int lock = folder_lock(dirname(folder));
    opd_status status = clear_path(&listener->address, error);
    status = status ? status : bind_path(listener, error);
    if (lock >= 0) {
        (void)close(lock);
    }
    if (status == OPD_OK) {
        announce(listener);
    }
    return status;
}

static int bind_tcp(struct server *server, const struct addrinfo *address,
                    const struct front_end *front_end)
{
    struct listener *listener = listener_new(server, false, front_end);

    if (!listener) {
        return UV_ENOMEM;
    }
    int result = uv_tcp_bind(&listener->tcp, address->ai_addr,
                             address->ai_family == AF_INET6 ? UV_TCP_IPV6ONLY : 0);
    result = result ? result : uv_listen(&listener->stream, SOMAXCONN, on_client);
    if (result == 0) {
        announce(listener);
    }
    return result;
}

static bool is_repeat(const struct addrinfo *first, const struct addrinfo *address)
{
    for (; first != address; first = first->ai_next) {
        if (first->ai_addrlen == address->ai_addrlen &&
            memcmp(first->ai_addr, address->ai_addr, address->ai_addrlen) == 0) {
            return true;
        }
    }
    return false;
}

/* A name such as localhost has several addresses, and the machine may lack IPv6. */
static opd_status bind_all(struct server *server, const struct addrinfo *first,
                           const struct front_end *front_end, opd_error *error)
{
    int outcome = UV_EADDRNOTAVAIL;

    for (const struct addrinfo *address = first; address; address = address->ai_next) {
        int result = is_repeat(first, address) ? outcome : bind_tcp(server, address, front_end);
        if (result != 0 && result != UV_EADDRNOTAVAIL && result != UV_EAFNOSUPPORT) {
            return system_failure(-result, error);
        }
        outcome = result == 0 ? 0 : outcome;
    }
    return outcome == 0 ? OPD_OK : system_failure(-outcome, error);
}

static opd_status open_tcp(struct server *server, const char *place,
                           const struct front_end *front_end, opd_error *error)
{
    struct addrinfo *addresses;
    struct endpoint first = {0};

    if (endpoint_resolve(server->config, place, &addresses, error)) {
        return error->status;
    }
    memcpy(&first.storage, addresses->ai_addr, addresses->ai_addrlen);
    opd_status status = claim_inherited(server, NULL, endpoint_port(&first), front_end)
                            ? OPD_OK
                            : bind_all(server, addresses, front_end, error);
    freeaddrinfo(addresses);
    return status;
}

opd_status listener_open(struct server *server, const char *url, opd_error *error)
{
    char preset[PATH_MAX];
    opd_status status = OPD_OK;

    if (!url) {
        status = address_folder(preset, sizeof preset, true, error);
        status = status ? status : address_default(preset, sizeof preset, error);
        url = preset;
    }
    if (status != OPD_OK) {
        return status;
    }
    if (strncmp(url, IPC, strlen(IPC)) == 0) {
        status = open_ipc(server, url + strlen(IPC), error);
    } else if (strncmp(url, TCP, strlen(TCP)) == 0) {
        status = open_tcp(server, url + strlen(TCP), &native, error);
    } else {
        status = endpoint_check_url(server->config, url, error);
    }
    return status == OPD_OK ? OPD_OK : error_prefix(error, "cannot listen on %s: ", url);
}

opd_status listener_open_tcp(struct server *server, const char *place,
                             const struct front_end *front_end, opd_error *error)
{
    if (open_tcp(server, place, front_end, error)) {
        return error_prefix(error, "cannot listen on %s%s: ", front_end->tcp_scheme, place);
    }
    return OPD_OK;
}

opd_status listener_inherit(struct server *server, int descriptor, opd_error *error)
{
    struct endpoint endpoint = {.size = sizeof endpoint.storage};

    if (getsockname(descriptor, &endpoint.any, &endpoint.size) != 0) {
        return system_failure(errno, error);
    }
    if (access_check_address(server->config, &endpoint.any, error)) {
        return error->status;
    }
    bool ipc = endpoint.any.sa_family == AF_UNIX;
    struct listener *listener = listener_new(server, ipc, &native);
    if (!listener) {
        return system_failure(ENOMEM, error);
    }
    listener->inherited = true;
    int result =
        ipc ? uv_pipe_open(&listener->pipe, descriptor) : uv_tcp_open(&listener->tcp, descriptor);
    return result == 0 ? OPD_OK : system_failure(-result, error);
}

opd_status listeners_start_inherited(struct listeners *listeners, opd_error *error)
{
    for (struct listener *listener = SLIST_FIRST(listeners); listener;
         listener = SLIST_NEXT(listener, link)) {
        if (!listener->inherited || uv_is_active(&listener->handle)) {
            continue;
        }
        int result = uv_listen(&listener->stream, SOMAXCONN, on_client);
        if (result != 0) {
            return system_failure(-result, error);
        }
        announce(listener);
    }
    return OPD_OK;
}

bool listeners_native_endpoint(const struct listeners *listeners, struct endpoint *endpoint)
{
    const struct listener *first = NULL;

    for (const struct listener *listener = SLIST_FIRST(listeners); listener;
         listener = SLIST_NEXT(listener, link)) {
        first = listener->front_end == &native ? listener : first;
    }
    return first && address_of(first, endpoint);
}

static void on_closed(uv_handle_t *handle)
{
    free(handle);
}

void listeners_close(struct listeners *listeners)
{
    while (!SLIST_EMPTY(listeners)) {
        struct listener *listener = SLIST_FIRST(listeners);
        struct stat file;

        SLIST_REMOVE_HEAD(listeners, link);
        if (S_ISSOCK(listener->file.st_mode) && lstat(listener->address.sun_path, &file) == 0 &&
            file.st_dev == listener->file.st_dev && file.st_ino == listener->file.st_ino) {
            (void)unlink(listener->address.sun_path);
        }
        uv_close(&listener->handle, on_closed);
    }
}
