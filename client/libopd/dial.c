#include "client/libopd/dial.h"

#include "proto/util/text.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

enum {
    SCHEME_SIZE = sizeof "ipc://" - 1,
    KEEPALIVE_IDLE_S = 30,
    KEEPALIVE_INTERVAL_S = 10,
    KEEPALIVE_PROBES = 3,
};

/* getaddrinfo() blocks and cannot be cancelled, so a name gets a thread, which may outlive the
 * dial. Whichever of the two lets go last frees this. */
struct lookup {
    atomic_int references;
    atomic_int result; /* storing it publishes `addresses` */
    struct addrinfo *addresses;
    struct client_endpoint endpoint;
    int wake_fd; /* the thread's copy of the eventfd that the dial watches */
};

static bool copy_text(char *to, size_t capacity, const char *text, size_t size)
{
    if (size == 0 || size >= capacity) {
        return false;
    }
    memcpy(to, text, size);
    to[size] = '\0';
    return true;
}

static bool parse_host_and_port(struct client_endpoint *endpoint, const char *text)
{
    const char *colon = strrchr(text, ':');

    if (!colon || !copy_text(endpoint->port, sizeof endpoint->port, colon + 1, strlen(colon + 1)) ||
        endpoint->port[strspn(endpoint->port, "0123456789")] != '\0') {
        return false;
    }
    long port = strtol(endpoint->port, NULL, 10);
    size_t size = (size_t)(colon - text);
    size_t bracket = text[0] == '[' && colon[-1] == ']';
    return port >= 1 && port <= UINT16_MAX &&
           copy_text(endpoint->host, sizeof endpoint->host, text + bracket, size - 2 * bracket) &&
           !strpbrk(endpoint->host, bracket ? "/[]" : "/[]:");
}

opd_status endpoint_parse(struct client_endpoint *endpoint, const char *url, opd_error *error)
{
    struct sockaddr_un *path = &endpoint->path;

    *endpoint = (struct client_endpoint){
        .url = url,
        .ipc = strncmp(url, "ipc://", SCHEME_SIZE) == 0,
        .path.sun_family = AF_UNIX,
    };
    if (endpoint->ipc ? copy_text(path->sun_path, sizeof path->sun_path, url + SCHEME_SIZE,
                                  strlen(url + SCHEME_SIZE))
                      : strncmp(url, "tcp://", SCHEME_SIZE) == 0 &&
                            parse_host_and_port(endpoint, url + SCHEME_SIZE)) {
        return OPD_OK;
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                    "\"%s\" is no usable URL; expected ipc://PATH, with a path of at most 107 "
                    "bytes, or tcp://HOST:PORT%s",
                    url, strncmp(url, "tls", 3) == 0 ? ", which may be that of a TLS tunnel" : "");
}

/* Names the group of the socket, or of the folder that hides it, if that group would be let in. */
static void append_group_hint(struct sockaddr_un address, opd_error *error)
{
    char *path = address.sun_path;
    struct stat status;
    struct group entry;
    struct group *group = NULL;
    char text[4096];

    while (stat(path, &status) != 0) {
        char *slash = strrchr(path, '/');

        if (!slash) {
            return;
        }
        *slash = '\0';
    }
    if (!(status.st_mode & (S_ISDIR(status.st_mode) ? S_IXGRP : S_IWGRP))) {
        error_append(error, "; %s is open only to its owner", path);
    } else if (getgrgid_r(status.st_gid, &entry, text, sizeof text, &group) == 0 && group) {
        error_append(error, "; this user must be in the group %s", group->gr_name);
    } else {
        error_append(error, "; this user must be in the group %u", (unsigned)status.st_gid);
    }
}

static opd_status cannot_connect(const struct client_endpoint *endpoint, int code, opd_error *error)
{
    opd_status status = code == EACCES || code == EPERM ? OPD_PERMISSION_DENIED : OPD_UNAVAILABLE;

    if (code == ECONNREFUSED || code == ENOENT) {
        return OPD_FAIL(error, status, "no daemon is listening at %s", endpoint->url);
    }
    opd_error_set(error, status, "cannot connect to %s: %s", endpoint->url, strerror(code));
    if (code == EACCES && endpoint->ipc) {
        append_group_hint(endpoint->path, error);
    }
    return status;
}

static void lookup_run(struct lookup *lookup, int flags)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV | flags};

    atomic_store(&lookup->result, getaddrinfo(lookup->endpoint.host, lookup->endpoint.port, &hints,
                                              &lookup->addresses));
}

static void lookup_release(struct lookup *lookup)
{
    if (lookup && atomic_fetch_sub(&lookup->references, 1) == 1) {
        if (atomic_load(&lookup->result) == 0) {
            freeaddrinfo(lookup->addresses);
        }
        free(lookup);
    }
}

static void *lookup_thread(void *context)
{
    struct lookup *lookup = context;

    lookup_run(lookup, 0);
    (void)eventfd_write(lookup->wake_fd, 1);
    (void)close(lookup->wake_fd);
    lookup_release(lookup);
    return NULL;
}

/* Returns 0 or an errno. */
static int lookup_start(struct lookup *lookup, struct watch *watch)
{
    pthread_t thread;
    sigset_t all;
    sigset_t before;

    watch->fd = eventfd(0, EFD_CLOEXEC);
    if (watch->fd < 0 || !watch_for(watch, EPOLLIN)) {
        return errno;
    }
    lookup->wake_fd = fcntl(watch->fd, F_DUPFD_CLOEXEC, 0);
    if (lookup->wake_fd < 0) {
        return errno;
    }
    atomic_store(&lookup->references, 2);
    (void)sigfillset(&all); /* the program's signals are not for this thread */
    (void)pthread_sigmask(SIG_SETMASK, &all, &before);
    int code = pthread_create(&thread, NULL, lookup_thread, lookup);
    (void)pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code == 0) {
        (void)pthread_detach(thread);
    } else {
        atomic_store(&lookup->references, 1);
        (void)close(lookup->wake_fd);
    }
    return code;
}

static void set_option(int fd, int level, int name, int value)
{
    (void)setsockopt(fd, level, name, &value, sizeof value);
}

/* Returns 0 if connected, EINPROGRESS, or another errno. */
static int start_connecting(struct watch *watch, const struct sockaddr *address, socklen_t size)
{
    watch_close(watch);
    watch->fd = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (watch->fd < 0) {
        return errno;
    }
    if (address->sa_family != AF_UNIX) {
        set_option(watch->fd, IPPROTO_TCP, TCP_NODELAY, 1);
        set_option(watch->fd, SOL_SOCKET, SO_KEEPALIVE, 1);
        set_option(watch->fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_S);
        set_option(watch->fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_S);
        set_option(watch->fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
    }
    int code = connect(watch->fd, address, size) == 0 ? 0 : errno;
    return code == EINPROGRESS && !watch_for(watch, EPOLLOUT) ? errno : code;
}

/* `code` is why the last address failed. */
static opd_status try_addresses(struct client_dial *dial, const struct addrinfo *first, int code,
                                struct watch *watch, opd_error *error)
{
    for (dial->trying = first; dial->trying; dial->trying = dial->trying->ai_next) {
        code = start_connecting(watch, dial->trying->ai_addr, dial->trying->ai_addrlen);
        if (code == 0 || code == EINPROGRESS) {
            dial->connected = code == 0;
            return OPD_OK;
        }
    }
    return cannot_connect(&dial->lookup->endpoint, code, error);
}

static opd_status take_addresses(struct client_dial *dial, struct watch *watch, opd_error *error)
{
    const struct lookup *lookup = dial->lookup;
    int result = atomic_load(&lookup->result);

    if (result != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot connect to %s: %s", lookup->endpoint.url,
                        gai_strerror(result));
    }
    return try_addresses(dial, lookup->addresses, EADDRNOTAVAIL, watch, error);
}

static opd_status find_addresses(struct client_dial *dial, const struct client_endpoint *endpoint,
                                 struct watch *watch, opd_error *error)
{
    dial->lookup = malloc(sizeof *dial->lookup);
    if (!dial->lookup) {
        return cannot_connect(endpoint, ENOMEM, error);
    }
    *dial->lookup = (struct lookup){.references = 1, .endpoint = *endpoint};
    lookup_run(dial->lookup, AI_NUMERICHOST);
    if (atomic_load(&dial->lookup->result) == 0) {
        return take_addresses(dial, watch, error);
    }
    int code = lookup_start(dial->lookup, watch);
    return code == 0 ? OPD_OK : cannot_connect(endpoint, code, error);
}

opd_status dial_advance(struct client_dial *dial, const struct client_endpoint *endpoint,
                        struct watch *watch, opd_error *error)
{
    int code = 0;
    socklen_t size = sizeof code;

    if (endpoint->ipc) {
        code = start_connecting(watch, (const void *)&endpoint->path, sizeof endpoint->path);
        dial->connected = code == 0;
        return dial->connected ? OPD_OK : cannot_connect(endpoint, code, error);
    }
    if (!dial->lookup) {
        return find_addresses(dial, endpoint, watch, error);
    }
    if (!dial->trying) {
        return take_addresses(dial, watch, error);
    }
    if (getsockopt(watch->fd, SOL_SOCKET, SO_ERROR, &code, &size) != 0) {
        code = errno;
    }
    dial->connected = code == 0;
    return dial->connected ? OPD_OK
                           : try_addresses(dial, dial->trying->ai_next, code, watch, error);
}

void dial_fini(struct client_dial *dial)
{
    lookup_release(dial->lookup);
}
