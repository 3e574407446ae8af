#include "daemon/link/remote_link.h"

#include <stdlib.h>
#include <sys/queue.h>

#include "daemon/link/model_upload.h"
#include "proto/util/text.h"

/* A job or a load that has no answer yet, with the inline bytes that it has still to send. */
struct exchange {
    int64_t id;
    struct model_upload *upload; /* of a load, whose one payload is the part last asked for */
    TAILQ_ENTRY(exchange) entry;
    size_t next; /* the first payload that has bytes left */
    size_t count;
    struct bytes payloads[];
};

TAILQ_HEAD(exchange_list, exchange);

struct remote_link {
    struct worker_link base;
    struct remote_link_options options;
    struct tls_address address;
    struct tls_credentials *credentials;
    uv_loop_t *loop;
    uv_getaddrinfo_t lookup;
    struct exchange_list jobs;
    struct exchange_list loads;
    bool looking_up; /* it cannot be freed meanwhile */
    bool greeted;
    bool closing; /* its owner wants no more of it */
    struct link_end end;
};

static struct exchange *find(const struct exchange_list *list, int64_t id)
{
    struct exchange *exchange = TAILQ_FIRST(list);

    while (exchange && exchange->id != id) {
        exchange = TAILQ_NEXT(exchange, entry);
    }
    return exchange;
}

static void exchange_free(struct exchange_list *list, struct exchange *exchange)
{
    TAILQ_REMOVE(list, exchange, entry);
    model_upload_close(exchange->upload);
    free(exchange);
}

static void free_exchanges(struct exchange_list *list)
{
    for (struct exchange *exchange = TAILQ_FIRST(list), *next; exchange; exchange = next) {
        next = TAILQ_NEXT(exchange, entry);
        exchange_free(list, exchange);
    }
}

/* Sending. */

static struct exchange *first_unsent(const struct exchange_list *list)
{
    struct exchange *exchange = TAILQ_FIRST(list);

    while (exchange && exchange->next == exchange->count) {
        exchange = TAILQ_NEXT(exchange, entry);
    }
    return exchange;
}

/* Sends about one chunk, so that the loop goes on. Requests pass models. True if more is left. */
static bool send_payloads(void *context)
{
    struct remote_link *link = context;
    struct pack pack;

    for (size_t sent = 0;;) {
        struct exchange *job = first_unsent(&link->jobs);
        struct exchange *exchange = job ? job : first_unsent(&link->loads);

        if (!exchange || sent >= LINK_CHUNK) {
            return exchange != NULL;
        }
        message_write_data(&pack, exchange->id, exchange->next,
                           &exchange->payloads[exchange->next]);
        exchange->next += exchange->payloads[exchange->next].size == 0;
        sent += pack.size;
        pair_send(link->base.pair, &pack);
    }
}

static void on_upload_part(void *context, int64_t id, struct bytes part)
{
    struct remote_link *link = context;
    struct exchange *load = find(&link->loads, id);

    load->payloads[0] = part;
    load->next = 0;
    pair_await_writable(link->base.pair);
}

/* The load never reached the worker, so its answer is made here. */
static void on_upload_failure(void *context, int64_t id, const opd_error *failure)
{
    struct remote_link *link = context;
    struct link_message answer;
    struct pack pack;
    opd_error error;

    message_begin(&pack, NULL, id);
    message_put_failure(&pack, failure);
    pack_end(&pack);
    exchange_free(&link->loads, find(&link->loads, id));
    if (message_parse(&answer, pack.data, pack.failed ? 0 : pack.size, &error)) {
        pair_fail(link->base.pair, error.status, "%s", error.message);
    } else if (!link->closing) {
        link->base.events->message(link->base.context, &answer);
    }
    message_fini(&answer);
    pack_fini(&pack);
}

static bool begin_load(struct remote_link *link, const struct link_message *message)
{
    static const struct model_upload_events events = {on_upload_part, on_upload_failure};
    struct exchange *load = malloc(sizeof *load + sizeof load->payloads[0]);

    if (!load) {
        return false;
    }
    *load = (struct exchange){.id = message_count(message, "id"), .next = 1, .count = 1};
    load->upload = model_upload_start(link->loop, link->base.pair, message, &events, link);
    TAILQ_INSERT_TAIL(&link->loads, load, entry);
    return load->upload != NULL;
}

static bool begin_job(struct remote_link *link, const struct link_message *message,
                      const struct bytes *requests, size_t count)
{
    struct exchange *job = malloc(sizeof *job + count * sizeof *requests);

    if (!job) {
        return false;
    }
    *job = (struct exchange){.id = message_count(message, "id"), .count = count};
    memcpy(job->payloads, requests, count * sizeof *requests);
    TAILQ_INSERT_TAIL(&link->jobs, job, entry);
    pair_send_bytes(link->base.pair, message->data, message->size);
    if (send_payloads(link)) {
        pair_await_writable(link->base.pair);
    }
    return true;
}

static void send_message(struct worker_link *base, struct pack *pack, const struct bytes *payloads,
                         size_t count)
{
    struct remote_link *link = (struct remote_link *)base;
    struct link_message message;
    opd_error error;
    bool sent = !message_parse(&message, pack->data, pack->failed ? 0 : pack->size, &error);

    if (sent && count > 0) {
        sent = begin_job(link, &message, payloads, count);
    } else if (sent && message_is(&message, "load")) {
        sent = begin_load(link, &message);
    } else if (sent) {
        pair_send_bytes(base->pair, pack->data, pack->size);
    }
    if (!sent) {
        pair_fail(base->pair, OPD_OVERLOADED, "out of memory");
    }
    message_fini(&message);
    pack_fini(pack);
}

/* Receiving. */

static opd_status take_want(struct remote_link *link, const struct link_message *message,
                            opd_error *error)
{
    struct exchange *load = find(&link->loads, message_count(message, "id"));

    if (!load || !load->upload || load->next < load->count ||
        !model_upload_read(load->upload, message_count(message, "size"))) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it asked for a model's bytes out of turn");
    }
    return OPD_OK;
}

/* Always fails, since the link ends here. */
static opd_status take_end(struct remote_link *link, const struct link_message *message,
                           opd_error *error)
{
    const char *complaint = message_text(message, "complaint");

    if (unpack_failure(&message->unpacked.data, error)) {
        return error_prefix(error, "it gave up: ");
    }
    link_end_init(&link->end, message_count(message, "exit_status"),
                  message_count(message, "signal"));
    if (link->end.killed) {
        link->end.killed = !link->base.leaving;
        return OPD_FAIL(error, OPD_UNAVAILABLE, "its process was killed by %s", link->end.how);
    }
    return OPD_FAIL(error, OPD_UNAVAILABLE, "%s%s", complaint ? "the complaint: " : "",
                    complaint ? complaint : link->end.how);
}

static opd_status take_answer(struct remote_link *link, const struct link_message *answer,
                              opd_error *error)
{
    struct exchange *job = find(&link->jobs, message_count(answer, "id"));
    struct exchange *load = find(&link->loads, message_count(answer, "id"));

    /* The answer frees the requests. */
    if (job && job->next < job->count) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it answered a job before it had all of it");
    }
    if (job || load) {
        exchange_free(job ? &link->jobs : &link->loads, job ? job : load);
    }
    link->base.events->message(link->base.context, answer);
    return OPD_OK;
}

static opd_status on_message(void *context, const struct link_message *message, opd_error *error)
{
    struct remote_link *link = context;
    opd_status status = OPD_OK;

    if (link->closing) {
        return OPD_OK;
    }
    if (!link->greeted) {
        status = message_check_greeting(message, "it", "this opd", error);
        link->greeted = !status;
    } else if (!message_field(message, "type")) {
        status = take_answer(link, message, error);
    } else if (message_is(message, "want")) {
        status = take_want(link, message, error);
    } else if (message_is(message, "ended")) {
        status = take_end(link, message, error);
    } else if (message_is(message, "leaving")) {
        link->base.leaving = true;
    } else {
        link->base.events->message(link->base.context, message);
    }
    /* The end comes together with the last answer, so that no job follows it. */
    if (!status && link->base.leaving && TAILQ_EMPTY(&link->jobs)) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "it was told to stop or reload");
    }
    return status;
}

/* Starting and ending. */

/* What it most likely means that the connection ended before the relay's greeting. */
static void explain_early_end(const struct remote_link *link, enum pair_stage stage,
                              opd_error *error)
{
    if (error->status == OPD_DEADLINE_EXCEEDED && stage == PAIR_CONNECTING) {
        opd_error_set(error, OPD_UNAVAILABLE, "cannot connect within %zu ms",
                      link->options.timeout_ms);
    } else if (error->status == OPD_DEADLINE_EXCEEDED) {
        opd_error_set(error, OPD_UNAVAILABLE,
                      "it did not answer within %zu ms; is another opd using it?",
                      link->options.timeout_ms);
    } else if (error->status == OPD_UNAVAILABLE && stage == PAIR_HANDSHAKE) {
        error_append(error, " during the TLS handshake; is it an opd-worker?");
    } else if (error->status == OPD_UNAVAILABLE && stage == PAIR_GREETING) {
        opd_error_set(error, OPD_UNAVAILABLE,
                      "it hung up before its greeting, as a worker of an older release does; "
                      "install the same release on both machines");
    }
}

static void on_lost(void *context, enum pair_stage stage, const opd_error *cause)
{
    struct remote_link *link = context;
    opd_error error = *cause;

    if (!link->greeted && !link->closing) {
        explain_early_end(link, stage, &error);
    }
    if (link->end.cause == LINK_LOST) {
        (void)error_prefix(&error, "%s link to %s: ", link->greeted ? "a lost" : "no",
                           link->options.url);
    }
    memcpy(link->end.how, error.message, sizeof link->end.how);
    link->end.clean = link->closing;
    free_exchanges(&link->jobs);
    free_exchanges(&link->loads);
    pair_close(link->base.pair);
    link->base.pair = NULL;
    tls_credentials_free(link->credentials);
    link->base.events->ended(link->base.context, &link->end);
    if (link->looking_up) {
        (void)uv_cancel((uv_req_t *)&link->lookup);
    } else {
        free(link);
    }
}

/* The relay ends its worker process when the connection closes, whatever that has in hand. */
static void hang_up(struct worker_link *base)
{
    ((struct remote_link *)base)->closing = true;
    pair_fail(base->pair, OPD_UNAVAILABLE, "opd hung up");
}

static void on_lookup(uv_getaddrinfo_t *lookup, int result, struct addrinfo *found)
{
    struct remote_link *link = lookup->data;

    link->looking_up = false;
    if (!link->base.pair) {
        free(link);
    } else if (result != 0) {
        pair_fail(link->base.pair, OPD_UNAVAILABLE,
                  "cannot connect: the host's name is not known: %s", uv_strerror(result));
    } else {
        pair_connect(link->base.pair, found->ai_addr, found->ai_addrlen);
    }
    uv_freeaddrinfo(found);
}

static void dial(struct remote_link *link)
{
    static const struct addrinfo hints = {.ai_flags = AI_ADDRCONFIG | AI_NUMERICSERV,
                                          .ai_socktype = SOCK_STREAM};
    const struct remote_link_options *options = &link->options;
    struct pack pack;

    message_begin_greeting(&pack);
    pack_int(&pack, "worker", options->id);
    pack_int(&pack, "timeout_ms", (int64_t)options->timeout_ms);
    pack_int(&pack, "start_timeout_ms", (int64_t)options->start_timeout_ms);
    pack_int(&pack, "max_request_bytes", (int64_t)options->max_request_bytes);
    pack_end(&pack);
    pair_send(link->base.pair, &pack);
    pair_set_timeout(link->base.pair, (int64_t)options->timeout_ms);

    link->lookup.data = link;
    link->looking_up = true;
    int result = uv_getaddrinfo(link->loop, &link->lookup, on_lookup, link->address.host,
                                link->address.port, &hints);
    if (result != 0) {
        on_lookup(&link->lookup, result, NULL);
    }
}

static struct tls_credentials *prepare(const char *url, const struct tls_files *files,
                                       struct tls_address *address, opd_error *error)
{
    if (tls_parse_url(url, address, error)) {
        return NULL;
    }
    if (strcmp(address->port, "0") == 0) {
        opd_error_set(error, OPD_INVALID_ARGUMENT, "%s: expected a port from 1 to 65535", url);
        return NULL;
    }
    return tls_credentials_load(files, true, error);
}

opd_status remote_link_check(const char *url, const struct tls_files *files, opd_error *error)
{
    struct tls_address address;
    struct tls_credentials *credentials = prepare(url, files, &address, error);
    opd_status status = credentials ? OPD_OK : error->status;

    tls_credentials_free(credentials);
    return status;
}

struct worker_link *remote_link_start(uv_loop_t *loop, const struct remote_link_options *options,
                                      const struct link_events *events, void *context,
                                      opd_error *error)
{
    static const struct link_methods methods = {send_message, hang_up, hang_up};
    static const struct pair_events pair_events = {on_message, on_lost, send_payloads};
    struct remote_link *link = malloc(sizeof *link);

    opd_error_set(error, OPD_UNAVAILABLE, "out of memory");
    if (!link) {
        return NULL;
    }
    *link =
        (struct remote_link){.base = {.methods = &methods, .events = events, .context = context},
                             .options = *options,
                             .loop = loop,
                             .end.cause = LINK_LOST};
    TAILQ_INIT(&link->jobs);
    TAILQ_INIT(&link->loads);
    link->credentials = prepare(options->url, &options->files, &link->address, error);

    struct tls_session *tls =
        link->credentials ? tls_session_new(link->credentials, link->address.host) : NULL;
    link->base.pair = tls ? pair_new(loop, tls, &pair_events, link) : NULL;
    if (!link->base.pair) {
        (void)error_prefix(error, "no link to %s: ", options->url);
        tls_credentials_free(link->credentials);
        free(link);
        return NULL;
    }
    dial(link);
    return &link->base;
}
