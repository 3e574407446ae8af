#include "daemon/server/frontends/grpc/infer_response.h"

#include <stdlib.h>

#include "daemon/server/frontends/grpc/schema.pb-c.h"
#include "daemon/server/frontends/oip/fields.h"
#include "daemon/server/frontends/oip/results.h"
#include "proto/msgpack/unpack.h"

enum {
    RESPONSE_RAW_CONTENTS = 6,
};

/* The text is not terminated. */
static void pack_text(struct pack *pack, const char *key, const char *text, size_t size)
{
    char *copy = strndup(text ? text : "", size);

    pack_string(pack, key, copy);
    pack->failed |= !copy;
    free(copy);
}

/* A parameter cannot be an array or a map, so one of those goes as its JSON in a string. */
static void pack_parameter(struct pack *pack, const msgpack_object *value)
{
    struct json_writer json = {0};
    bool flag;
    int64_t integer;
    double real;

    if (unpack_bool(value, &flag)) {
        pack_bool(pack, "bool_param", flag);
    } else if (unpack_int(value, &integer)) {
        pack_int(pack, "int64_param", integer);
    } else if (unpack_double(value, &real)) {
        pack_double(pack, "double_param", real);
    } else if (value->type == MSGPACK_OBJECT_STR) {
        pack_text(pack, "string_param", value->via.str.ptr, value->via.str.size);
    } else {
        write_object(&json, value);
        json = (struct json_writer){.data = malloc(json.size), .capacity = json.size};
        pack->failed |= !json.data;
        if (json.data) {
            write_object(&json, value);
            pack_text(pack, "string_param", json.data, json.size);
        }
        free(json.data);
    }
}

static void pack_parameters(struct pack *pack, const struct inference *inference,
                            const msgpack_object_map *info, msgpack_zone *zone)
{
    pack_map(pack, "parameters");
    if (inference->layout->rank > 0) {
        pack_map(pack, "layout");
        pack_string(pack, "string_param", inference->layout->name);
        pack_end(pack);
    }
    for (uint32_t i = 0; i < info->size; i++) {
        const char *key = unpack_string(&info->ptr[i].key, zone);

        if (key && results_show(&info->ptr[i])) {
            pack_map(pack, key);
            pack_parameter(pack, &info->ptr[i].val);
            pack_end(pack);
        }
    }
    pack_end(pack);
}

static void pack_outputs(struct pack *pack, const struct infer_results *results)
{
    pack_array(pack, "outputs");
    for (size_t i = 0; i < results->count; i++) {
        const struct infer_result *result = &results->items[i];

        pack_map(pack, NULL);
        pack_text(pack, "name", result->name.data, result->name.size);
        pack_string(pack, "datatype",
                    result->classes ? "BYTES" : datatype_name(result->tensor.dtype));
        pack_ints(pack, "shape", (size_t)result->tensor.rank, result->tensor.shape);
        pack_end(pack);
    }
    pack_end(pack);
}

opd_status infer_response_write(struct grpc_message *message, const struct inference *inference,
                                const char *model, const msgpack_unpacked *reply,
                                struct json_writer *classes, opd_error *error)
{
    struct infer_results results;
    opd_status status = results_read(&results, inference, &reply->data, classes, error);
    int64_t version = 0;
    struct pack pack;

    if (status == OPD_OK && !writer_is_full(classes)) {
        (void)unpack_int(unpack_find(results.info, "version"), &version);
        pack_init(&pack);
        pack_map(&pack, NULL);
        pack_string(&pack, "model_name", model);
        pack_version(&pack, "model_version", version);
        pack_string(&pack, "id", inference->id);
        pack_parameters(&pack, inference, &results.info->via.map, reply->zone);
        pack_outputs(&pack, &results);
        pack_end(&pack);
        status = message_from_document(message, &oip__infer_response__descriptor, &pack,
                                       results.count, error);
        for (size_t i = 0; status == OPD_OK && i < results.count; i++) {
            message_append(message, RESPONSE_RAW_CONTENTS, results.items[i].bytes);
        }
    }
    free(results.items);
    return status;
}
