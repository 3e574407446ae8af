/* A reply is a msgpack tree that owns its text and bytes. */
#include <opd/client.h>

#include "client/libopd/item.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/text.h"

#include <stdlib.h>
#include <string.h>

enum {
    ALIGNMENT = 64,
};

struct opd_reply {
    msgpack_unpacked unpacked;
    const opd_item *named_outputs;
    opd_tensor *outputs;
    size_t output_count;
};

/* Moves bytes out of the message, where they are neither aligned nor terminated. */
static bool adopt_bytes(const char **bytes, size_t size, size_t alignment, msgpack_zone *zone)
{
    char *copy = msgpack_zone_malloc_no_align(zone, size + alignment);

    if (!copy) {
        return false;
    }
    copy += -(uintptr_t)copy % alignment;
    if (size > 0) {
        memcpy(copy, *bytes, size);
    }
    copy[size] = '\0';
    *bytes = copy;
    return true;
}

/* unpack_message() has bounded the depth. */
static bool adopt(msgpack_object *object, msgpack_zone *zone)
{
    bool done = true;

    if (object->type == MSGPACK_OBJECT_STR) {
        done = adopt_bytes(&object->via.str.ptr, object->via.str.size, 1, zone);
    } else if (object->type == MSGPACK_OBJECT_BIN) {
        done = adopt_bytes(&object->via.bin.ptr, object->via.bin.size, ALIGNMENT, zone);
    } else if (object->type == MSGPACK_OBJECT_ARRAY) {
        for (uint32_t i = 0; done && i < object->via.array.size; i++) {
            done = adopt(&object->via.array.ptr[i], zone);
        }
    } else if (object->type == MSGPACK_OBJECT_MAP) {
        for (uint32_t i = 0; done && i < object->via.map.size; i++) {
            done = adopt(&object->via.map.ptr[i].key, zone) &&
                   adopt(&object->via.map.ptr[i].val, zone);
        }
    }
    return done;
}

static opd_status out_of_memory(opd_error *error)
{
    return OPD_FAIL(error, OPD_TOO_LARGE, "out of memory for the reply");
}

static opd_status malformed(opd_error *error)
{
    error->status = OPD_INTERNAL;
    return error_prefix(error, "malformed reply: ");
}

static opd_status read_envelope(const opd_item *root, opd_error *error)
{
    const opd_item *ok = opd_item_find(root, "ok");
    const opd_item *failure = opd_item_find(root, "error");

    if (opd_item_kind_of(ok) != OPD_ITEM_BOOL) {
        opd_error_set(error, OPD_INTERNAL, "expected a boolean \"ok\"");
        return malformed(error);
    }
    if (opd_item_bool(ok, false)) {
        return OPD_OK;
    }
    opd_status status = opd_status_from_name(opd_item_string(opd_item_find(failure, "code"), ""));
    return OPD_FAIL(error, status == OPD_OK ? OPD_INTERNAL : status, "%s",
                    opd_item_string(opd_item_find(failure, "message"), "no reason was given"));
}

/* describe and explain have `outputs` too, which hold no data. */
static opd_status read_outputs(opd_reply *reply, opd_error *error)
{
    const opd_item *outputs = opd_item_find(opd_reply_root(reply), "outputs");
    size_t count = opd_item_count(outputs);

    if (count == 0 || !opd_item_find(opd_item_at(outputs, 0), "data")) {
        return OPD_OK;
    }
    reply->outputs = calloc(count, sizeof *reply->outputs);
    if (!reply->outputs) {
        return out_of_memory(error);
    }
    for (size_t i = 0; i < count; i++) {
        opd_tensor *tensor = &reply->outputs[i];

        if (unpack_tensor(object_of(opd_item_at(outputs, i)), TENSOR_IN_REPLY, SIZE_MAX, tensor,
                          error) != OPD_OK ||
            opd_tensor_check(tensor, error) != OPD_OK) {
            return malformed(error);
        }
    }
    reply->named_outputs = outputs;
    reply->output_count = count;
    return OPD_OK;
}

static opd_status read_reply(opd_reply *reply, const void *message, size_t size, opd_error *error)
{
    if (unpack_message(&reply->unpacked, message, size, size, error) != OPD_OK) {
        return malformed(error);
    }
    if (!adopt(&reply->unpacked.data, reply->unpacked.zone)) {
        return out_of_memory(error);
    }
    opd_status status = read_envelope(opd_reply_root(reply), error);
    return status == OPD_OK ? read_outputs(reply, error) : status;
}

opd_status opd_reply_new(opd_reply **reply, const void *message, size_t size, opd_error *error)
{
    opd_error unwanted;

    *reply = calloc(1, sizeof **reply);
    if (!*reply) {
        return out_of_memory(error);
    }
    opd_status status = read_reply(*reply, message, size, error ? error : &unwanted);
    if (status != OPD_OK) {
        opd_reply_free(*reply);
        *reply = NULL;
    }
    return status;
}

void opd_reply_free(opd_reply *reply)
{
    if (reply) {
        msgpack_unpacked_destroy(&reply->unpacked);
        free(reply->outputs);
        free(reply);
    }
}

size_t opd_reply_output_count(const opd_reply *reply)
{
    return reply ? reply->output_count : 0;
}

const opd_tensor *opd_reply_output(const opd_reply *reply, size_t index)
{
    return index < opd_reply_output_count(reply) ? &reply->outputs[index] : NULL;
}

const char *opd_reply_output_name(const opd_reply *reply, size_t index)
{
    return reply ? opd_item_key(reply->named_outputs, index) : NULL;
}

const opd_tensor *opd_reply_find_output(const opd_reply *reply, const char *name)
{
    for (size_t i = 0; name && i < opd_reply_output_count(reply); i++) {
        const char *key = opd_reply_output_name(reply, i);

        if (key && strcmp(key, name) == 0) {
            return &reply->outputs[i];
        }
    }
    return NULL;
}

const opd_item *opd_reply_root(const opd_reply *reply)
{
    return reply ? item_of(&reply->unpacked.data) : NULL;
}
