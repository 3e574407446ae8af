#include "daemon/server/frontends/oip/json_writer.h"

#include <inttypes.h>
#include <math.h>

#include "daemon/base/size.h"
#include "proto/util/text.h"

void write_bytes(struct json_writer *writer, const void *bytes, size_t size)
{
    size_t start = writer->size;

    writer->size = size_add(start, size);
    if (size > 0 && !writer_is_full(writer)) {
        memcpy(writer->data + start, bytes, size);
    }
}

void write_text(struct json_writer *writer, const char *text)
{
    write_bytes(writer, text, strlen(text));
}

void write_format(struct json_writer *writer, const char *format, ...)
{
    char piece[400];
    va_list arguments;

    va_start(arguments, format);
    (void)vsnprintf(piece, sizeof piece, format, arguments);
    va_end(arguments);
    write_text(writer, piece);
}

void write_escaped(struct json_writer *writer, const char *text, size_t size)
{
    for (size_t at = 0, length; at < size; at += size_max(length, 1)) {
        unsigned char first = (unsigned char)text[at];

        length = first < 0x80 ? 1 : utf8_character(text + at, size - at);
        if (length == 0) {
            write_text(writer, "\\ufffd");
        } else if (first == '"' || first == '\\') {
            write_format(writer, "\\%c", first);
        } else if (first < ' ' || first == 0x7f) {
            write_format(writer, "\\u%04x", first);
        } else {
            write_bytes(writer, text + at, length);
        }
    }
}

void write_string(struct json_writer *writer, const char *text, size_t size)
{
    write_text(writer, "\"");
    write_escaped(writer, text, size);
    write_text(writer, "\"");
}

/* Most doubles here were floats, whose last eight digits would be noise. */
static void write_double(struct json_writer *writer, double value)
{
    if (isfinite(value)) {
        write_format(writer, "%.*g", (double)(float)value == value ? 9 : 17, value);
    } else {
        write_text(writer, "null");
    }
}

void write_object(struct json_writer *writer, const msgpack_object *object)
{
    switch (object ? object->type : MSGPACK_OBJECT_NIL) {
    case MSGPACK_OBJECT_BOOLEAN:
        write_text(writer, object->via.boolean ? "true" : "false");
        break;
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        write_format(writer, "%" PRIu64, object->via.u64);
        break;
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        write_format(writer, "%" PRId64, object->via.i64);
        break;
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        write_double(writer, object->via.f64);
        break;
    case MSGPACK_OBJECT_STR:
        write_string(writer, object->via.str.ptr, object->via.str.size);
        break;
    case MSGPACK_OBJECT_ARRAY:
        write_text(writer, "[");
        for (uint32_t i = 0; i < object->via.array.size; i++) {
            write_text(writer, i > 0 ? "," : "");
            write_object(writer, &object->via.array.ptr[i]);
        }
        write_text(writer, "]");
        break;
    case MSGPACK_OBJECT_MAP:
        write_text(writer, "{");
        for (uint32_t i = 0; i < object->via.map.size; i++) {
            write_text(writer, i > 0 ? "," : "");
            write_object(writer, &object->via.map.ptr[i].key);
            write_text(writer, ":");
            write_object(writer, &object->via.map.ptr[i].val);
        }
        write_text(writer, "}");
        break;
    default:
        write_text(writer, "null");
        break;
    }
}
