#include "daemon/relay/session.h"

#include <inttypes.h>
#include <stdlib.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"

enum {
    LEAVE_MS = 10000,
    EXIT_MS = 2000,
    MOST_TIMEOUT_MS = 86400000,
    MOST_WAITING_OFFERS = 8,
};

struct waiting_offer {
    struct waiting_offer *next;
    size_t size;
    char bytes[];
};

bool relay_session_is_active(const struct relay_session *session)
{
    return session->pair || session->worker || session->download;
}

static void report_if_ended(struct relay_session *session)
{
    if (!relay_session_is_active(session)) {
        (void)uv_timer_stop(&session->deadline);
        session->ended(session->context);
    }
}

static void send_failure(struct relay_session *session, const char *type, int64_t id,
                         const opd_error *error)
{
    struct pack pack;

    message_begin(&pack, type, id);
    message_put_failure(&pack, error);
    pack_end(&pack);
    pair_send(session->pair, &pack);
}

/* From the worker. */

static void on_worker_message(void *context, const struct link_message *message)
{
    struct relay_session *session = context;

    if (session->pair) {
        pair_send_bytes(session->pair, message->data, message->size);
    }
}

static void report_end(struct relay_session *session, const struct link_end *end)
{
    opd_error complaint;
    struct pack pack;

    opd_error_set(&complaint, OPD_UNAVAILABLE, "%s", end->complaint ? end->complaint : "");
    if (!end->complaint) {
        log_error("the worker process ended with %s", end->how);
    } else if (strcmp(complaint.message, session->complaint.message) != 0) {
        log_error("the worker process cannot start: %s", end->complaint); /* once for all tries */
    }
    session->complaint = complaint;
    message_begin(&pack, "ended", 0);
    pack_int(&pack, "exit_status", end->exit_status);
    pack_int(&pack, "signal", end->signal);
    pack_string(&pack, "complaint", end->complaint);
    pack_end(&pack);
    pair_send(session->pair, &pack);
}

static void on_worker_ended(void *context, const struct link_end *end)
{
    struct relay_session *session = context;

    session->worker = NULL;
    if (session->pair) {
        report_end(session, end);
    }
    /* If opd has merely left, the plugin is not at fault. */
    if (end->plugin && (session->pair || clock_ns() >= session->hung_ns)) {
        (void)quarantine_add(&session->quarantine, end->plugin,
                             session->pair ? "it died" : "it hung");
    }
    report_if_ended(session);
}

/* From opd. */

static void refuse_load(struct relay_session *session, int64_t id, const opd_error *error)
{
    log_warning("cannot take a model: %s", error->message);
    send_failure(session, NULL, id, error);
}

static void take_offer(struct relay_session *session, const struct link_message *offer);

/* Drops them all once opd or the worker is gone. */
static void take_waiting_offers(struct relay_session *session)
{
    struct link_message offer;
    opd_error error;

    while (session->offers && !session->download) {
        struct waiting_offer *waiting = session->offers;

        session->offers = waiting->next;
        if (!message_parse(&offer, waiting->bytes, waiting->size, &error) && session->pair &&
            session->worker) {
            take_offer(session, &offer);
        }
        message_fini(&offer);
        free(waiting);
    }
}

static bool defer_offer(struct relay_session *session, const struct link_message *offer)
{
    struct waiting_offer **link = &session->offers;
    size_t count = 0;

    for (; *link; link = &(*link)->next) {
        count++;
    }
    *link = count < MOST_WAITING_OFFERS ? malloc(sizeof **link + offer->size) : NULL;
    if (*link) {
        **link = (struct waiting_offer){.size = offer->size};
        memcpy((*link)->bytes, offer->data, offer->size);
    }
    return *link != NULL;
}

static void on_downloaded(void *context, int64_t id, struct pack *load, const opd_error *error)
{
    struct relay_session *session = context;

    session->download = NULL;
    if (session->pair && error->status) {
        refuse_load(session, id, error);
    } else if (session->pair && session->worker) {
        link_send(session->worker, load);
    }
    take_waiting_offers(session);
    report_if_ended(session);
}

static void take_offer(struct relay_session *session, const struct link_message *offer)
{
    opd_error error;

    if (session->download && defer_offer(session, offer)) {
        return;
    }
    if (session->download) {
        opd_error_set(&error, OPD_OVERLOADED, "the remote worker is receiving another model");
    } else {
        session->download =
            model_download_start(session->deadline.loop, session->store, session->pair, offer,
                                 on_downloaded, session, &error);
        if (session->download) {
            return;
        }
    }
    refuse_load(session, message_count(offer, "id"), &error);
}

static opd_status on_message(void *context, const struct link_message *message, opd_error *error)
{
    struct relay_session *session = context;

    if (model_download_expects(session->download, message)) {
        return model_download_take(session->download, message, error);
    }
    /* It could name any file of this machine. */
    if (message_is(message, "load")) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it sent a load without offering the model");
    }
    if (session->worker && message_is(message, "offer")) {
        take_offer(session, message);
    } else if (session->worker) {
        pair_send_bytes(session->worker->pair, message->data, message->size);
    }
    return OPD_OK;
}

static void on_exit_overdue(uv_timer_t *deadline)
{
    struct relay_session *session = deadline->data;

    if (session->worker) {
        link_kill(session->worker);
    }
}

static void on_lost(void *context, enum pair_stage stage, const opd_error *error)
{
    struct relay_session *session = context;

    (void)stage;
    log_info("parted from the opd at %s: %s", session->peer, error->message);
    pair_close(session->pair);
    session->pair = NULL;
    if (session->download) {
        model_download_cancel(session->download);
    }
    if (session->worker) {
        link_stop(session->worker);
    }
    (void)uv_timer_start(&session->deadline, on_exit_overdue, EXIT_MS, 0);
    report_if_ended(session);
}

static void on_leave_overdue(uv_timer_t *deadline)
{
    struct relay_session *session = deadline->data;

    pair_fail(session->pair, OPD_UNAVAILABLE, "the job in hand took too long to finish");
}

void relay_session_leave(struct relay_session *session)
{
    struct pack pack;

    if (session->pair && !uv_is_active((uv_handle_t *)&session->deadline)) {
        message_begin(&pack, "leaving", 0);
        pack_end(&pack);
        pair_send(session->pair, &pack);
        (void)uv_timer_start(&session->deadline, on_leave_overdue, LEAVE_MS, 0);
    }
}

/* Of two equal flags the later counts, so the user's override opd's limit. */
static opd_status start_worker(struct relay_session *session, unsigned id,
                               int64_t max_request_bytes, opd_error *error)
{
    static const struct link_events events = {on_worker_message, on_worker_ended};
    char limit[24];
    const char *before[] = {session->words[0], "--max-request-bytes", limit};
    const char *after[] = {"--state-dir", session->store->state_folder, NULL};
    size_t count = 0;

    while (session->words[1 + count]) {
        count++;
    }
    const char **words = malloc(sizeof before + count * sizeof *words + sizeof after);
    if (!words) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "out of memory");
    }
    (void)snprintf(limit, sizeof limit, "%" PRId64, max_request_bytes);
    void *end = mempcpy(words, before, sizeof before);
    end = mempcpy(end, session->words + 1, count * sizeof *words);
    memcpy(end, after, sizeof after);

    struct local_link_options options = {.program = session->program,
                                         .words = words,
                                         .id = id,
                                         .retry = session->complaint.message[0] != '\0',
                                         .quarantine = &session->quarantine,
                                         .socket_folder = session->store->folder,
                                         .socket_folder_descriptor = session->store->descriptor};
    session->worker = local_link_start(session->deadline.loop, &options, &events, session, error);
    free(words);
    return session->worker ? OPD_OK : error->status;
}

static opd_status take_greeting(struct relay_session *session, const struct link_message *greeting,
                                opd_error *error)
{
    int64_t id = message_count(greeting, "worker");
    int64_t timeout_ms = message_count(greeting, "timeout_ms");
    size_t start_timeout_ms = (size_t)message_count(greeting, "start_timeout_ms");
    int64_t max_request_bytes = message_count(greeting, "max_request_bytes");

    if (message_check_greeting(greeting, "opd", "this worker", error)) {
        return error->status;
    }
    if (id < 0 || id > INT32_MAX || max_request_bytes < 0 || timeout_ms <= 0 ||
        timeout_ms > MOST_TIMEOUT_MS) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "opd's greeting is malformed");
    }
    pair_set_timeout(session->pair, timeout_ms);
    session->hung_ns =
        clock_ns() + (int64_t)size_min(start_timeout_ms, MOST_TIMEOUT_MS) * NS_PER_MS / 2;
    return start_worker(session, (unsigned)id, max_request_bytes, error);
}

void relay_session_start(struct relay_session *session, struct pair *pair, const char *peer,
                         const struct link_message *greeting)
{
    static const struct pair_events events = {.message = on_message, .lost = on_lost};
    struct pack pack;
    opd_error error;

    session->pair = pair;
    (void)snprintf(session->peer, sizeof session->peer, "%s", peer);
    pair_set_events(pair, &events, session);
    message_begin_greeting(&pack);
    pack_end(&pack);
    pair_send(pair, &pack);
    if (take_greeting(session, greeting, &error)) {
        /* opd hangs up. Doing so first could lose what has not been sent yet. */
        log_warning("cannot serve the opd at %s: %s", peer, error.message);
        send_failure(session, "ended", 0, &error);
    } else {
        log_info("serving the opd at %s with process %d", peer, session->worker->pid);
        pair_couple(pair, session->worker->pair);
    }
}
