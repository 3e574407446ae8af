#include "daemon/server/http/http.h"

#include <errno.h>
#include <jansson.h>
#include <poll.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/http/exchange.h"
#include "daemon/server/http/identity.h"
#include "daemon/server/server.h"

enum {
    CONNECTION_MEMORY = 128 << 10, /* holds the headers; half of it is the longest read */
    /* A client that has just connected, or just got an answer, may be about to send a request. */
    LINGER_MS = 500,
    EAGER_RUNS = 4, /* after a sign of progress */
    HANDSHAKE_REST_MS = 20,
};

static void run(struct http *http);

static void on_soon(uv_idle_t *idle)
{
    run(idle->data);
}

static void on_later(uv_timer_t *timer)
{
    run(timer->data);
}

static void on_ready(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    ((struct http *)poll->data)->quiet_runs = 0;
    run(poll->data);
}

void http_wake(struct http *http)
{
    if (http->daemon) {
        http->quiet_runs = 0;
        (void)uv_idle_start(&http->soon, on_soon);
    }
}

/* libmicrohttpd asks to run again at once for as long as a TLS handshake waits for its client. That
 * is not worth a core, since the client's bytes wake the loop anyway. */
static bool only_handshakes_wait(const struct http *http)
{
    bool found = false;

    for (const struct peer *peer = LIST_FIRST(&http->peers); peer; peer = LIST_NEXT(peer, link)) {
        struct pollfd output = {.fd = peer->descriptor, .events = POLLOUT};

        if (peer->stage == PEER_READING && poll(&output, 1, 0) > 0) {
            return false;
        }
        found |= peer->stage == PEER_NEW;
    }
    return found;
}

/* One run reads or writes once for each client, so a big transfer does not hold the loop. */
static void run(struct http *http)
{
    MHD_UNSIGNED_LONG_LONG wait_ms = 0;

    (void)uv_idle_stop(&http->soon);
    (void)MHD_run(http->daemon);
    if (MHD_get_timeout(http->daemon, &wait_ms) != MHD_YES) {
        (void)uv_timer_stop(&http->later);
    } else if (wait_ms > 0) {
        (void)uv_timer_start(&http->later, on_later, wait_ms, 0);
    } else if (!http->identity || http->quiet_runs++ < EAGER_RUNS) {
        (void)uv_idle_start(&http->soon, on_soon);
    } else if (only_handshakes_wait(http)) {
        (void)uv_timer_start(&http->later, on_later, HANDSHAKE_REST_MS, 0);
    } else {
        http_wake(http);
    }
}

__attribute__((format(printf, 2, 0))) static void on_log(void *unused, const char *format,
                                                         va_list arguments)
{
    char line[512];

    (void)unused;
    if (log_enabled(OPD_LOG_DEBUG)) {
        (void)vsnprintf(line, sizeof line, format, arguments);
        log_debug("libmicrohttpd: %.*s", (int)strcspn(line, "\n"), line);
    }
}

/* A NUL would cut the path short, and make it another route than the one that a proxy saw. */
static size_t on_unescape(void *unused, struct MHD_Connection *connection, char *text)
{
    (void)unused;
    (void)connection;
    return strstr(text, "%00") ? strlen(text) : MHD_http_unescape(text);
}

static struct MHD_Daemon *daemon_new(struct server *server)
{
    bool tls = server->http.identity != NULL;
    unsigned flags = MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME |
                     MHD_USE_ERROR_LOG | (tls ? MHD_USE_TLS : 0);

    /* clang-format off */
    return MHD_start_daemon(flags, 0, NULL, NULL, exchange_on_request, NULL,
                            MHD_OPTION_EXTERNAL_LOGGER, on_log, NULL,
                            MHD_OPTION_NOTIFY_CONNECTION, peer_on_connection, server,
                            MHD_OPTION_URI_LOG_CALLBACK, peer_on_request_line, NULL,
                            MHD_OPTION_UNESCAPE_CALLBACK, on_unescape, NULL,
                            MHD_OPTION_NOTIFY_COMPLETED, exchange_on_completed, NULL,
                            MHD_OPTION_CONNECTION_LIMIT, UINT_MAX, /* peer_accept() has it */
                            MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_MEMORY,
                            MHD_OPTION_SIGPIPE_HANDLED_BY_APP, 1,
                            tls ? MHD_OPTION_HTTPS_CERT_CALLBACK : MHD_OPTION_END,
                                identity_on_fallback,
                            MHD_OPTION_HTTPS_PRIORITIES, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1",
                            MHD_OPTION_END);
    /* clang-format on */
}

opd_status http_start(struct server *server, opd_error *error)
{
    struct http *http = &server->http;

    if (identity_load(&http->identity, server->config, error) != OPD_OK) {
        return error->status;
    }
    http->daemon = daemon_new(server);
    if (!http->daemon) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot start libmicrohttpd: %s", strerror(errno));
    }
    int epoll = MHD_get_daemon_info(http->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    int result = uv_poll_init(&server->loop, &http->poll, epoll);
    if (result != 0) {
        MHD_stop_daemon(http->daemon);
        http->daemon = NULL;
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot serve HTTP: %s", uv_strerror(result));
    }
    (void)uv_idle_init(&server->loop, &http->soon);
    (void)uv_timer_init(&server->loop, &http->later);
    (void)uv_timer_init(&server->loop, &http->linger);
    http->poll.data = http;
    http->soon.data = http;
    http->later.data = http;
    http->linger.data = http;
    (void)uv_poll_start(&http->poll, UV_READABLE, on_ready);
    json_object_seed(0); /* before the pool's threads race to do it */
    http->front_end = (struct front_end){
        .tcp_scheme = http->identity ? "https://" : "http://",
        .accept = peer_accept,
    };
    return OPD_OK;
}

void http_reload(struct server *server)
{
    opd_error error;

    if (server->http.daemon && identity_load(&server->http.identity, server->config, &error)) {
        log_error("%s; the certificate stays as it was", error.message);
    }
}

bool http_is_idle(struct http *http)
{
    uint64_t until_ms = 0;

    for (struct peer *peer = LIST_FIRST(&http->peers); peer; peer = LIST_NEXT(peer, link)) {
        if (peer_is_busy(peer)) {
            return false;
        }
        until_ms = size_max(until_ms, peer->idle_since_ms + LINGER_MS);
    }
    if (until_ms == 0 || until_ms <= uv_now(http->linger.loop)) {
        return true;
    }
    (void)uv_timer_start(&http->linger, on_later, until_ms - uv_now(http->linger.loop), 0);
    return false;
}

void http_close(struct http *http, const opd_error *error)
{
    struct MHD_Daemon *daemon = http->daemon;

    identity_release(http->identity);
    http->identity = NULL;
    if (!daemon) {
        return;
    }
    http->daemon = NULL;
    uv_close((uv_handle_t *)&http->poll, NULL);
    uv_close((uv_handle_t *)&http->soon, NULL);
    uv_close((uv_handle_t *)&http->later, NULL);
    uv_close((uv_handle_t *)&http->linger, NULL);
    for (struct peer *peer = LIST_FIRST(&http->peers); peer; peer = LIST_NEXT(peer, link)) {
        caller_fail(&peer->caller, error);
        peer_resume(peer); /* libmicrohttpd aborts if it is stopped with one suspended */
    }
    /* To queue each answer, to write its headers, and to write its body. */
    for (int turn = 0; turn < 3; turn++) {
        (void)MHD_run(daemon);
    }
    MHD_stop_daemon(daemon);
}
