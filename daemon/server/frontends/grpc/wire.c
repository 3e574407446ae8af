#include "daemon/server/frontends/grpc/wire.h"

#include "proto/util/text.h"

enum {
    LONGEST_VARINT = 10,
    PADDED_SIZE = 5, /* a varint may have more bytes than it needs */
};

static bool take(struct byte_span *text, uint64_t size, struct byte_span *taken)
{
    if (size > text->size) {
        return false;
    }
    *taken = (struct byte_span){text->data, size};
    *text = (struct byte_span){text->data + size, text->size - size};
    return true;
}

bool wire_read_varint(struct byte_span *text, uint64_t *value)
{
    struct byte_span taken;

    *value = 0;
    for (size_t i = 0; i < text->size && i < LONGEST_VARINT; i++) {
        *value |= (uint64_t)(text->data[i] & 0x7f) << 7 * i;
        if (!(text->data[i] & 0x80)) {
            return take(text, i + 1, &taken);
        }
    }
    return false;
}

static bool read_value(struct byte_span *text, struct wire_field *field)
{
    uint64_t size;

    switch (field->type) {
    case PROTOBUF_C_WIRE_TYPE_VARINT:
        return wire_read_varint(text, &field->value);
    case PROTOBUF_C_WIRE_TYPE_64BIT:
        return take(text, 8, &field->bytes);
    case PROTOBUF_C_WIRE_TYPE_32BIT:
        return take(text, 4, &field->bytes);
    case PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED:
        return wire_read_varint(text, &size) && take(text, size, &field->bytes);
    default:
        return false;
    }
}

bool wire_read_field(struct byte_span *text, struct wire_field *field)
{
    struct byte_span rest = *text;
    uint64_t tag;

    if (!wire_read_varint(&rest, &tag) || tag > UINT32_MAX) {
        return false;
    }
    *field = (struct wire_field){.number = tag >> 3, .type = (ProtobufCWireType)(tag & 7)};
    return read_value(&rest, field) && take(text, text->size - rest.size, &field->whole);
}

opd_status wire_malformed(opd_error *error)
{
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                    "the message is not valid protobuf for this method");
}

static bool is_text(struct byte_span text)
{
    for (size_t at = 0, length; at < text.size; at += length) {
        length = text.data[at] & 0x80 ? utf8_character(text.data + at, text.size - at)
                                      : text.data[at] != '\0';
        if (length == 0) {
            return false;
        }
    }
    return true;
}

/* protobuf-c would cut a string short at a NUL, and so make it another name. */
static opd_status check_strings(const ProtobufCMessageDescriptor *descriptor, struct byte_span text,
                                opd_error *error)
{
    struct wire_field field;

    while (wire_read_field(&text, &field)) {
        const ProtobufCFieldDescriptor *known =
            protobuf_c_message_descriptor_get_field(descriptor, (unsigned)field.number);

        if (known && known->type == PROTOBUF_C_TYPE_STRING && !is_text(field.bytes)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s: expected UTF-8 without NUL",
                            known->name);
        }
        if (known && known->type == PROTOBUF_C_TYPE_MESSAGE &&
            check_strings(known->descriptor, field.bytes, error) != OPD_OK) {
            return error_prefix(error, "%s: ", known->name);
        }
    }
    return text.size == 0 ? OPD_OK : wire_malformed(error);
}

opd_status wire_unpack(const ProtobufCMessageDescriptor *descriptor, struct byte_span text,
                       ProtobufCMessage **message, opd_error *error)
{
    opd_status status = check_strings(descriptor, text, error);

    *message =
        status ? NULL
               : protobuf_c_message_unpack(descriptor, NULL, text.size, (const uint8_t *)text.data);
    return status || *message ? status : wire_malformed(error);
}

void wire_free(ProtobufCMessage *message)
{
    protobuf_c_message_free_unpacked(message, NULL);
}

static void write_varint(struct json_writer *writer, uint64_t value)
{
    unsigned char bytes[LONGEST_VARINT];
    size_t size = 0;

    do {
        bytes[size++] = (unsigned char)((value & 0x7f) | (value > 0x7f ? 0x80 : 0));
        value >>= 7;
    } while (value > 0);
    write_bytes(writer, bytes, size);
}

void wire_write_number(struct json_writer *writer, uint32_t number, uint64_t value)
{
    write_varint(writer, number << 3 | PROTOBUF_C_WIRE_TYPE_VARINT);
    write_varint(writer, value);
}

void wire_write_double(struct json_writer *writer, uint32_t number, double value)
{
    write_varint(writer, number << 3 | PROTOBUF_C_WIRE_TYPE_64BIT);
    write_bytes(writer, &value, sizeof value);
}

void wire_write_head(struct json_writer *writer, uint32_t number, size_t size)
{
    write_varint(writer, number << 3 | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED);
    write_varint(writer, size);
}

size_t wire_begin(struct json_writer *writer, uint32_t number)
{
    write_varint(writer, number << 3 | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED);
    write_bytes(writer, (char[PADDED_SIZE]){0}, PADDED_SIZE);
    return writer->size;
}

void wire_end(struct json_writer *writer, size_t start)
{
    size_t size = writer->size - start;

    for (size_t i = 0; i < PADDED_SIZE && !writer_is_full(writer); i++) {
        writer->data[start - PADDED_SIZE + i] =
            (char)((size >> 7 * i & 0x7f) | (i + 1 < PADDED_SIZE ? 0x80 : 0));
    }
}
