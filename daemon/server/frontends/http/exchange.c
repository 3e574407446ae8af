#include "daemon/server/http/exchange.h"

#include <assert.h>
#include <strings.h>

#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/http/inference.h"
#include "daemon/server/http/intake.h"
#include "daemon/server/server.h"
#include "proto/unpack.h"

enum {
    LEAST_COMPRESSED = 256,
    MOST_REPLY_ITEMS = 8 << 20, /* a million classes */
};

static void exchange_free(struct exchange *exchange)
{
    answer_fini(&exchange->answer);
    msgpack_unpacked_destroy(&exchange->unpacked);
    reply_release(&exchange->reply);
    inference_free(exchange->inference);
    buffer_free(&exchange->spare);
    buffer_free(&exchange->body);
    free(exchange->token);
    free(exchange->target.model);
    free(exchange);
}

const char *exchange_header(const struct exchange *exchange, const char *name)
{
    return MHD_lookup_connection_value(exchange->peer->connection, MHD_HEADER_KIND, name);
}

const char *exchange_query(const struct exchange *exchange, const char *key)
{
    return MHD_lookup_connection_value(exchange->peer->connection, MHD_GET_ARGUMENT_KIND, key);
}

/* Every answer passes here. */
static void finish(struct exchange *exchange)
{
    buffer_free(&exchange->spare);
    buffer_free(&exchange->body);
    buffer_trim(&exchange->answer.text);
    buffer_trim(&exchange->answer.compressed);
    exchange->state = EXCHANGE_ANSWERED;
    peer_resume(exchange->peer);
}

void exchange_fail_with(struct exchange *exchange, unsigned code, const opd_error *error)
{
    const struct resource *resource = exchange->target.resource;
    struct counters *unrouted = &exchange->server->models.ledger.unrouted;

    log_debug("refused an HTTP request: %s: %s", opd_status_name(error->status), error->message);
    if (resource && resource->infers && !exchange->counted) {
        count_answer(unrouted, error->status, 0);
    }
    answer_with_error(&exchange->answer, error);
    exchange->answer.code = code ? code : exchange->answer.code;
    finish(exchange);
}

void exchange_fail(struct exchange *exchange, const opd_error *error)
{
    exchange_fail_with(exchange, 0, error);
}

void exchange_fail_for_memory(struct exchange *exchange)
{
    opd_error_set(&exchange->error, OPD_OVERLOADED, "out of memory");
    exchange_fail(exchange, &exchange->error);
}

/* A client that only shut its sending side gets to read this. */
static void fail_for_leaving(struct exchange *exchange)
{
    opd_error_set(&exchange->error, OPD_INVALID_ARGUMENT,
                  "the client closed its side of the connection before the answer");
    exchange_fail(exchange, &exchange->error);
}

static void run_task(uv_work_t *work)
{
    struct exchange *exchange = work->data;

    exchange->outcome = exchange->task(exchange, &exchange->error);
}

static void go_on(struct exchange *exchange)
{
    exchange->state = EXCHANGE_STEPPING;
    if (exchange->outcome == OPD_OK) {
        exchange->next(exchange);
    } else {
        exchange_fail(exchange, &exchange->error);
    }
}

static void after_task(uv_work_t *work, int status)
{
    struct exchange *exchange = work->data;

    if (!exchange->peer) {
        exchange_free(exchange);
    } else if (status == UV_ECANCELED || exchange->peer->left) {
        fail_for_leaving(exchange);
    } else {
        go_on(exchange);
    }
}

void exchange_work(struct exchange *exchange, bool heavy, exchange_task *task, exchange_step *next)
{
    exchange->task = task;
    exchange->next = next;
    exchange->work.data = exchange;
    if (heavy) {
        exchange->state = EXCHANGE_WORKING;
        (void)uv_queue_work(&exchange->server->loop, &exchange->work, run_task, after_task);
    } else {
        run_task(&exchange->work);
        go_on(exchange);
    }
}

void exchange_abandon(struct exchange *exchange)
{
    if (exchange->state == EXCHANGE_WORKING) {
        (void)uv_cancel((uv_req_t *)&exchange->work);
    } else if (exchange->state == EXCHANGE_CALLING) {
        caller_leave(&exchange->peer->caller);
        fail_for_leaving(exchange);
    }
}

void exchange_pack_request(const struct exchange *exchange, const char *method, struct pack *pack)
{
    pack_map(pack, NULL);
    pack_int(pack, "v", PROTOCOL_VERSION);
    pack_string(pack, "method", method);
    pack_string(pack, "token", exchange->token);
    if (exchange->target.model) {
        pack_string(pack, "model", exchange->target.model);
    }
    if (exchange->target.version) {
        pack_int(pack, "version", exchange->target.version);
    }
}

void exchange_call(struct exchange *exchange, struct call *call, exchange_step *next)
{
    exchange->state = EXCHANGE_CALLING;
    exchange->counted = true;
    exchange->next = next;
    call_submit(call, &exchange->peer->caller, &(struct route){0});
    if (exchange->peer->left) {
        exchange_abandon(exchange);
    }
}

void exchange_call_method(struct exchange *exchange, const char *method, exchange_step *next)
{
    char message[4096];
    struct pack pack;
    size_t room = 0;

    pack_init_fixed(&pack, message, sizeof message);
    exchange_pack_request(exchange, method, &pack);
    pack_end(&pack);
    if (pack.failed) {
        opd_error_set(&exchange->error, OPD_INVALID_ARGUMENT, "the model's name is too long");
        exchange_fail(exchange, &exchange->error);
        return;
    }
    struct call *call =
        call_new(exchange->server, &exchange->peer->caller, pack.size, &exchange->error);
    char *space = call ? call_space(call, &room, &exchange->error) : NULL;
    if (!space) {
        call_free(call);
        exchange_fail(exchange, &exchange->error);
        return;
    }
    /* A message this small has all of its room from the start. */
    assert(room == pack.size);
    memcpy(space, message, pack.size);
    call_fill(call, pack.size);
    exchange_call(exchange, call, next);
}

void exchange_deliver(struct caller *caller, const struct route *route, struct reply reply)
{
    struct exchange *exchange = ((struct peer *)caller)->exchange;

    (void)route;
    exchange->reply = reply;
    exchange->state = EXCHANGE_STEPPING;
    exchange->next(exchange);
}

opd_status exchange_read_reply(struct exchange *exchange, opd_error *error)
{
    msgpack_unpacked *unpacked = &exchange->unpacked;
    opd_status status = unpack_message(unpacked, exchange->reply.data, exchange->reply.size,
                                       MOST_REPLY_ITEMS, error);
    const msgpack_object *failure = status ? NULL : unpack_find(&unpacked->data, "error");

    if (!failure) {
        return status;
    }
    status = unpack_failure(failure, error);
    return status ? status : OPD_FAIL(error, OPD_INTERNAL, "the reply is malformed");
}

static opd_status compress(struct exchange *exchange, opd_error *error)
{
    struct answer *answer = &exchange->answer;
    size_t count;
    const struct MHD_IoVec *parts = answer_body(answer, &count);

    (void)error;
    if (coding_pays(answer->coding, parts, count)) {
        answer->compressed.size = coding_compress(
            answer->coding, parts, count, answer->compressed.data, answer->compressed.capacity);
    }
    return OPD_OK;
}

/* An answer goes as it is if it would hardly shrink, or if the budget has no room for a second. */
void exchange_send(struct exchange *exchange)
{
    struct answer *answer = &exchange->answer;
    size_t size = answer_size(answer);

    answer->coding = coding_for_answer(exchange_header(exchange, "Accept-Encoding"));
    buffer_trim(&answer->text);
    if (answer->coding != CODING_IDENTITY && size >= LEAST_COMPRESSED &&
        buffer_new(&answer->compressed, exchange->server, FOR_REPLY, size, NULL) == OPD_OK) {
        exchange_work(exchange, size > LIGHT_TEXT, compress, finish);
    } else {
        finish(exchange);
    }
}

/* Never compressed: Triton's asyncio client asks for that always, and expands only inferences. */
void exchange_send_document(struct exchange *exchange, struct pack *pack)
{
    if (answer_with_document(&exchange->answer, pack)) {
        finish(exchange);
    } else {
        exchange_fail_for_memory(exchange);
    }
}

static enum MHD_Result queue_answer(const struct exchange *exchange)
{
    struct peer *peer = exchange->peer;

    peer_enter(peer, PEER_READING);
    return answer_queue(&exchange->answer, peer->connection,
                        peer->surplus || peer->left || exchange->server->leaving);
}

static enum MHD_Result begin(struct peer *peer, const char *method, const char *path,
                             void **context)
{
    struct exchange *exchange = peer ? calloc(1, sizeof *exchange) : NULL;

    if (!exchange) {
        return MHD_NO;
    }
    exchange->server = peer->server;
    exchange->peer = peer;
    peer->exchange = exchange;
    *context = exchange;
    intake_headers(exchange, method, path);

    /* Such a client holds its body back, and need not send it to learn of a refusal. */
    const char *expect = exchange_header(exchange, "Expect");
    if (exchange->state == EXCHANGE_ANSWERED && expect && strcasecmp(expect, "100-continue") == 0) {
        return queue_answer(exchange);
    }
    return MHD_YES;
}

/* Is called for the headers, for each piece of the body, for its end, and after each resumption. */
enum MHD_Result exchange_on_request(void *unused, struct MHD_Connection *connection,
                                    const char *path, const char *method, const char *version,
                                    const char *bytes, size_t *size, void **context)
{
    struct exchange *exchange = *context;

    (void)unused;
    (void)version;
    if (!exchange) {
        return begin(peer_of(connection), method, path, context);
    }
    if (*size > 0) {
        exchange->peer->progress += *size;
        exchange->server->http.quiet_runs = 0;
        if (exchange->state == EXCHANGE_RECEIVING) {
            intake_bytes(exchange, bytes, *size);
        }
        *size = 0;
        return MHD_YES;
    }
    if (exchange->state != EXCHANGE_ANSWERED && exchange->server->phase == SERVER_CLOSING) {
        return MHD_NO;
    }
    if (exchange->state == EXCHANGE_RECEIVING) {
        exchange->state = EXCHANGE_STEPPING;
        peer_enter(exchange->peer, PEER_WAITING);
        intake_end(exchange);
    }
    if (exchange->state == EXCHANGE_ANSWERED) {
        return queue_answer(exchange);
    }
    peer_suspend(exchange->peer);
    return MHD_YES;
}

void exchange_on_completed(void *unused, struct MHD_Connection *connection, void **context,
                           enum MHD_RequestTerminationCode why)
{
    struct exchange *exchange = *context;

    (void)unused;
    (void)connection;
    if (!exchange) {
        return;
    }
    struct peer *peer = exchange->peer;
    if (why == MHD_REQUEST_TERMINATED_COMPLETED_OK) {
        peer_enter(peer, PEER_IDLE);
    }
    exchange_abandon(exchange);
    peer->exchange = NULL;
    exchange->peer = NULL;
    *context = NULL;
    if (exchange->state != EXCHANGE_WORKING) {
        exchange_free(exchange);
    }
}
