/* The steps of an inference: decode, translate, call, measure, encode. */
#include "daemon/base/size.h"
#include "daemon/server/http/inference.h"
#include "daemon/server/http/intake.h"
#include "daemon/server/server.h"
#include "proto/text.h"

/* The parameters that the query may give too. */
static const struct {
    const char *key;
    bool is_text;
} query_keys[] = {
    {"layout", true},  {"color", true},    {"device", true},    {"output", true},
    {"strict", false}, {"timeout", false}, {"priority", false}, {"top_k", false},
};

static opd_status encode(struct exchange *exchange, opd_error *error)
{
    struct buffer *text = &exchange->answer.text;
    struct writer writer = {.data = text->data, .capacity = text->capacity};
    opd_status status =
        inference_encode(exchange->inference, exchange->target.model, &exchange->unpacked.data,
                         &writer, &exchange->answer, error);

    text->size = writer.size;
    if (status == OPD_OK && text->data && writer_is_full(&writer)) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the answer's JSON would have more than %zu bytes (--max-message-bytes); "
                        "ask for the outputs as binary data",
                        text->capacity);
    }
    return status;
}

static void after_measuring(struct exchange *exchange)
{
    struct buffer *text = &exchange->answer.text;
    size_t size = size_min(text->size, exchange->server->config->max_message_bytes);

    if (buffer_new(text, exchange->server, FOR_REPLY, size, &exchange->error) == OPD_OK) {
        exchange_work(exchange, size > LIGHT_TEXT, encode, exchange_send);
    } else {
        exchange_fail(exchange, &exchange->error);
    }
}

static opd_status measure(struct exchange *exchange, opd_error *error)
{
    opd_status status = exchange_read_reply(exchange, error);

    /* The native advice is to send a `format`, which this protocol lacks. */
    if (status == OPD_INVALID_ARGUMENT && strstr(error->message, "with format \"channels_last")) {
        error_append(error,
                     "; over HTTP, keep your shape and set the parameter \"layout\" to NHWC, "
                     "or NDHWC for volumes");
    }
    return status ? status : encode(exchange, error);
}

static void after_calling(struct exchange *exchange)
{
    bool heavy = inference_has_classes(exchange->inference) && exchange->reply.size > LIGHT_TEXT;

    exchange_work(exchange, heavy, measure, after_measuring);
}

static void after_translating(struct exchange *exchange)
{
    struct buffer *message = &exchange->spare;
    struct call *call = call_adopt(exchange->server, message->slot, message->data,
                                   message->capacity, &exchange->error);

    buffer_free(&exchange->body);
    if (call) {
        *message = (struct buffer){0};
        exchange_call(exchange, call, after_calling);
    } else {
        exchange_fail(exchange, &exchange->error);
    }
}

/* Into exchange->spare. While that is empty, this only finds the message's size. */
static opd_status translate(struct exchange *exchange, opd_error *error)
{
    struct pack pack;

    pack_init_fixed(&pack, exchange->spare.data, exchange->spare.capacity);
    exchange_pack_request(exchange, "infer", &pack);
    opd_status status = inference_pack(exchange->inference, &pack, error);
    exchange->spare.size = pack.size;
    return status;
}

/* The message takes the body's place if it can, so that the last tensor need not move. Sets *moved
 * to about the bytes that must. */
static opd_status place_message(struct exchange *exchange, size_t *moved, opd_error *error)
{
    const struct inference *inference = exchange->inference;
    size_t limit = exchange->server->config->max_message_bytes;
    struct buffer *body = &exchange->body;
    size_t size = exchange->spare.size;

    *moved = size;
    if (size > limit) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the inputs make a message of %zu bytes; the limit is %zu "
                        "(--max-message-bytes)",
                        size, limit);
    }
    if (body->slot && size <= BUFFER_LEAD + body->size && inference->input_count > 0 &&
        inference_text_size(inference) == 0) {
        exchange->spare = (struct buffer){
            .data = body->data + body->size - size,
            .capacity = size,
            .slot = body->slot,
        };
        *body = (struct buffer){0};
        *moved -= inference->inputs[inference->input_count - 1].source.size;
        return OPD_OK;
    }
    opd_status status = buffer_new(&exchange->spare, exchange->server, FOR_REQUEST, size, error);
    return status || exchange->spare.slot ? status : server_memory_refusal(exchange->server, error);
}

static void after_decoding(struct exchange *exchange)
{
    opd_error *error = &exchange->error;
    size_t moved = 0;

    if (translate(exchange, error) != OPD_OK || place_message(exchange, &moved, error) != OPD_OK) {
        exchange_fail(exchange, error);
        return;
    }
    exchange_work(exchange,
                  moved > LIGHT_COPY || inference_text_size(exchange->inference) > LIGHT_TEXT,
                  translate, after_translating);
}

static opd_status decode(struct exchange *exchange, opd_error *error)
{
    return inference_decode(exchange->inference, error);
}

static opd_status read_query(const struct exchange *exchange, json_t *parameters, opd_error *error)
{
    for (size_t i = 0; i < COUNT_OF(query_keys); i++) {
        const char *text = exchange_query(exchange, query_keys[i].key);
        json_t *value =
            text && !query_keys[i].is_text ? json_loads(text, JSON_DECODE_ANY, NULL) : NULL;

        if (text && json_object_set_new(parameters, query_keys[i].key,
                                        value ? value : json_string(text)) != 0) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s in the query is not UTF-8",
                            query_keys[i].key);
        }
    }
    return OPD_OK;
}

/* Makes exchange->inference, and finds the model, which holds until the loop next turns. */
static opd_status begin(struct exchange *exchange, struct model **model, opd_error *error)
{
    struct inference *inference = calloc(1, sizeof *inference);

    exchange->inference = inference;
    if (!inference || !(inference->parameters = json_object())) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    opd_status status = models_find(&exchange->server->models, exchange->target.model,
                                    exchange->target.version, model, error);
    if (status != OPD_OK) {
        return status;
    }
    inference->body =
        (struct span){exchange->body.size ? exchange->body.data : "", exchange->body.size};
    inference->batches = (*model)->interface.batchable;
    return read_query(exchange, inference->parameters, error);
}

static void go_on_unless_failed(struct exchange *exchange, opd_status status)
{
    if (status == OPD_OK) {
        after_decoding(exchange);
    } else {
        exchange_fail(exchange, &exchange->error);
    }
}

void serve_infer(struct exchange *exchange)
{
    opd_error *error = &exchange->error;
    struct model *model = NULL;
    size_t json_size;

    if (begin(exchange, &model, error) != OPD_OK ||
        intake_size(exchange, HEADER_JSON_SIZE, &json_size, error) != OPD_OK) {
        exchange_fail(exchange, error);
    } else if (json_size == 0) {
        go_on_unless_failed(exchange,
                            inference_decode_raw(exchange->inference, &model->interface, error));
    } else if (json_size != SIZE_MAX && json_size > exchange->body.size) {
        opd_error_set(error, OPD_INVALID_ARGUMENT,
                      HEADER_JSON_SIZE " is %zu, but the body has only %zu bytes", json_size,
                      exchange->body.size);
        exchange_fail(exchange, error);
    } else {
        exchange->inference->json_size = size_min(json_size, exchange->body.size);
        exchange_work(exchange, exchange->inference->json_size > LIGHT_TEXT, decode,
                      after_decoding);
    }
}

void serve_classify(struct exchange *exchange)
{
    opd_error *error = &exchange->error;
    struct model *model = NULL;
    opd_status status = begin(exchange, &model, error);

    if (status == OPD_OK) {
        status = inference_decode_photograph(exchange->inference, &model->interface, error);
    }
    go_on_unless_failed(exchange, status);
}
