/* The loop only puts letters into mailboxes and takes them out. Three threads do whatever can wait:
 * the keeper connects, receives, and outlives the others; the sender sends jobs and all that is
 * small; the courier sends models. They touch the shared memory only inside the slots of the job
 * in hand, and have all ended before `ended` is reported. */
#include "daemon/server/workers/remote_link.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/remote/cargo.h"
#include "daemon/remote/dial.h"
#include "daemon/server/server.h"
#include "daemon/server/workers/courier.h"
#include "proto/text.h"

enum {
    ANSWERS_AHEAD = 4 /* of the loop; more wait in the network */
};

struct remote_link {
    struct link link;
    struct dial dial;
    struct span requests;
    struct span replies;
    uv_async_t wake;
    pthread_t keeper;
    atomic_bool parting; /* the loop wants no more of it */
    atomic_bool finished;

    struct trunk trunk;
    struct courier courier;
    struct mailbox outgoing;
    struct mailbox asked; /* messages that may be answered now */
    atomic_bool running;  /* a job is on its way, or among those */
    struct mailbox answers;

    /* The keeper's, until it has finished. */
    struct letter *answer; /* waits for its replies */
    struct cargo cargo;
    bool leaving;
    bool killed;
    enum link_cause cause;
    opd_error how;
};

/* The job's answer is believed only once its requests have been read out, since it frees them. */
static bool send_job(struct remote_link *link, struct letter *job)
{
    struct letter *frame = letter_from_bytes(job->body, job->size);
    struct cargo cargo;
    opd_error error;
    bool sent = !cargo_of_requests(&cargo, job, link->requests, &error);

    link->running = true;
    while (sent && cargo.left > 0) {
        sent = trunk_send(&link->trunk, frame);
        frame = cargo_read(&cargo);
    }
    cargo_fini(&cargo);
    if (!mailbox_put(&link->asked, job, false) || !sent) {
        letter_free(frame);
        return false;
    }
    return trunk_send(&link->trunk, frame);
}

static bool send_letter(struct remote_link *link, struct letter *letter)
{
    opd_error error;

    if (letter_parse(letter, &error)) {
        letter_free(letter);
        return false;
    }
    if (letter_is(letter, "job")) {
        return send_job(link, letter);
    }
    struct letter *copy = letter_from_bytes(letter->body, letter->size);
    bool is_load = letter_is(letter, "load");
    if (!mailbox_put(&link->asked, letter, false) || letter_parse(copy, &error)) {
        letter_free(copy);
        return false;
    }
    return is_load ? mailbox_put(&link->courier.loads, copy, false)
                   : trunk_send(&link->trunk, copy);
}

static void *send_all(void *argument)
{
    struct remote_link *link = argument;
    struct letter *letter;

    do {
        letter = mailbox_take(&link->outgoing, true);
    } while (letter && send_letter(link, letter));
    trunk_cut(&link->trunk);
    return NULL;
}

static void pass_answer(struct remote_link *link, struct letter *answer)
{
    (void)mailbox_put(&link->answers, answer, true);
    (void)uv_async_send(&link->wake);
}

/* On the courier's thread. */
static void on_refusal(void *context, struct letter *answer)
{
    struct remote_link *link = context;

    letter_free(mailbox_claim(&link->asked, letter_count(answer, "id")));
    pass_answer(link, answer);
}

static opd_status take_end(struct remote_link *link, const struct letter *letter, opd_error *error)
{
    int64_t signal = letter_count(letter, "signal");
    int64_t exit_status = letter_count(letter, "exit_status");

    if (letter_failure(letter, error)) {
        return error_prefix(error, "it gave up: ");
    }
    if (signal == SIGKILL || signal == SIGTERM) {
        link->killed = !link->leaving;
        return OPD_FAIL(error, OPD_UNAVAILABLE, "its process was killed by signal %" PRId64,
                        signal);
    }
    link->cause = signal > 0 ? LINK_CRASHED : LINK_EXITED;
    const char *complaint = unpack_string(letter_field(letter, "complaint"), letter->unpacked.zone);
    if (complaint) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the complaint: %s", complaint);
    }
    if (signal <= 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "exit status %" PRId64, exit_status);
    }
    return OPD_FAIL(error, OPD_UNAVAILABLE, "signal %" PRId64 " (%s)", signal,
                    strsignal(signal < NSIG ? (int)signal : 0));
}

/* An answer out of turn could free slots that are in use, or pass off stale memory as replies. */
static opd_status take_answer(struct remote_link *link, struct letter *answer, opd_error *error)
{
    struct letter *asked = mailbox_claim(&link->asked, letter_count(answer, "id"));
    opd_status status = OPD_OK;

    if (asked && !letter_is(asked, "job")) {
        pass_answer(link, answer);
    } else if (asked && !link->answer) {
        link->answer = answer;
        status = cargo_of_replies(&link->cargo, asked, answer, link->replies, error);
    } else {
        letter_free(answer);
        status = OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it answered what was not asked");
    }
    letter_free(asked);
    return status;
}

/* Takes over the letter. */
static opd_status take(struct remote_link *link, struct letter *letter, opd_error *error)
{
    opd_status status = OPD_OK;

    if (letter->kind == FRAME_CARGO) {
        status = cargo_write(&link->cargo, letter, error);
    } else if (letter->kind == FRAME_MESSAGE && !letter_field(letter, "type")) {
        return take_answer(link, letter, error);
    } else if (letter_is(letter, "want") || letter_is(letter, "stored")) {
        return mailbox_put(&link->courier.news, letter, false)
                   ? OPD_OK
                   : OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it spoke of a model out of turn");
    } else if (letter_is(letter, "progress")) {
        pass_answer(link, letter);
        return OPD_OK;
    } else if (letter_is(letter, "leaving")) {
        link->leaving = true;
    } else if (letter_is(letter, "ended")) {
        status = take_end(link, letter, error);
    } else {
        status = OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it sent a message of no known type");
    }
    letter_free(letter);
    return status;
}

static opd_status receive_all(struct remote_link *link, opd_error *error)
{
    while (!link->parting) {
        struct letter *letter;

        if (trunk_receive(&link->trunk, &letter, error) || (letter && take(link, letter, error))) {
            return error->status;
        }
        struct letter *answer = link->cargo.left == 0 ? link->answer : NULL;
        if (answer) {
            link->answer = NULL;
            link->running = false;
            cargo_fini(&link->cargo);
        }
        /* The last answer reaches the loop together with the end, so that no job follows it. */
        if (link->leaving && !link->running) {
            (void)mailbox_put(&link->answers, answer, true);
            return OPD_FAIL(error, OPD_UNAVAILABLE, "it was told to stop or reload");
        }
        if (answer) {
            pass_answer(link, answer);
        }
    }
    return OPD_FAIL(error, OPD_UNAVAILABLE, "opd hung up");
}

static void converse(struct remote_link *link, opd_error *error)
{
    pthread_t sender;
    pthread_t courier;
    bool has_sender = pthread_create(&sender, NULL, send_all, link) == 0;
    bool has_courier = pthread_create(&courier, NULL, courier_run, &link->courier) == 0;

    if (has_sender && has_courier) {
        (void)receive_all(link, error);
    } else {
        opd_error_set(error, OPD_UNAVAILABLE, "cannot start a thread");
    }
    trunk_close(&link->trunk);
    mailbox_close(&link->outgoing);
    courier_stop(&link->courier);
    if (has_sender) {
        (void)pthread_join(sender, NULL);
    }
    if (has_courier) {
        (void)pthread_join(courier, NULL);
    }
    trunk_fini(&link->trunk);
}

static void *keep(void *argument)
{
    struct remote_link *link = argument;
    bool reached = !dial_worker(&link->dial, &link->trunk, &link->how);

    if (reached) {
        converse(link, &link->how);
    }
    if (link->cause == LINK_LOST) {
        (void)error_prefix(&link->how, "%s link to %s: ", reached ? "a lost" : "no",
                           link->dial.url);
    }
    link->finished = true;
    (void)uv_async_send(&link->wake);
    return NULL;
}

static void on_closed(uv_handle_t *handle)
{
    struct remote_link *link = handle->data;

    pack_fini(&link->dial.greeting);
    courier_fini(&link->courier);
    mailbox_fini(&link->outgoing);
    mailbox_fini(&link->asked);
    mailbox_fini(&link->answers);
    letter_free(link->answer);
    cargo_fini(&link->cargo);
    free(link);
}

static void on_wake(uv_async_t *async)
{
    struct remote_link *link = async->data;
    bool finished = link->finished;

    for (struct letter *answer; (answer = mailbox_take(&link->answers, false));) {
        if (!link->parting) {
            link->link.events->message(link->link.context, &answer->unpacked.data);
        }
        letter_free(answer);
    }
    if (finished) {
        (void)pthread_join(link->keeper, NULL);
        uv_close((uv_handle_t *)async, on_closed);
        struct link_end end = {.cause = link->cause,
                               .clean = link->parting,
                               .killed = link->killed,
                               .how = link->how.message};
        link->link.events->ended(link->link.context, &end);
    }
}

/* The relay ends its worker process when the connection closes, whatever that has in hand. */
static void part(struct link *base)
{
    struct remote_link *link = (struct remote_link *)base;

    link->parting = true;
    mailbox_close(&link->outgoing);
}

static void post(struct link *base, struct pack *pack)
{
    struct remote_link *link = (struct remote_link *)base;

    if (!mailbox_put(&link->outgoing, letter_from_pack(pack), false)) {
        mailbox_close(&link->outgoing);
    }
}

static void write_greeting(struct pack *pack, const struct server *server, unsigned id)
{
    const struct config *config = server->config;

    trunk_begin_greeting(pack);
    pack_int(pack, "worker", id);
    pack_int(pack, "timeout_ms", (int64_t)config->remote_timeout_ms);
    pack_int(pack, "start_timeout_ms", (int64_t)config->start_timeout_ms);
    pack_int(pack, "memory_bytes", (int64_t)size_max(server->requests.size, server->replies.size));
    pack_int(pack, "max_request_bytes", (int64_t)config->max_request_bytes);
    pack_end(pack);
}

struct link *remote_link_start(struct server *server, const char *url, unsigned id,
                               const struct link_events *events, void *context, opd_error *error)
{
    static const struct link_methods methods = {post, post, part, part};
    const struct config *config = server->config;
    struct remote_link *link = calloc(1, sizeof *link);

    if (!link || uv_async_init(&server->loop, &link->wake, on_wake) != 0) {
        opd_error_set(error, OPD_UNAVAILABLE, "out of memory");
        free(link);
        return NULL;
    }
    link->wake.data = link;
    link->link = (struct link){.methods = &methods, .events = events, .context = context};
    link->dial = (struct dial){
        .url = url,
        .credentials = {config->remote_cert, config->remote_key, config->remote_ca},
        .timeout_ms = (int64_t)config->remote_timeout_ms,
        .cancel = &link->parting,
    };
    write_greeting(&link->dial.greeting, server, id);
    link->requests = (struct span){server->requests.base, server->requests.size};
    link->replies = (struct span){server->replies.base, server->replies.size};
    link->cause = LINK_LOST;
    courier_init(&link->courier, &link->trunk, config->worker_program, on_refusal, link);
    mailbox_init(&link->outgoing, SIZE_MAX);
    mailbox_init(&link->asked, SIZE_MAX);
    mailbox_init(&link->answers, ANSWERS_AHEAD);
    if (link->dial.greeting.failed || pthread_create(&link->keeper, NULL, keep, link) != 0) {
        opd_error_set(error, OPD_UNAVAILABLE, "cannot start a thread");
        uv_close((uv_handle_t *)&link->wake, on_closed);
        return NULL;
    }
    return &link->link;
}
