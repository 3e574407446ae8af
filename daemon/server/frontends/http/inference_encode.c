/* Writes the response for a native reply. A worker wrote that, so its form is checked as it is
 * read.
 *
 * The writer's memory gets the classes that go as binary data first, since the JSON must give their
 * sizes, and then the JSON. */
#include <inttypes.h>

#include "daemon/server/frontends/http/inference.h"
#include "daemon/server/frontends/http/json_tensor.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/text.h"

/* One output of the response. */
struct result {
    struct http_span name;
    bool binary;
    const msgpack_object *classes; /* for each sample a list; or NULL for the tensor */
    opd_tensor tensor;             /* with the shape that the client sees */
    struct http_span bytes;
};

static const msgpack_object_array *items_of(const msgpack_object *object)
{
    static const msgpack_object_array none;

    return object && object->type == MSGPACK_OBJECT_ARRAY ? &object->via.array : &none;
}

static struct http_span text_of(const msgpack_object *object)
{
    bool is_text = object && object->type == MSGPACK_OBJECT_STR;

    return is_text ? (struct http_span){object->via.str.ptr, object->via.str.size}
                   : (struct http_span){0};
}

static opd_status malformed(opd_error *error)
{
    return OPD_FAIL(error, OPD_INTERNAL, "the worker's reply is malformed");
}

static opd_status read_tensor(struct result *result, const msgpack_object *object,
                              const struct infer_layout *layout, opd_error *error)
{
    opd_tensor *tensor = &result->tensor;

    if (!object || unpack_tensor(object, TENSOR_IN_REPLY, SIZE_MAX, tensor, error) != OPD_OK ||
        !opd_tensor_is_dense(tensor,
                             tensor->rank == layout->rank ? layout->format : OPD_CONTIGUOUS)) {
        return malformed(error);
    }
    result->bytes = (struct http_span){tensor->data, opd_tensor_bytes(tensor)};
    if (layout->rank > 0 && layout->rank == tensor->rank) {
        int64_t channels = tensor->shape[1];

        memmove(tensor->shape + 1, tensor->shape + 2, (size_t)(tensor->rank - 2) * sizeof channels);
        tensor->shape[tensor->rank - 1] = channels;
    }
    if (!result->binary && !result->classes && !datatype_fits_json(tensor->dtype)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "output \"%.*s\": JSON cannot carry %s; ask for it as binary data",
                        (int)result->name.size, result->name.data, datatype_name(tensor->dtype));
    }
    return OPD_OK;
}

/* "score:index:label", as Triton has it; before it its length, or around it quotes. */
static void write_class(struct json_writer *writer, const msgpack_object *class, opd_dtype dtype,
                        bool binary)
{
    bool is_float = dtype == OPD_FLOAT32 || dtype == OPD_FLOAT64 || !datatype_fits_json(dtype);
    struct http_span label = text_of(unpack_find(class, "label"));
    char numbers[400];
    double score = 0;
    int64_t index = 0;

    (void)unpack_double(unpack_find(class, "score"), &score);
    (void)unpack_int(unpack_find(class, "index"), &index);
    (void)snprintf(numbers, sizeof numbers, "%.*f:%" PRId64 "%s", is_float ? 6 : 0, score, index,
                   label.size > 0 ? ":" : "");
    if (binary) {
        uint32_t size = (uint32_t)(strlen(numbers) + label.size);

        write_bytes(writer, &size, sizeof size);
        write_text(writer, numbers);
        write_bytes(writer, label.data, label.size);
    } else {
        write_format(writer, "\"%s", numbers);
        write_escaped(writer, label.data, label.size);
        write_text(writer, "\"");
    }
}

static void write_classes(struct json_writer *writer, const struct result *result)
{
    const msgpack_object_array *samples = items_of(result->classes);

    for (uint32_t sample = 0; sample < samples->size; sample++) {
        const msgpack_object_array *classes = items_of(&samples->ptr[sample]);

        for (uint32_t i = 0; i < classes->size; i++) {
            write_text(writer, !result->binary && sample + i > 0 ? "," : "");
            write_class(writer, &classes->ptr[i], result->tensor.dtype, result->binary);
        }
    }
}

/* Puts the classes in the tensor's place. Only a model that batches shows the axis of one sample.
 */
static void settle_classes(struct json_writer *writer, struct result *result, bool batches)
{
    const msgpack_object_array *samples = items_of(result->classes);
    opd_tensor *tensor = &result->tensor;
    size_t start = writer->size;

    tensor->rank = samples->size != 1 || batches ? 2 : 1;
    tensor->shape[0] = samples->size;
    tensor->shape[tensor->rank - 1] = samples->size > 0 ? items_of(samples->ptr)->size : 0;
    if (result->binary) {
        write_classes(writer, result);
        result->bytes.data = writer_is_full(writer) ? NULL : writer->data + start;
        result->bytes.size = writer->size - start;
    }
}

static opd_status find_result(const struct inference *inference, const msgpack_object *reply,
                              size_t index, struct result *result, opd_error *error)
{
    const msgpack_object *outputs = unpack_find(reply, "outputs");

    if (inference->output_count == 0) {
        const msgpack_object_kv *pair = &outputs->via.map.ptr[index];

        *result = (struct result){.name = text_of(&pair->key), .binary = inference->binary};
        return read_tensor(result, &pair->val, inference->reorder, error);
    }
    const struct infer_output *output = &inference->outputs[index];
    *result = (struct result){
        .name = {output->name, strlen(output->name)},
        .binary = output->binary,
        .classes = unpack_find(unpack_find(reply, "classes"), output->name),
    };
    return read_tensor(result, unpack_find(outputs, output->name), inference->reorder, error);
}

static void write_result(struct json_writer *writer, const struct result *result)
{
    const opd_tensor *tensor = &result->tensor;

    write_text(writer, "{\"name\":\"");
    write_escaped(writer, result->name.data, result->name.size);
    write_format(writer, "\",\"datatype\":\"%s\",\"shape\":%s,",
                 result->classes ? "BYTES" : datatype_name(tensor->dtype),
                 list_text(tensor->rank, tensor->shape).text);
    if (result->binary) {
        write_format(writer, "\"parameters\":{\"binary_data_size\":%zu}", result->bytes.size);
    } else if (result->classes) {
        write_text(writer, "\"data\":[");
        write_classes(writer, result);
        write_text(writer, "]");
    } else {
        write_text(writer, "\"data\":");
        elements_write(writer, tensor->dtype, result->bytes.data,
                       (size_t)opd_shape_count(tensor->rank, tensor->shape));
    }
    write_text(writer, "}");
}

/* A parameter cannot be an array or an object, so one of those goes as its JSON in a string. */
static bool write_parameter(struct json_writer *writer, const msgpack_object *value)
{
    struct json_writer inner = {0};

    if (value->type != MSGPACK_OBJECT_ARRAY && value->type != MSGPACK_OBJECT_MAP) {
        write_object(writer, value);
        return true;
    }
    write_object(&inner, value);
    inner = (struct json_writer){.data = malloc(inner.size), .capacity = inner.size};
    if (!inner.data) {
        return false;
    }
    write_object(&inner, value);
    write_string(writer, inner.data, inner.size);
    free(inner.data);
    return true;
}

static opd_status write_parameters(struct json_writer *writer, const struct inference *inference,
                                   const msgpack_object *info, opd_error *error)
{
    const char *separator = "";

    write_text(writer, "\"parameters\":{");
    if (inference->layout->rank > 0) {
        write_format(writer, "\"layout\":\"%s\"", inference->layout->name);
        separator = ",";
    }
    for (uint32_t i = 0; i < info->via.map.size; i++) {
        const msgpack_object_kv *pair = &info->via.map.ptr[i];

        if (pair->val.type == MSGPACK_OBJECT_NIL || unpack_equals(&pair->key, "version")) {
            continue;
        }
        write_text(writer, separator);
        write_object(writer, &pair->key);
        write_text(writer, ":");
        if (!write_parameter(writer, &pair->val)) {
            return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
        }
        separator = ",";
    }
    write_text(writer, "},");
    return OPD_OK;
}

static void write_model(struct json_writer *writer, const char *model, const msgpack_object *info)
{
    write_text(writer, "{\"model_name\":");
    write_string(writer, model, strlen(model));
    write_text(writer, ",\"model_version\":\"");
    write_object(writer, unpack_find(info, "version"));
    write_text(writer, "\",");
}

static opd_status write_json(struct json_writer *writer, const struct inference *inference,
                             const char *model, const msgpack_object *info,
                             const struct result *results, size_t count, opd_error *error)
{
    write_model(writer, model, info);
    if (inference->id) {
        write_text(writer, "\"id\":");
        write_string(writer, inference->id, strlen(inference->id));
        write_text(writer, ",");
    }
    opd_status status = write_parameters(writer, inference, info, error);
    write_text(writer, "\"outputs\":[");
    for (size_t i = 0; i < count; i++) {
        write_text(writer, i > 0 ? "," : "");
        write_result(writer, &results[i]);
    }
    write_text(writer, "]}\n");
    return status;
}

static opd_status assemble(struct http_response *response, struct http_span json,
                           const struct result *results, size_t count, opd_error *error)
{
    response->parts = calloc(count + 1, sizeof *response->parts);
    if (!response->parts) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    response->parts[response->part_count++] = (struct MHD_IoVec){json.data, json.size};
    for (size_t i = 0; i < count; i++) {
        if (results[i].binary) {
            response->parts[response->part_count++] =
                (struct MHD_IoVec){results[i].bytes.data, results[i].bytes.size};
            response->json_size = json.size;
        }
    }
    response->type = response->json_size ? "application/octet-stream" : TYPE_JSON;
    return OPD_OK;
}

static opd_status encode_photograph(struct json_writer *writer, const char *model,
                                    const msgpack_object *reply, struct http_response *response,
                                    opd_error *error)
{
    const msgpack_object_array *samples = items_of(unpack_find(reply, "classes"));

    if (samples->size != 1) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the model's output has %" PRIu32 " rows for one photograph, so it is no "
                        "classifier; use /infer",
                        samples->size);
    }
    write_model(writer, model, unpack_find(reply, "info"));
    write_text(writer, "\"classes\":");
    write_object(writer, samples->ptr);
    write_text(writer, "}\n");
    response->whole = (struct MHD_IoVec){writer->data, writer->size};
    response->type = TYPE_JSON;
    return OPD_OK;
}

static bool is_map(const msgpack_object *object)
{
    return object && object->type == MSGPACK_OBJECT_MAP;
}

opd_status inference_encode(const struct inference *inference, const char *model,
                            const msgpack_object *reply, struct json_writer *writer,
                            struct http_response *response, opd_error *error)
{
    const msgpack_object *outputs = unpack_find(reply, "outputs");
    const msgpack_object *info = unpack_find(reply, "info");

    if (!is_map(outputs) || !is_map(info)) {
        return malformed(error);
    }
    if (inference->top_k > 0) {
        return encode_photograph(writer, model, reply, response, error);
    }
    size_t count = inference->output_count ? inference->output_count : outputs->via.map.size;
    struct result *results = calloc(count + 1, sizeof *results);
    opd_status status = results ? OPD_OK : OPD_FAIL(error, OPD_OVERLOADED, "out of memory");

    for (size_t i = 0; status == OPD_OK && i < count; i++) {
        status = find_result(inference, reply, i, &results[i], error);
        if (status == OPD_OK && results[i].classes) {
            settle_classes(writer, &results[i], inference->batches);
        }
    }
    size_t start = writer->size;
    status = status ? status : write_json(writer, inference, model, info, results, count, error);
    if (status == OPD_OK && !writer_is_full(writer)) {
        struct http_span json = {writer->data + start, writer->size - start};

        status = assemble(response, json, results, count, error);
    }
    free(results);
    return status;
}
