/* Writes JSON into fixed memory. The size keeps counting when that is full, so a run with a zeroed
 * writer tells how much is needed. */
#ifndef SERVER_FRONTENDS_OIP_JSON_WRITER_H
#define SERVER_FRONTENDS_OIP_JSON_WRITER_H

#include <msgpack.h>

struct json_writer {
    char *data;
    size_t size;
    size_t capacity;
};

static inline bool writer_is_full(const struct json_writer *writer)
{
    return writer->size > writer->capacity;
}

/* These write what they are given. A formatted piece is shorter than 400 bytes. */
void write_bytes(struct json_writer *writer, const void *bytes, size_t size);
void write_text(struct json_writer *writer, const char *text);
__attribute__((format(printf, 2, 3))) void write_format(struct json_writer *writer,
                                                        const char *format, ...);

/* The inside of a string. Bytes that are not UTF-8 become U+FFFD. */
void write_escaped(struct json_writer *writer, const char *text, size_t size);
void write_string(struct json_writer *writer, const char *text, size_t size); /* with its quotes */

/* Bytes, and numbers that JSON lacks, become null. So does NULL. */
void write_object(struct json_writer *writer, const msgpack_object *object);

#endif
