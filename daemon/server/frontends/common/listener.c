#include "daemon/server/frontends/common/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/server/core/access.h"
#include "daemon/server/core/list.h"
#include "daemon/server/core/state_folder.h"
#include "proto/util/text.h"

struct listener {
    union {
        uv_handle_t handle;
        uv_stream_t stream;
        uv_pipe_t pipe;
        uv_tcp_t tcp;
    };
    const struct listener_owner *owner;
    struct sockaddr_un path;
    struct stat file; /* the one that it made; st_mode is 0 if none */
    bool inherited;
    bool started;
    LIST_ENTRY(listener) link;
};

static opd_status system_failure(int number, opd_error *error)
{
    return OPD_FAIL(error, OPD_UNAVAILABLE, "%s", strerror(number));
}

static struct listener *listener_new(struct listeners *listeners, bool ipc,
                                     const struct listener_owner *owner)
{
    struct listener *listener = calloc(1, sizeof *listener);

    if (listener) {
        (void)(ipc ? uv_pipe_init(listeners->loop, &listener->pipe, 0)
                   : uv_tcp_init(listeners->loop, &listener->tcp));
        listener->handle.data = listeners;
        listener->owner = owner;
        LIST_INSERT_HEAD(&listeners->all, listener, link);
    }
    return listener;
}

static void on_client(uv_stream_t *stream, int status)
{
    const struct listener_owner *owner = ((struct listener *)stream)->owner;
    opd_error error;

    if (status != 0) {
        log_warning("cannot accept a client: %s", uv_strerror(status));
    } else if (owner->accept(owner->context, stream, &error) != OPD_OK) {
        /* libuv would never offer a client on this listener again. */
        log_error("%s while accepting a client", error.message);
        ((struct listeners *)stream->data)->failed = true;
    }
}

static void free_client(uv_handle_t *handle)
{
    free(handle);
}

/* libuv gives a socket only inside a handle, and closes it with that. */
opd_status listener_take_socket(uv_stream_t *listener, int *descriptor, opd_error *error)
{
    union uv_any_handle *handle = malloc(sizeof *handle);
    bool ipc = listener->type == UV_NAMED_PIPE;
    int owned = -1;

    if (!handle) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    (void)(ipc ? uv_pipe_init(listener->loop, &handle->pipe, 0)
               : uv_tcp_init(listener->loop, &handle->tcp));
    if (uv_accept(listener, &handle->stream) == 0 && uv_fileno(&handle->handle, &owned) == 0) {
        if (!ipc) {
            (void)uv_tcp_keepalive(&handle->tcp, 1, 60);
            (void)uv_tcp_nodelay(&handle->tcp, 1);
        }
        *descriptor = fcntl(owned, F_DUPFD_CLOEXEC, 0);
    }
    uv_close(&handle->handle, free_client);
    return OPD_OK;
}

bool listener_address(const uv_stream_t *listener, struct listen_address *address)
{
    uv_os_fd_t descriptor;

    *address = (struct listen_address){.size = sizeof address->storage};
    return uv_fileno((const uv_handle_t *)listener, &descriptor) == 0 &&
           getsockname(descriptor, &address->any, &address->size) == 0;
}

static bool is_same_file(const char *a, const char *b)
{
    struct stat first;
    struct stat second;

    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

/* Gives the owner the inherited sockets with this path, or else port. False if there is none.
 */
static bool claim_inherited(struct listeners *listeners, const char *path, unsigned port,
                            const struct listener_owner *owner)
{
    struct listen_address address;
    bool found = false;

    FOR_EACH_IN_LIST (listener, &listeners->all, link) {
        if (listener->inherited && listener_address(&listener->stream, &address) &&
            (path ? address.any.sa_family == AF_UNIX && is_same_file(address.local.sun_path, path)
                  : port != 0 && listen_address_port(&address) == port)) {
            listener->owner = owner;
            found = true;
        }
    }
    return found;
}

static void announce(const struct listener *listener)
{
    const char *origin = listener->inherited ? ", passed by systemd" : "";
    struct listen_address address;
    char host[NI_MAXHOST];

    if (!listener_address(&listener->stream, &address)) {
        return;
    }
    bool six = address.any.sa_family == AF_INET6;
    if (address.any.sa_family == AF_UNIX) {
        log_info("listening on " IPC "%s%s", address.local.sun_path, origin);
    } else if (getnameinfo(&address.any, address.size, host, sizeof host, NULL, 0,
                           NI_NUMERICHOST) == 0) {
        log_info("listening on %s%s%s%s:%u%s", listener->owner->tcp_scheme, six ? "[" : "", host,
                 six ? "]" : "", listen_address_port(&address), origin);
    }
}

static opd_status hand_over(struct listener *listener, opd_error *error)
{
    struct listen_address address;
    int descriptor = -1;

    (void)uv_fileno(&listener->handle, &descriptor);
    if (!listener_address(&listener->stream, &address) || listen(descriptor, SOMAXCONN) != 0) {
        return system_failure(errno, error);
    }
    descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (descriptor < 0) {
        return system_failure(errno, error);
    }
    if (listener->owner->adopt(listener->owner->context, descriptor, &address, error)) {
        (void)close(descriptor);
        return error->status;
    }
    return OPD_OK;
}

/* For a socket that is bound. */
static opd_status start(struct listener *listener, opd_error *error)
{
    int result = listener->owner->adopt ? 0 : uv_listen(&listener->stream, SOMAXCONN, on_client);

    if (result != 0) {
        return system_failure(-result, error);
    }
    if (listener->owner->adopt && hand_over(listener, error)) {
        return error->status;
    }
    listener->started = true;
    announce(listener);
    return OPD_OK;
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
    const struct sockaddr_un *address = &listener->path;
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
    return start(listener, error);
}

static opd_status open_ipc(struct listeners *listeners, const char *path,
                           const struct listener_owner *owner, opd_error *error)
{
    if (claim_inherited(listeners, path, 0, owner)) {
        return OPD_OK;
    }
    struct listener *listener = listener_new(listeners, true, owner);
    char folder[sizeof listener->path.sun_path];
    size_t size = strlen(path);

    if (!listener) {
        return system_failure(ENOMEM, error);
    }
    if (listen_address_check_path(path, error)) {
        return error->status;
    }
    listener->path.sun_family = AF_UNIX;
    memcpy(listener->path.sun_path, path, size + 1);
    memcpy(folder, path, size + 1);

    /* Between bind() and listen(), a daemon that starts with this one would see a stale socket. */
    int lock = folder_lock(dirname(folder));
    opd_status status = clear_path(&listener->path, error);
    status = status ? status : bind_path(listener, error);
    if (lock >= 0) {
        (void)close(lock);
    }
    return status;
}

/* libuv keeps "address in use" to itself until it is next asked about the socket. */
static int bind_tcp(struct listener *listener, const struct addrinfo *address)
{
    struct listen_address bound;
    int result = uv_tcp_bind(&listener->tcp, address->ai_addr,
                             address->ai_family == AF_INET6 ? UV_TCP_IPV6ONLY : 0);

    return result ? result
                  : uv_tcp_getsockname(&listener->tcp, &bound.any, &(int){sizeof bound.storage});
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
static opd_status bind_all(struct listeners *listeners, const struct addrinfo *first,
                           const struct listener_owner *owner, opd_error *error)
{
    int outcome = UV_EADDRNOTAVAIL;

    for (const struct addrinfo *address = first; address; address = address->ai_next) {
        if (is_repeat(first, address)) {
            continue;
        }
        struct listener *listener = listener_new(listeners, false, owner);
        int result = listener ? bind_tcp(listener, address) : UV_ENOMEM;
        if (result != 0 && result != UV_EADDRNOTAVAIL && result != UV_EAFNOSUPPORT) {
            return system_failure(-result, error);
        }
        if (result == 0 && start(listener, error)) {
            return error->status;
        }
        outcome = result == 0 ? 0 : outcome;
    }
    return outcome == 0 ? OPD_OK : system_failure(-outcome, error);
}

static opd_status open_tcp(struct listeners *listeners, const char *place,
                           const struct listener_owner *owner, opd_error *error)
{
    struct addrinfo *addresses;
    struct listen_address first = {0};

    if (listen_address_resolve(listeners->config, place, &addresses, error)) {
        return error->status;
    }
    memcpy(&first.storage, addresses->ai_addr, addresses->ai_addrlen);
    opd_status status = claim_inherited(listeners, NULL, listen_address_port(&first), owner)
                            ? OPD_OK
                            : bind_all(listeners, addresses, owner, error);
    freeaddrinfo(addresses);
    return status;
}

opd_status listener_open(struct listeners *listeners, const char *url,
                         const struct listener_owner *owner, opd_error *error)
{
    opd_status status;

    if (strncmp(url, IPC, strlen(IPC)) == 0) {
        status = open_ipc(listeners, url + strlen(IPC), owner, error);
    } else if (strncmp(url, TCP, strlen(TCP)) == 0) {
        status = open_tcp(listeners, url + strlen(TCP), owner, error);
    } else {
        status = listen_address_check_url(listeners->config, url, error);
    }
    return status == OPD_OK ? OPD_OK : error_prefix(error, "cannot listen on %s: ", url);
}

opd_status listener_open_tcp(struct listeners *listeners, const char *place,
                             const struct listener_owner *owner, opd_error *error)
{
    if (open_tcp(listeners, place, owner, error)) {
        return error_prefix(error, "cannot listen on %s%s: ", owner->tcp_scheme, place);
    }
    return OPD_OK;
}

opd_status listener_inherit(struct listeners *listeners, int descriptor, opd_error *error)
{
    struct listen_address address = {.size = sizeof address.storage};

    if (getsockname(descriptor, &address.any, &address.size) != 0) {
        return system_failure(errno, error);
    }
    if (access_check_address(listeners->config, &address.any, error)) {
        return error->status;
    }
    bool ipc = address.any.sa_family == AF_UNIX;
    struct listener *listener = listener_new(listeners, ipc, NULL);
    if (!listener) {
        return system_failure(ENOMEM, error);
    }
    listener->inherited = true;
    int result =
        ipc ? uv_pipe_open(&listener->pipe, descriptor) : uv_tcp_open(&listener->tcp, descriptor);
    return result == 0 ? OPD_OK : system_failure(-result, error);
}

bool listeners_claim_rest(struct listeners *listeners, const struct listener_owner *owner)
{
    bool any = false;

    FOR_EACH_IN_LIST (listener, &listeners->all, link) {
        listener->owner = listener->owner ? listener->owner : owner;
        any |= listener->inherited;
    }
    return any;
}

void listeners_start_inherited(struct listeners *listeners)
{
    opd_error error;

    FOR_EACH_IN_LIST (listener, &listeners->all, link) {
        if (listener->inherited && !listener->started && start(listener, &error)) {
            log_error("cannot listen on a socket from systemd: %s", error.message);
            listeners->failed = true;
            return;
        }
    }
}

bool listeners_find(const struct listeners *listeners, const struct listener_owner *owner,
                    struct listen_address *address)
{
    const struct listener *first = NULL;

    FOR_EACH_IN_LIST (listener, &listeners->all, link) {
        first = listener->owner == owner ? listener : first;
    }
    return first && listener_address(&first->stream, address);
}

static void on_closed(uv_handle_t *handle)
{
    free(handle);
}

void listeners_close(struct listeners *listeners)
{
    FOR_EACH_IN_LIST (listener, &listeners->all, link) {
        struct stat file;

        LIST_REMOVE(listener, link);
        if (S_ISSOCK(listener->file.st_mode) && lstat(listener->path.sun_path, &file) == 0 &&
            file.st_dev == listener->file.st_dev && file.st_ino == listener->file.st_ino) {
            (void)unlink(listener->path.sun_path);
        }
        uv_close(&listener->handle, on_closed);
    }
}
