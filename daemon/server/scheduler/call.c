#include "daemon/server/calls/call.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/calls/methods.h"
#include "daemon/server/server.h"

enum {
    SMALL_MESSAGE = 4096, /* is read even when the budget is spent, since it may be `health` */
    END_ALIGNMENT = 64,
    GROWTH = 16, /* the most that a message is given for each byte that has come */
};

/* A year is as good as never, and keeps the arithmetic in range. */
static const int64_t longest_timeout_ms = 365LL * 24 * 3600 * 1000;

void reply_release(struct reply *reply)
{
    slot_free(reply->slot);
    free(reply->heap);
    *reply = (struct reply){0};
}

static struct reply reply_from_pack(struct pack *pack)
{
    static const char no_memory[] = "\x83\xa1v\x01\xa2ok\xc2\xa5"
                                    "error\x82\xa4"
                                    "code\xaa"
                                    "overloaded\xa7"
                                    "message\xad"
                                    "out of memory";

    if (pack->failed) {
        pack_fini(pack);
        return (struct reply){.data = no_memory, .size = sizeof no_memory - 1};
    }
    return (struct reply){.data = pack->data, .size = pack->size, .heap = pack->data};
}

static struct reply reply_from_error(const opd_error *error)
{
    struct pack pack;

    log_debug("refused a request: %s: %s", opd_status_name(error->status), error->message);
    pack_init(&pack);
    pack_failure(&pack, error);
    return reply_from_pack(&pack);
}

void caller_init(struct caller *caller,
                 void (*deliver)(struct caller *, const struct route *, struct reply))
{
    *caller = (struct caller){.deliver = deliver};
    TAILQ_INIT(&caller->calls);
    client_init(&caller->client);
}

void caller_refuse(struct caller *caller, const struct route *route, const opd_error *error)
{
    caller->deliver(caller, route, reply_from_error(error));
}

struct call *call_of(struct ticket *ticket)
{
    return (struct call *)((char *)ticket - offsetof(struct call, ticket));
}

/* What the caller holds beside this message. */
static struct holdings other_holdings(const struct call *call)
{
    struct holdings holdings = call->caller ? call->caller->holdings : (struct holdings){0};

    holdings.requests -= call->slot && call->slot->payer ? call->slot->size : 0;
    return holdings;
}

static size_t room_for_message(const struct call *call)
{
    struct holdings holdings = other_holdings(call);

    return budget_for_request(call->server, &holdings);
}

opd_status call_refuse_message(const struct call *call, opd_error *error)
{
    struct holdings holdings = other_holdings(call);

    return budget_refusal(call->server, &holdings, call->size - call->received,
                          budget_for_request(call->server, NULL), error);
}

/* Moves the message to a slot that holds at least `capacity` bytes of it. */
static bool reserve(struct call *call, size_t capacity, size_t room)
{
    /* Most messages end with a tensor's data, which this puts on a boundary that kernels like. */
    size_t lead = -call->size % END_ALIGNMENT;
    size_t freed = call->slot ? call->slot->size : 0;

    if (slot_cost(lead + capacity) > room + freed) {
        return false;
    }
    struct slot *slot = slot_new(&call->server->requests, lead + capacity);
    if (!slot) {
        return false;
    }
    if (call->slot) {
        memcpy(slot->data + lead, call->message, call->received);
        slot_free(call->slot);
    }
    slot_charge(slot, call->caller ? &call->caller->holdings.requests : NULL);
    call->slot = slot;
    call->message = slot->data + lead;
    call->capacity = size_min(call->size, slot->size - lead);
    return true;
}

/* A length is taken on trust only while that leaves half of the budget free. Past that, memory is
 * given as bytes arrive, so that announcing big messages cannot shut others out. */
static bool grow(struct call *call)
{
    size_t left = server_memory_left(call->server);
    size_t room = room_for_message(call);
    size_t half = call->server->config->max_memory_bytes / 2;
    size_t step = size_max(GROWTH * call->received, REGION_PAGE - END_ALIGNMENT);

    if (call->size - call->received > room) {
        return false;
    }
    return (left > half && reserve(call, call->size, size_min(left - half, room))) ||
           reserve(call, size_min(call->size, step), room);
}

struct call *call_new(struct server *server, struct caller *caller, uint64_t size, opd_error *error)
{
    if (size > server->config->max_message_bytes) {
        opd_error_set(error, OPD_TOO_LARGE,
                      "the message has %" PRIu64 " bytes; the limit is %zu (--max-message-bytes)",
                      size, server->config->max_message_bytes);
        return NULL;
    }
    struct call *call = calloc(1, sizeof *call);
    if (!call) {
        (void)server_memory_refusal(server, error);
        return NULL;
    }
    call->server = server;
    call->caller = caller;
    call->size = size;
    if (caller) {
        caller->server = server;
    }
    if (size <= SMALL_MESSAGE && !reserve(call, size, room_for_message(call))) {
        call->message = malloc(size + 1);
        call->capacity = size;
        if (!call->message) {
            (void)server_memory_refusal(server, error);
            free(call);
            return NULL;
        }
    }
    return call;
}

struct call *call_adopt(struct server *server, struct slot *slot, char *message, size_t size,
                        opd_error *error)
{
    struct call *call = malloc(sizeof *call);

    if (!call) {
        (void)server_memory_refusal(server, error);
        return NULL;
    }
    *call = (struct call){
        .server = server,
        .message = message,
        .size = size,
        .received = size,
        .capacity = size,
        .slot = slot,
    };
    return call;
}

char *call_space(struct call *call, size_t *size, opd_error *error)
{
    if (call->received == call->capacity && call->capacity < call->size && !grow(call)) {
        (void)call_refuse_message(call, error);
        return NULL;
    }
    *size = call->capacity - call->received;
    return call->message + call->received;
}

void call_fill(struct call *call, size_t size)
{
    call->received += size;
}

void call_free(struct call *call)
{
    if (!call) {
        return;
    }
    request_fini(&call->request);
    if (!call->slot) {
        free(call->message);
    }
    slot_free(call->slot);
    free(call);
}

static void free_handle(uv_handle_t *handle)
{
    free(handle);
}

/* Parts the call from its caller, its queue and its timer. */
static void detach(struct call *call)
{
    TAILQ_REMOVE(&call->caller->calls, call, link);
    call->caller->in_flight--;
    call->caller = NULL;
    call->server->open_calls--;
    if (call->ticket.queue) {
        queue_remove(&call->ticket);
    }
    if (call->timeout) {
        uv_close((uv_handle_t *)call->timeout, free_handle);
        call->timeout = NULL;
    }
}

static void free_unless_running(struct call *call)
{
    if (!call->reply_slot) {
        call_free(call);
    }
}

/* Only requests with data are counted. */
static struct counters *counters_of(const struct call *call)
{
    return call->lane ? call->lane->counters : &call->server->models.ledger.unrouted;
}

void caller_leave(struct caller *caller)
{
    for (struct call *call = TAILQ_FIRST(&caller->calls), *next; call; call = next) {
        next = TAILQ_NEXT(call, link);
        if (request_has_data(&call->request)) {
            count_abandoned(counters_of(call));
        }
        detach(call);
        free_unless_running(call);
    }
    if (caller->server) {
        region_forgive(&caller->server->requests, &caller->holdings.requests);
        region_forgive(&caller->server->replies, &caller->holdings.replies);
    }
}

/* Every reply to a call passes here, and only the first finds a caller. */
void call_answer(struct call *call, opd_status status, struct reply reply)
{
    struct caller *caller = call->caller;

    if (caller) {
        if (request_has_data(&call->request)) {
            count_answer(counters_of(call), status, (clock_ns() - call->ticket.arrived_ns) / 1000);
        }
        detach(call);
        caller->deliver(caller, &call->route, reply);
    } else {
        reply_release(&reply);
    }
    free_unless_running(call);
}

void call_succeed(struct call *call, struct pack *pack)
{
    call_answer(call, OPD_OK, reply_from_pack(pack));
}

void call_fail(struct call *call, const opd_error *error)
{
    call_answer(call, error->status, reply_from_error(error));
}

void caller_fail(struct caller *caller, const opd_error *error)
{
    for (struct call *call = TAILQ_FIRST(&caller->calls), *next; call; call = next) {
        next = TAILQ_NEXT(call, link);
        call_fail(call, error);
    }
}

void queue_fail(struct queue *queue, const opd_error *error)
{
    for (struct ticket *ticket = TAILQ_FIRST(&queue->tickets), *next; ticket; ticket = next) {
        next = TAILQ_NEXT(ticket, link);
        call_fail(call_of(ticket), error);
    }
}

static int64_t deadline_ns(const struct call *call)
{
    int64_t timeout_ms = call->request.timeout_ms;

    if (timeout_ms == 0 || timeout_ms > longest_timeout_ms) {
        return INT64_MAX;
    }
    return call->ticket.arrived_ns + timeout_ms * NS_PER_MS;
}

bool call_expire(struct call *call, int64_t now_ns)
{
    opd_error error;

    if (now_ns < call->ticket.deadline_ns) {
        return false;
    }
    if (call->lane) {
        call->lane->queue.missed_ns = now_ns;
    }
    opd_error_set(&error, OPD_DEADLINE_EXCEEDED,
                  "timeout_ms of %" PRId64 " passed while the request %s", call->request.timeout_ms,
                  call->reply_slot ? "ran" : "waited");
    call_fail(call, &error);
    return true;
}

static void on_timeout(uv_timer_t *timer)
{
    /* libuv's clock is coarse and may be early, so the timer repeats until the time is up. */
    (void)call_expire(timer->data, clock_ns());
}

static opd_status start_timeout(struct call *call, opd_error *error)
{
    call->ticket.deadline_ns = deadline_ns(call);
    if (call->ticket.deadline_ns == INT64_MAX) {
        return OPD_OK;
    }
    call->timeout = malloc(sizeof *call->timeout);
    if (!call->timeout) {
        return server_memory_refusal(call->server, error);
    }
    (void)uv_timer_init(&call->server->loop, call->timeout);
    call->timeout->data = call;
    (void)uv_timer_start(call->timeout, on_timeout, (uint64_t)call->request.timeout_ms, 1);
    return OPD_OK;
}

void call_submit(struct call *call, struct caller *caller, const struct route *route)
{
    opd_error error;

    call->caller = caller;
    call->route = *route;
    call->ticket = (struct ticket){
        .request = &call->request, .client = &caller->client, .arrived_ns = clock_ns()};
    caller->server = call->server;
    slot_charge(call->slot, &caller->holdings.requests);
    TAILQ_INSERT_TAIL(&caller->calls, call, link);
    caller->in_flight++;
    call->server->open_calls++;

    if (request_parse(&call->request, call->message, call->size,
                      call->server->config->max_request_bytes, &error) != OPD_OK ||
        access_check_request(&call->server->access, &call->request, caller->admin, &error) !=
            OPD_OK ||
        start_timeout(call, &error) != OPD_OK) {
        call_fail(call, &error);
        return;
    }
    if (call->request.method != METHOD_HEALTH) {
        seat_keep(&caller->seat);
    }
    methods_serve(call);
}
