/* The daemon. All of it runs on one thread, in one libuv loop.
 *
 *     listener -> connection -> call -> methods -> batcher -> supervisor, job -> link -> opd-worker
 *
 * Callbacks only record what happened. Work is handed out in one place, just before the loop
 * sleeps, so requests that arrive together share a batch without waiting for it. */
#ifndef SERVER_SERVER_H
#define SERVER_SERVER_H

#include <uv.h>

#include "daemon/server/alarm.h"
#include "daemon/server/calls/region.h"
#include "daemon/server/calls/sweeper.h"
#include "daemon/server/clients/access.h"
#include "daemon/server/clients/connection.h"
#include "daemon/server/clients/listener.h"
#include "daemon/server/clients/seats.h"
#include "daemon/server/config/config.h"
#include "daemon/server/http/http.h"
#include "daemon/server/models/lifecycle.h"
#include "daemon/server/models/models.h"
#include "daemon/server/models/state.h"
#include "daemon/server/service.h"
#include "daemon/server/workers/supervisor.h"

enum server_phase {
    SERVER_SERVING,
    SERVER_DRAINING, /* takes no more work, and finishes what it took */
    SERVER_CLOSING,
};

struct server {
    const struct config *config;
    uv_loop_t loop;
    enum server_phase phase;
    bool leaving; /* it was told to stop, and is not ready even while it still serves */
    bool failed;
    int64_t started_ns;

    struct service service;
    struct access access;
    struct state state;
    struct region requests;
    struct region replies;
    struct listeners listeners;
    struct seats seats;
    struct connections connections;
    struct http http;
    size_t open_calls; /* submitted and not answered */
    struct batcher batcher;
    struct models models;
    struct lifecycle lifecycle;
    struct lane operators; /* of run_op */
    struct supervisor supervisor;

    uv_prepare_t before_sleep;
    struct alarm batch_delay;
    struct sweeper sweeper;
    uv_timer_t stop;
    uv_signal_t signals[3];
};

/* Serves until SIGTERM or SIGINT. False, with the cause in the log, if it could not. */
bool server_run(const struct config *config);

/* Stops without finishing work, as a failure. The caller has logged the cause. */
void server_abort(struct server *server);

/* The budget for requests and replies. */
size_t server_memory_left(const struct server *server);
opd_status server_memory_refusal(const struct server *server, opd_error *error);

#endif
