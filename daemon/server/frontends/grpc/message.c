#include "daemon/server/frontends/grpc/message.h"

#include <endian.h>
#include <stdlib.h>

#include "daemon/base/size.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/text.h"

enum {
    PART_PREFIX,
    PART_NESTING,
    PART_DOCUMENT,
    FIRST_APPENDED,
};

void message_clear(struct grpc_message *message)
{
    free(message->parts);
    free(message->own.data);
    *message = (struct grpc_message){0};
}

struct name {
    char text[64];
};

/* Empty if it is no string. */
static struct name name_of(const msgpack_object *object)
{
    struct name name = {""};

    if (object->type == MSGPACK_OBJECT_STR && object->via.str.size < sizeof name.text) {
        memcpy(name.text, object->via.str.ptr, object->via.str.size);
    }
    return name;
}

/* These return false for what the schema cannot hold. */
static bool write_fields(struct json_writer *writer, const ProtobufCMessageDescriptor *descriptor,
                         const msgpack_object *map);

static bool write_value(struct json_writer *writer, const ProtobufCFieldDescriptor *field,
                        const msgpack_object *value)
{
    const ProtobufCEnumValue *named;
    bool fits;
    bool flag = false;
    double real = 0;
    int64_t integer = 0;
    size_t start;

    switch (field->type) {
    case PROTOBUF_C_TYPE_MESSAGE:
        start = wire_begin(writer, field->id);
        fits = write_fields(writer, field->descriptor, value);
        wire_end(writer, start);
        return fits;
    case PROTOBUF_C_TYPE_STRING:
        if (value->type != MSGPACK_OBJECT_STR) {
            return false;
        }
        wire_write_head(writer, field->id, value->via.str.size);
        write_bytes(writer, value->via.str.ptr, value->via.str.size);
        return true;
    case PROTOBUF_C_TYPE_DOUBLE:
        fits = unpack_double(value, &real);
        wire_write_double(writer, field->id, real);
        return fits;
    case PROTOBUF_C_TYPE_ENUM:
        named =
            protobuf_c_enum_descriptor_get_value_by_name(field->descriptor, name_of(value).text);
        fits = named != NULL;
        integer = named ? named->value : 0;
        break;
    case PROTOBUF_C_TYPE_BOOL:
        fits = unpack_bool(value, &flag);
        integer = flag;
        break;
    default:
        /* A map's keys are strings in a document, whatever their type. */
        integer = strtoll(name_of(value).text, NULL, 10);
        fits = value->type == MSGPACK_OBJECT_STR || unpack_int(value, &integer);
        break;
    }
    wire_write_number(writer, field->id, (uint64_t)integer);
    return fits;
}

/* On the wire, a map is a list of messages that each have a key and a value. */
static bool write_map(struct json_writer *writer, const ProtobufCFieldDescriptor *field,
                      const msgpack_object_map *map)
{
    const ProtobufCMessageDescriptor *entry = field->descriptor;
    bool fits = field->type == PROTOBUF_C_TYPE_MESSAGE && entry->n_fields == 2;

    for (uint32_t i = 0; fits && i < map->size; i++) {
        size_t start = wire_begin(writer, field->id);

        fits = write_value(writer, &entry->fields[0], &map->ptr[i].key) &&
               write_value(writer, &entry->fields[1], &map->ptr[i].val);
        wire_end(writer, start);
    }
    return fits;
}

static bool write_field(struct json_writer *writer, const ProtobufCFieldDescriptor *field,
                        const msgpack_object *value)
{
    if (field->label != PROTOBUF_C_LABEL_REPEATED) {
        return write_value(writer, field, value);
    }
    if (value->type == MSGPACK_OBJECT_MAP) {
        return write_map(writer, field, &value->via.map);
    }
    bool fits = value->type == MSGPACK_OBJECT_ARRAY;
    for (uint32_t i = 0; fits && i < value->via.array.size; i++) {
        fits = write_value(writer, field, &value->via.array.ptr[i]);
    }
    return fits;
}

static bool write_fields(struct json_writer *writer, const ProtobufCMessageDescriptor *descriptor,
                         const msgpack_object *map)
{
    bool fits = map->type == MSGPACK_OBJECT_MAP;

    for (uint32_t i = 0; fits && i < map->via.map.size; i++) {
        const msgpack_object_kv *pair = &map->via.map.ptr[i];
        const ProtobufCFieldDescriptor *field =
            protobuf_c_message_descriptor_get_field_by_name(descriptor, name_of(&pair->key).text);

        fits = field &&
               (pair->val.type == MSGPACK_OBJECT_NIL || write_field(writer, field, &pair->val));
    }
    return fits;
}

static void set_prefix(struct grpc_message *message, bool compressed)
{
    uint32_t size = htobe32((uint32_t)message->size);

    message->prefix[0] = (char)compressed;
    memcpy(message->prefix + 1, &size, sizeof size);
    message->parts[PART_PREFIX] = (struct byte_span){message->prefix, MESSAGE_PREFIX};
}

static void set_part(struct grpc_message *message, size_t index, struct byte_span bytes)
{
    message->parts[index] = bytes;
    message->size += bytes.size;
    set_prefix(message, false);
}

static opd_status from_object(struct grpc_message *message,
                              const ProtobufCMessageDescriptor *descriptor,
                              const msgpack_object *document, size_t appended, opd_error *error)
{
    struct json_writer measure = {0};

    if (!write_fields(&measure, descriptor, document)) {
        return OPD_FAIL(error, OPD_INTERNAL, "the answer does not fit the message %s",
                        descriptor->short_name);
    }
    message->own.capacity = measure.size + (appended + 1) * WIRE_HEAD;
    message->own.data = malloc(message->own.capacity);
    message->parts = calloc(FIRST_APPENDED + 2 * appended, sizeof *message->parts);
    if (!message->own.data || !message->parts) {
        message_clear(message);
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    (void)write_fields(&message->own, descriptor, document);
    message->count = FIRST_APPENDED;
    set_part(message, PART_DOCUMENT, (struct byte_span){message->own.data, message->own.size});
    return OPD_OK;
}

opd_status message_from_document(struct grpc_message *message,
                                 const ProtobufCMessageDescriptor *descriptor, struct pack *pack,
                                 size_t appended, opd_error *error)
{
    msgpack_unpacked unpacked;

    message_clear(message);
    msgpack_unpacked_init(&unpacked);
    bool is_whole = !pack->failed && msgpack_unpack_next(&unpacked, pack->data, pack->size, NULL) ==
                                         MSGPACK_UNPACK_SUCCESS;
    opd_status status = is_whole ? from_object(message, descriptor, &unpacked.data, appended, error)
                                 : OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    msgpack_unpacked_destroy(&unpacked);
    pack_fini(pack);
    return status;
}

static struct byte_span write_head(struct json_writer *own, uint32_t number, size_t size)
{
    size_t start = own->size;

    wire_write_head(own, number, size);
    return (struct byte_span){own->data + start, own->size - start};
}

void message_append(struct grpc_message *message, uint32_t number, struct byte_span bytes)
{
    set_part(message, message->count++, write_head(&message->own, number, bytes.size));
    set_part(message, message->count++, bytes);
}

void message_nest(struct grpc_message *message, uint32_t number)
{
    set_part(message, PART_NESTING, write_head(&message->own, number, message->size));
}

void message_replace(struct grpc_message *message, struct byte_span compressed)
{
    message->parts[PART_PREFIX + 1] = compressed;
    message->count = PART_PREFIX + 2;
    message->size = compressed.size;
    set_prefix(message, true);
}

size_t message_take(struct grpc_message *message, size_t *next, char *to, size_t capacity)
{
    size_t taken = 0;

    for (; *next < message->count; ++*next) {
        struct byte_span *part = &message->parts[*next];
        size_t size = size_min(part->size, capacity - taken);

        if (size > 0) {
            memcpy(to + taken, part->data, size);
            *part = (struct byte_span){part->data + size, part->size - size};
            taken += size;
        }
        if (part->size > 0) {
            break;
        }
    }
    return taken;
}
