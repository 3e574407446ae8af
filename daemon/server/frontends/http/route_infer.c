/* The steps of an inference: decode, translate, call, measure, encode. */
#include "daemon/base/size.h"
#include "daemon/server/frontends/http/inference_body.h"
#include "daemon/server/frontends/http/route_handlers.h"
#include "proto/util/text.h"

/* The parameters that the query may give too. */
static const struct {
    const char *key;
    bool is_text;
} query_keys[] = {
    {"layout", true},   {"color", true},    {"device", true},    {"output", true},
    {"strict", false},  {"timeout", false}, {"priority", false}, {"top_k", false},
    {"profile", false}, {"frame", true},
};

static opd_status encode(struct http_exchange *exchange, opd_error *error)
{
    struct body_buffer *text = &exchange->response.text;
    struct json_writer writer = {.data = text->data, .capacity = text->capacity};
    opd_status status =
        inference_encode(exchange->inference, exchange->target.model, &exchange->unpacked.data,
                         &writer, &exchange->response, error);

    text->size = writer.size;
    if (status == OPD_OK && text->data && writer_is_full(&writer)) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the answer's JSON would have more than %zu bytes (--max-message-bytes); "
                        "ask for the outputs as binary data",
                        text->capacity);
    }
    return status;
}

static opd_status after_measuring(struct http_exchange *exchange, opd_error *error)
{
    struct body_buffer *text = &exchange->response.text;
    size_t size = size_min(text->size, exchange->api->config->max_message_bytes);
    opd_status status = buffer_new(text, exchange->api->memory, FOR_REPLY, size, error);

    return status ? status
                  : exchange_work(exchange, size > LIGHT_TEXT, encode, exchange_send, error);
}

static opd_status measure(struct http_exchange *exchange, opd_error *error)
{
    opd_status status = exchange_read_reply(exchange, error);

    /* The native advice is to send a `format`, which this protocol lacks. */
    if (status != OPD_OK && exchange->reply.fault == REQUEST_FAULT_CHANNELS_LAST) {
        error_append(error, "; over HTTP, " LAYOUT_ADVICE);
    }
    return status ? status : encode(exchange, error);
}

static opd_status after_calling(struct http_exchange *exchange, opd_error *error)
{
    bool heavy = inference_has_classes(exchange->inference) && exchange->reply.size > LIGHT_TEXT;

    return exchange_work(exchange, heavy, measure, after_measuring, error);
}

static opd_status after_translating(struct http_exchange *exchange, opd_error *error)
{
    return exchange_call_spare(exchange, after_calling, error);
}

/* Into exchange->spare. While that is empty, this only finds the message's size. */
static opd_status translate(struct http_exchange *exchange, opd_error *error)
{
    struct pack pack;

    pack_init_fixed(&pack, exchange->spare.data, exchange->spare.capacity);
    exchange_pack_request(exchange, "infer", &pack);
    opd_status status = inference_pack(exchange->inference, &pack, error);
    exchange->spare.size = pack.size;
    return status;
}

static opd_status after_decoding(struct http_exchange *exchange, opd_error *error)
{
    bool heavy = false;

    if (translate(exchange, error) ||
        native_place_message(exchange->inference, exchange->api->memory, &exchange->body,
                             &exchange->spare, &heavy, error)) {
        return error->status;
    }
    return exchange_work(exchange, heavy, translate, after_translating, error);
}

static opd_status decode(struct http_exchange *exchange, opd_error *error)
{
    return inference_decode(exchange->inference, error);
}

static opd_status read_query(const struct http_exchange *exchange, json_t *parameters,
                             opd_error *error)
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

opd_status inference_begin(struct http_exchange *exchange, struct served_model **model,
                           opd_error *error)
{
    struct inference *inference = inference_new();

    exchange->inference = inference;
    if (!inference) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    opd_status status = models_find(exchange->api->models, exchange->target.model,
                                    exchange->target.version, model, error);
    if (status != OPD_OK) {
        return status;
    }
    inference->body =
        (struct byte_span){exchange->body.size ? exchange->body.data : "", exchange->body.size};
    inference_note_model(inference, &(*model)->interface, &(*model)->settings);
    return read_query(exchange, inference->parameters, error);
}

opd_status serve_infer(struct http_exchange *exchange, opd_error *error)
{
    struct served_model *model = NULL;
    size_t json_size;

    if (inference_begin(exchange, &model, error) ||
        exchange_header_size(exchange, HEADER_JSON_SIZE, &json_size, error)) {
        return error->status;
    }
    if (json_size == 0) {
        return inference_decode_raw(exchange->inference, &model->interface, error)
                   ? error->status
                   : after_decoding(exchange, error);
    }
    if (json_size != SIZE_MAX && json_size > exchange->body.size) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        HEADER_JSON_SIZE " is %zu, but the body has only %zu bytes", json_size,
                        exchange->body.size);
    }
    exchange->inference->json_size = size_min(json_size, exchange->body.size);
    return exchange_work(exchange, exchange->inference->json_size > LIGHT_TEXT, decode,
                         after_decoding, error);
}

opd_status serve_classify(struct http_exchange *exchange, opd_error *error)
{
    struct served_model *model = NULL;
    opd_status status = inference_begin(exchange, &model, error);

    status = status ? status
                    : inference_decode_photograph(exchange->inference, &model->interface, error);
    return status ? status : after_decoding(exchange, error);
}
