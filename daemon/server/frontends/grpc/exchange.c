#include "daemon/server/frontends/grpc/exchange.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/api/methods.h"
#include "daemon/server/frontends/grpc/infer_request.h"
#include "daemon/server/frontends/oip/documents.h"

enum {
    LONGEST_ANONYMOUS = 256, /* of a message that needs no token */
    LEAST_COMPRESSED = 256,
    STREAM_INFER_RESPONSE = 2,
};

static bool infers(const struct grpc_exchange *exchange)
{
    return !exchange->headers.method->request;
}

static void free_exchange(struct grpc_exchange *exchange)
{
    message_clear(&exchange->response);
    buffer_free(&exchange->classes);
    msgpack_unpacked_destroy(&exchange->unpacked);
    reply_release(&exchange->reply);
    inference_free(exchange->inference);
    wire_free(exchange->request);
    buffer_free(&exchange->spare);
    buffer_free(&exchange->body);
    free(exchange->headers.token);
    free(exchange);
}

/* Every answer passes here. */
static opd_status finish(struct grpc_exchange *exchange, opd_error *error)
{
    (void)error;
    buffer_free(&exchange->body);
    buffer_trim(&exchange->spare);
    exchange->state = GRPC_ANSWERED;
    exchange->on_answer(exchange->owner);
    return OPD_OK;
}

/* The request's id tells the client which one has failed. */
static void write_stream_error(struct grpc_exchange *exchange)
{
    const Oip__InferRequest *request = (const Oip__InferRequest *)exchange->request;
    struct pack pack;

    pack_init(&pack);
    pack_map(&pack, NULL);
    pack_string(&pack, "error_message", exchange->error.message);
    pack_map(&pack, "infer_response");
    pack_string(&pack, "id", request ? request->id : NULL);
    pack_end(&pack);
    pack_end(&pack);
    /* If this fails, the error ends the stream. */
    (void)message_from_document(&exchange->response, &oip__stream_response__descriptor, &pack, 0,
                                NULL);
}

static void fail(struct grpc_exchange *exchange)
{
    opd_error *error = &exchange->error;

    log_debug("refused a gRPC request: %s: %s", opd_status_name(error->status), error->message);
    if (infers(exchange) && !exchange->counted) {
        api_count_refusal(exchange->api, error);
    }
    api_redact(exchange->api, &exchange->client->caller, exchange->headers.token, error);
    message_clear(&exchange->response);
    buffer_free(&exchange->spare);
    if (exchange->headers.method->kind == GRPC_STREAMING) {
        write_stream_error(exchange);
    }
    (void)finish(exchange, NULL);
}

static void run(struct grpc_exchange *exchange, grpc_step *step)
{
    exchange->state = GRPC_STEPPING;
    if (step(exchange, &exchange->error) != OPD_OK) {
        fail(exchange);
    }
}

/* The thread pool */

static void run_task(uv_work_t *work)
{
    struct grpc_exchange *exchange = work->data;

    exchange->outcome = exchange->task(exchange, &exchange->error);
}

static void after_task(uv_work_t *work, int status);

static void start_task(struct grpc_exchange *exchange)
{
    if (exchange) {
        exchange->work.data = exchange;
        (void)uv_queue_work(exchange->api->loop, &exchange->work, run_task, after_task);
    }
}

static void after_task(uv_work_t *work, int status)
{
    struct grpc_exchange *exchange = work->data;
    struct grpc_client *client = exchange->client;

    (void)status; /* only one that is released is cancelled */
    if (client) {
        TAILQ_REMOVE(&client->workers, exchange, work_link);
        start_task(TAILQ_FIRST(&client->workers));
    }
    if (exchange->released) {
        free_exchange(exchange);
    } else if (exchange->outcome != OPD_OK) {
        fail(exchange);
    } else {
        run(exchange, exchange->next);
    }
}

opd_status grpc_work(struct grpc_exchange *exchange, bool heavy, grpc_task *task, grpc_step *next,
                     opd_error *error)
{
    struct grpc_exchange_list *workers = &exchange->client->workers;

    if (!heavy) {
        return task(exchange, error) ? error->status : next(exchange, error);
    }
    exchange->task = task;
    exchange->next = next;
    exchange->state = GRPC_WORKING;
    TAILQ_INSERT_TAIL(workers, exchange, work_link);
    if (exchange == TAILQ_FIRST(workers)) {
        start_task(exchange);
    }
    return OPD_OK;
}

/* Calls */

static struct reply_address address_of(struct grpc_exchange *exchange)
{
    struct reply_address address = {.size = sizeof(void *)};

    memcpy(address.bytes, &exchange, address.size);
    return address;
}

static void deliver(struct rpc_caller *caller, const struct reply_address *address,
                    struct rpc_reply reply)
{
    struct grpc_exchange *exchange;

    (void)caller;
    memcpy(&exchange, address->bytes, sizeof(void *));
    exchange->reply = reply;
    if (!exchange->released) {
        run(exchange, exchange->next);
    }
}

void grpc_call(struct grpc_exchange *exchange, struct rpc_call *call, grpc_step *next)
{
    struct reply_address address = address_of(exchange);

    exchange->state = GRPC_CALLING;
    exchange->counted = true;
    exchange->next = next;
    api_submit(exchange->api, call, &address);
}

/* The client */

void grpc_client_init(struct grpc_client *client, struct api *api)
{
    *client = (struct grpc_client){.api = api};
    TAILQ_INIT(&client->workers);
    caller_init(&client->caller, api->scheduler, deliver);
    client->caller.admitted_in_drain = true;
    client->caller.times_wait_only = true; /* a stream keeps its deadline itself */
}

void grpc_client_fini(struct grpc_client *client)
{
    if (!TAILQ_EMPTY(&client->workers)) {
        TAILQ_FIRST(&client->workers)->client = NULL;
    }
    caller_leave(&client->caller);
}

size_t grpc_client_room(const struct grpc_client *client)
{
    return budget_for_request(client->api->memory, &client->caller.usage);
}

static opd_status check_room(const struct grpc_client *client, size_t size, opd_error *error)
{
    const struct memory_budget *memory = client->api->memory;

    if (size <= LIGHT_TEXT || size <= grpc_client_room(client)) {
        return OPD_OK;
    }
    return budget_refusal(memory, &client->caller.usage, size, budget_for_request(memory, NULL),
                          error);
}

opd_status grpc_client_buffer(struct grpc_client *client, struct body_buffer *buffer,
                              size_t capacity, opd_error *error)
{
    if (check_room(client, capacity, error) ||
        buffer_new(buffer, client->api->memory, FOR_REQUEST, capacity, error)) {
        return error->status;
    }
    shm_block_charge(buffer->block, &client->caller.usage.requests);
    return OPD_OK;
}

/* The request */

static size_t longest_message(const struct grpc_exchange *exchange)
{
    return infers(exchange) ? exchange->api->config->max_message_bytes
           : exchange->headers.method->right == RIGHT_NONE ? LONGEST_ANONYMOUS
                                                           : LONGEST_ENVELOPE;
}

static opd_status too_large(const struct grpc_exchange *exchange, opd_error *error)
{
    bool loads = exchange->headers.method->right == RIGHT_LOAD;

    return OPD_FAIL(error, OPD_TOO_LARGE, "the message %s more than %zu bytes%s",
                    exchange->length > longest_message(exchange) ? "has" : "expands to",
                    longest_message(exchange),
                    infers(exchange) ? " (--max-message-bytes)"
                    : loads          ? "; " ONLY_FROM_FOLDER
                                     : ", which is the limit for this method");
}

/* Those who lack a token take nothing from the budget while they send. */
static opd_status admit(struct grpc_exchange *exchange, opd_error *error)
{
    struct body_buffer *body = &exchange->body;

    exchange->state = GRPC_RECEIVING;
    if (exchange->length > longest_message(exchange)) {
        return too_large(exchange, error);
    }
    if (exchange->compressed && exchange->headers.coding == CODING_IDENTITY) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the message is compressed, but grpc-encoding does not say how");
    }
    if (exchange->headers.method->right == RIGHT_NONE) {
        body->data = body->heap = malloc(LONGEST_ANONYMOUS);
        body->capacity = LONGEST_ANONYMOUS;
        return body->data ? OPD_OK : OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    return OPD_OK;
}

struct grpc_exchange *grpc_exchange_new(struct grpc_client *client,
                                        const struct grpc_headers *headers, bool compressed,
                                        size_t length, void (*on_answer)(void *owner), void *owner)
{
    struct grpc_exchange *exchange = malloc(sizeof *exchange);
    char *token = headers->token ? strdup(headers->token) : NULL;

    if (!exchange || (headers->token && !token)) {
        free(exchange);
        free(token);
        return NULL;
    }
    *exchange = (struct grpc_exchange){
        .api = client->api,
        .client = client,
        .headers = *headers,
        .on_answer = on_answer,
        .owner = owner,
        .compressed = compressed,
        .length = length,
    };
    exchange->headers.token = token;
    client->exchange_count++;
    run(exchange, admit);
    return exchange;
}

void grpc_exchange_receive(struct grpc_exchange *exchange, const char *bytes, size_t size)
{
    struct body_buffer *body = &exchange->body;
    opd_error *error = &exchange->error;

    if (exchange->state != GRPC_RECEIVING || size == 0) {
        return;
    }
    if (size <= body->capacity - body->size) {
        if (bytes != body->data + body->size) {
            memcpy(body->data + body->size, bytes, size);
        }
        body->size += size;
    } else if (check_room(exchange->client, exchange->length - body->size, error) ||
               buffer_append(body, exchange->api->memory, bytes, size, exchange->length, true,
                             error)) {
        fail(exchange);
    } else {
        shm_block_charge(body->block, &exchange->client->caller.usage.requests);
    }
}

static opd_status serve(struct grpc_exchange *exchange, opd_error *error)
{
    const struct grpc_method *method = exchange->headers.method;
    struct byte_span body = {exchange->body.size ? exchange->body.data : "", exchange->body.size};
    opd_status status = method->request
                            ? wire_unpack(method->request, body, &exchange->request, error)
                            : infer_request_unpack(body, &exchange->request, error);

    return status ? status : method->serve(exchange, error);
}

/* The message is expanded twice, first to count, so that one past the limit takes no memory. */
static opd_status expand(struct grpc_exchange *exchange, opd_error *error)
{
    struct body_buffer *spare = &exchange->spare;
    opd_status status =
        coding_expand(exchange->headers.coding, exchange->body.data, exchange->body.size,
                      spare->data, spare->capacity, &spare->size, error);

    return status == OPD_TOO_LARGE ? too_large(exchange, error) : status;
}

static opd_status after_expanding(struct grpc_exchange *exchange, opd_error *error)
{
    buffer_free(&exchange->body);
    exchange->body = exchange->spare;
    exchange->spare = (struct body_buffer){0};
    return serve(exchange, error);
}

static opd_status after_counting(struct grpc_exchange *exchange, opd_error *error)
{
    size_t size = exchange->spare.size;
    opd_status status = grpc_client_buffer(exchange->client, &exchange->spare, size, error);

    return status ? status : grpc_work(exchange, size > LIGHT_TEXT, expand, after_expanding, error);
}

static opd_status count(struct grpc_exchange *exchange, opd_error *error)
{
    exchange->spare.capacity = longest_message(exchange);
    return grpc_work(exchange, exchange->spare.capacity > LIGHT_TEXT, expand, after_counting,
                     error);
}

void grpc_exchange_start(struct grpc_exchange *exchange)
{
    if (exchange->state == GRPC_RECEIVING) {
        run(exchange, exchange->compressed && exchange->length > 0 ? count : serve);
    }
}

void grpc_exchange_repeat(struct grpc_exchange *exchange)
{
    message_clear(&exchange->response);
    run(exchange, exchange->headers.method->serve);
}

void grpc_exchange_release(struct grpc_exchange *exchange, opd_status reason)
{
    struct grpc_client *client = exchange->client;

    exchange->released = true;
    client->exchange_count--;
    if (exchange->state == GRPC_CALLING) {
        struct reply_address address = address_of(exchange);

        caller_cancel(&client->caller, &address, reason);
    } else if (exchange->state == GRPC_WORKING && exchange == TAILQ_FIRST(&client->workers)) {
        (void)uv_cancel((uv_req_t *)&exchange->work);
        return;
    } else if (exchange->state == GRPC_WORKING) {
        TAILQ_REMOVE(&client->workers, exchange, work_link);
    }
    free_exchange(exchange);
}

/* The response */

static opd_status compress(struct grpc_exchange *exchange, opd_error *error)
{
    struct grpc_message *response = &exchange->response;
    struct body_buffer *spare = &exchange->spare;
    enum coding coding = exchange->headers.coding;

    (void)error;
    if (coding_pays(coding, response->parts + 1, response->count - 1)) {
        spare->size = coding_compress(coding, response->parts + 1, response->count - 1, spare->data,
                                      spare->capacity);
    }
    if (spare->size > 0) {
        message_replace(response, (struct byte_span){spare->data, spare->size});
    }
    return OPD_OK;
}

/* Every client accepts compression, so only one that uses it itself gets it. A response goes as it
 * is if it would hardly shrink, or if the budget has no room for a second. */
opd_status grpc_send(struct grpc_exchange *exchange, opd_error *error)
{
    struct grpc_message *response = &exchange->response;

    if (exchange->headers.method->kind == GRPC_STREAMING) {
        message_nest(response, STREAM_INFER_RESPONSE);
    }
    if (response->size > INT32_MAX) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the answer has %zu bytes, and protobuf holds less than 2 GiB",
                        response->size);
    }
    if (exchange->headers.coding != CODING_IDENTITY && response->size >= LEAST_COMPRESSED &&
        buffer_new(&exchange->spare, exchange->api->memory, FOR_REPLY, response->size, NULL) ==
            OPD_OK) {
        shm_block_charge(exchange->spare.block, &exchange->client->caller.usage.replies);
        return grpc_work(exchange, response->size > LIGHT_TEXT, compress, finish, error);
    }
    return finish(exchange, error);
}

opd_status grpc_send_document(struct grpc_exchange *exchange,
                              const ProtobufCMessageDescriptor *descriptor, struct pack *pack,
                              opd_error *error)
{
    pack_end(pack);
    opd_status status = message_from_document(&exchange->response, descriptor, pack, 0, error);
    return status ? status : grpc_send(exchange, error);
}
