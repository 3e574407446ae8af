/* Writes the response for a native reply.
 *
 * The writer's memory gets the classes that go as binary data first, since the JSON must give their
 * sizes, and then the JSON. */
#include <inttypes.h>

#include "daemon/server/frontends/http/inference_body.h"
#include "daemon/server/frontends/http/json_tensor.h"
#include "daemon/server/frontends/oip/results.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/text.h"

static void write_result(struct json_writer *writer, const struct infer_result *result)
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
        results_write_classes(writer, result);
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

        if (!results_show(pair)) {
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

void inference_write_model(struct json_writer *writer, const char *model,
                           const msgpack_object *info)
{
    write_text(writer, "{\"model_name\":");
    write_string(writer, model, strlen(model));
    write_text(writer, ",\"model_version\":\"");
    write_object(writer, unpack_find(info, "version"));
    write_text(writer, "\",");
}

void inference_write_profile(struct json_writer *writer, const struct inference *inference,
                             const msgpack_object *info)
{
    if (inference->profile) {
        write_text(writer, "\"info\":");
        write_object(writer, info);
        write_text(writer, ",");
    }
}

static opd_status write_json(struct json_writer *writer, const struct inference *inference,
                             const char *model, const msgpack_object *info,
                             const struct infer_result *results, size_t count, opd_error *error)
{
    inference_write_model(writer, model, info);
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

static opd_status assemble(struct http_response *response, struct byte_span json,
                           const struct infer_result *results, size_t count, opd_error *error)
{
    response->parts = calloc(count + 1, sizeof *response->parts);
    if (!response->parts) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    response->parts[response->part_count++] = (struct byte_span){json.data, json.size};
    for (size_t i = 0; i < count; i++) {
        if (results[i].binary) {
            response->parts[response->part_count++] =
                (struct byte_span){results[i].bytes.data, results[i].bytes.size};
            response->json_size = json.size;
        }
    }
    response->type = response->json_size ? "application/octet-stream" : TYPE_JSON;
    return OPD_OK;
}

static opd_status encode_photograph(struct json_writer *writer, const struct inference *inference,
                                    const char *model, const msgpack_object *reply,
                                    struct http_response *response, opd_error *error)
{
    const msgpack_object_array *samples = items_of(unpack_find(reply, "classes"));

    if (samples->size != 1) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the model's output has %" PRIu32 " rows for one photograph, so it is no "
                        "classifier; use /infer",
                        samples->size);
    }
    inference_write_model(writer, model, unpack_find(reply, "info"));
    inference_write_profile(writer, inference, unpack_find(reply, "info"));
    write_text(writer, "\"classes\":");
    write_object(writer, samples->ptr);
    write_text(writer, "}\n");
    response->whole = (struct byte_span){writer->data, writer->size};
    response->type = TYPE_JSON;
    return OPD_OK;
}

opd_status inference_encode(const struct inference *inference, const char *model,
                            const msgpack_object *reply, struct json_writer *writer,
                            struct http_response *response, opd_error *error)
{
    struct infer_results results;

    if (inference->top_k > 0) {
        return encode_photograph(writer, inference, model, reply, response, error);
    }
    opd_status status = results_read(&results, inference, reply, writer, error);
    size_t start = writer->size;

    status = status ? status
                    : write_json(writer, inference, model, results.info, results.items,
                                 results.count, error);
    if (status == OPD_OK && !writer_is_full(writer)) {
        struct byte_span json = {writer->data + start, writer->size - start};

        status = assemble(response, json, results.items, results.count, error);
    }
    free(results.items);
    return status;
}
