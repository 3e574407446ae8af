/* detect, segment, embed and render: the body is a picture's file, and the query has the options.
 */
#include "daemon/base/number.h"
#include "daemon/base/size.h"
#include "daemon/server/frontends/http/inference_body.h"
#include "daemon/server/frontends/http/json_tensor.h"
#include "daemon/server/frontends/http/route_handlers.h"
#include "daemon/server/frontends/oip/inference_rules.h"

/* Keys of the query that go into the native request, where they are checked. */
static const struct {
    const char *key;
    bool is_text;
} native_keys[] = {
    {"min_score", false}, {"iou", false},  {"max_detections", false}, {"agnostic", false},
    {"masks", false},     {"draw", false}, {"decoder", true},         {"output", true},
};

static enum task_type task_of(const struct http_exchange *exchange)
{
    const char *name = strrchr(exchange->target.route->path, '/') + 1;
    enum task_type type = TASK_DETECT;

    while (strcmp(task_name(type), name) != 0) {
        type++;
    }
    return type;
}

static void write_tensor(struct json_writer *writer, const msgpack_object *object,
                         const opd_tensor *tensor)
{
    write_format(writer, "{\"dtype\":\"%s\",\"shape\":", opd_dtype_name(tensor->dtype));
    write_object(writer, unpack_find(object, "shape"));
    write_text(writer, ",\"data\":");
    elements_write(writer, tensor->dtype, tensor->data,
                   (size_t)opd_shape_count(tensor->rank, tensor->shape));
    write_text(writer, "}");
}

/* As write_object(), but for the tensors among a pipeline's results. */
/* NOLINTNEXTLINE(misc-no-recursion): UNPACK_MAX_DEPTH bounds it */
static void write_detections(struct json_writer *writer, const msgpack_object *object)
{
    bool is_map = object && object->type == MSGPACK_OBJECT_MAP;
    opd_tensor tensor;
    opd_error ignored;

    if (unpack_find(object, "dtype") &&
        !unpack_tensor(object, TENSOR_IN_REPLY, SIZE_MAX, &tensor, &ignored) &&
        opd_tensor_is_dense(&tensor, OPD_CONTIGUOUS)) {
        write_tensor(writer, object, &tensor);
        return;
    }
    if (!is_map && !unpack_item(object, 0)) {
        write_object(writer, object);
        return;
    }
    write_text(writer, is_map ? "{" : "[");
    for (uint32_t i = 0; i < (is_map ? object->via.map.size : object->via.array.size); i++) {
        write_text(writer, i > 0 ? "," : "");
        if (is_map) {
            write_object(writer, &object->via.map.ptr[i].key);
            write_text(writer, ":");
        }
        write_detections(writer, is_map ? &object->via.map.ptr[i].val : unpack_item(object, i));
    }
    write_text(writer, is_map ? "}" : "]");
}

/* NULL unless the result is a PNG file. */
static const msgpack_object_bin *find_file(const msgpack_object *reply)
{
    const msgpack_object *files = unpack_find(reply, "pictures");
    const msgpack_object *file = unpack_item(files ? files : unpack_find(reply, "class_maps"), 0);

    return file && file->type == MSGPACK_OBJECT_BIN ? &file->via.bin : NULL;
}

static opd_status write_file(struct json_writer *writer, const msgpack_object_bin *file,
                             opd_error *error)
{
    gnutls_datum_t text;

    if (gnutls_base64_encode2(&(gnutls_datum_t){(unsigned char *)file->ptr, file->size}, &text)) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    write_text(writer, "\"png\":\"");
    write_bytes(writer, text.data, text.size);
    write_text(writer, "\"");
    gnutls_free(text.data);
    return OPD_OK;
}

/* Short of the size that the writer has, this only measures. */
static opd_status write_results(struct http_exchange *exchange, opd_error *error)
{
    const msgpack_object *reply = &exchange->unpacked.data;
    const msgpack_object *embedding = unpack_item(unpack_find(reply, "embeddings"), 0);
    struct body_buffer *text = &exchange->response.text;
    struct json_writer writer = {.data = text->data, .capacity = text->capacity};
    opd_tensor vector = {0};

    if (embedding && unpack_tensor(embedding, TENSOR_IN_REPLY, SIZE_MAX, &vector, error)) {
        return error->status;
    }
    inference_write_model(&writer, exchange->target.model, unpack_find(reply, "info"));
    inference_write_profile(&writer, exchange->inference, unpack_find(reply, "info"));
    if (find_file(reply)) {
        if (write_file(&writer, find_file(reply), error)) {
            return error->status;
        }
    } else if (embedding) {
        write_text(&writer, "\"embedding\":[");
        for (size_t i = 0; i < opd_tensor_bytes(&vector) / sizeof(float); i++) {
            float value;

            memcpy(&value, (const char *)vector.data + i * sizeof value, sizeof value);
            write_text(&writer, i > 0 ? "," : "");
            write_object(&writer, &(msgpack_object){MSGPACK_OBJECT_FLOAT64, {.f64 = value}});
        }
        write_text(&writer, "]");
    } else {
        write_text(&writer, "\"detections\":");
        write_detections(&writer, unpack_item(unpack_find(reply, "detections"), 0));
    }
    write_text(&writer, "}\n");
    text->size = writer.size;
    exchange->response.whole = (struct byte_span){text->data, text->size};
    exchange->response.type = TYPE_JSON;
    return OPD_OK;
}

static opd_status read_results(struct http_exchange *exchange, opd_error *error)
{
    if (exchange_read_reply(exchange, error)) {
        return error->status;
    }
    const msgpack_object_bin *file = find_file(&exchange->unpacked.data);
    if (!file || exchange->inference->profile) {
        return write_results(exchange, error);
    }
    exchange->response.whole = (struct byte_span){file->ptr, file->size};
    exchange->response.type = "image/png";
    return OPD_OK;
}

static opd_status after_reading(struct http_exchange *exchange, opd_error *error)
{
    struct body_buffer *text = &exchange->response.text;
    size_t limit = exchange->api->config->max_message_bytes;
    size_t size = text->size;

    if (size == 0) {
        return exchange_send(exchange, error);
    }
    if (size > limit) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the answer's JSON would have %zu bytes; the limit is %zu "
                        "(--max-message-bytes)",
                        size, limit);
    }
    return buffer_new(text, exchange->api->memory, FOR_REPLY, size, error)
               ? error->status
               : exchange_work(exchange, size > LIGHT_TEXT, write_results, exchange_send, error);
}

static opd_status after_calling(struct http_exchange *exchange, opd_error *error)
{
    return exchange_work(exchange, exchange->reply.size > LIGHT_TEXT, read_results, after_reading,
                         error);
}

static opd_status after_copying(struct http_exchange *exchange, opd_error *error)
{
    return exchange_call_spare(exchange, after_calling, error);
}

/* The file is the message's last item. */
static opd_status copy_file(struct http_exchange *exchange, opd_error *error)
{
    const struct body_buffer *body = &exchange->body;

    (void)error;
    memcpy(exchange->spare.data + exchange->spare.capacity - body->size, body->data, body->size);
    return OPD_OK;
}

/* What is neither a number nor a switch stays text, for the request's parser to refuse by name. */
static void pack_value(struct pack *pack, const char *key, const char *text, bool is_text)
{
    char *end;
    size_t count;
    double number = strtod(text, &end);
    bool flag;

    if (!is_text && number_count(text, 0, INT64_MAX, &count)) {
        pack_int(pack, key, (int64_t)count);
    } else if (!is_text && end > text && !*end) {
        pack_double(pack, key, number);
    } else if (!is_text && key && value_boolean(text, &flag)) {
        pack_bool(pack, key, flag);
    } else {
        pack_string(pack, key, text);
    }
}

/* Indices and labels, with commas between them. */
static bool pack_classes(struct pack *pack, const char *list)
{
    char *copy = strdup(list);
    char *rest = copy;

    pack_array(pack, "classes");
    for (const char *item; (item = strsep(&rest, ","));) {
        pack_value(pack, NULL, item, item[strspn(item, "0123456789")] != '\0');
    }
    pack_end(pack);
    bool copied = copy != NULL;
    free(copy);
    return copied;
}

/* Into exchange->spare, but for the file's bytes. While that is empty, this only finds the size. */
static opd_status translate(struct http_exchange *exchange, const struct served_model *model,
                            opd_error *error)
{
    const struct inference *inference = exchange->inference;
    const char *classes = exchange_query(exchange, "classes");
    enum task_type type = task_of(exchange);
    struct pack pack;

    pack_init_fixed(&pack, exchange->spare.data, exchange->spare.capacity);
    exchange_pack_request(exchange, task_name(type), &pack);
    pack_string(&pack, "device", inference->device);
    /* A pipeline has no plan, and its `info` always has the times of its steps. */
    pack_bool(&pack, "profile", inference->profile && !model->settings.pipeline);
    pack_int(&pack, "priority", inference->priority);
    pack_int_or_nil(&pack, "timeout_ms", inference->timeout_ms > 0, inference->timeout_ms);
    if (type != TASK_EMBED) {
        pack_bool(&pack, "png", true);
    }
    for (size_t i = 0; i < COUNT_OF(native_keys); i++) {
        const char *text = exchange_query(exchange, native_keys[i].key);

        if (text) {
            pack_value(&pack, native_keys[i].key, text, native_keys[i].is_text);
        }
    }
    if (classes && !pack_classes(&pack, classes)) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    pack_array(&pack, "inputs");
    pack_map(&pack, NULL);
    pack_string(&pack, "frame", exchange_query(exchange, "frame"));
    (void)pack_bin(&pack, "image", exchange->body.size);
    pack_end(&pack);
    pack_end(&pack);
    pack_end(&pack);
    exchange->spare.size = pack.size;
    return OPD_OK;
}

opd_status serve_task(struct http_exchange *exchange, opd_error *error)
{
    struct json_reader reader = {OPD_OK, error};
    struct served_model *model = NULL;
    bool heavy;

    if (inference_begin(exchange, &model, error)) {
        return error->status;
    }
    if (exchange->body.size == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the body is empty; expected a picture's file, as curl --data-binary @FILE "
                        "sends it");
    }
    inference_read_options(&reader, exchange->inference);
    exchange->inference->profile =
        read_flag(&reader, exchange->inference->parameters, "profile", false);
    if (reader.status || translate(exchange, model, error) ||
        native_place_message(exchange->inference, exchange->api->memory, &(struct body_buffer){0},
                             &exchange->spare, &heavy, error) ||
        translate(exchange, model, error)) {
        return error->status;
    }
    return exchange_work(exchange, heavy, copy_file, after_copying, error);
}
