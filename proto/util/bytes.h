/* Reading a file's bytes, which no offset or size in the file can lead out of. */
#ifndef PROTO_UTIL_BYTES_H
#define PROTO_UTIL_BYTES_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

struct bytes {
    const uint8_t *data; /* NULL only for what is absent */
    size_t size;
};

/* What follows `offset`, which may lie past the end, up to `size` bytes of it. */
static inline struct bytes bytes_part(struct bytes whole, size_t offset, size_t size)
{
    offset = offset < whole.size ? offset : whole.size;
    return (struct bytes){whole.data + offset,
                          size < whole.size - offset ? size : whole.size - offset};
}

static inline struct bytes bytes_from(struct bytes whole, size_t offset)
{
    return bytes_part(whole, offset, SIZE_MAX);
}

/* What follows the first `separator`; nothing if there is none. */
static inline struct bytes bytes_after(struct bytes whole, char separator)
{
    const uint8_t *found = memchr(whole.data, separator, whole.size);

    return bytes_from(whole, found ? (size_t)(found - whole.data) + 1 : whole.size);
}

static inline bool bytes_match(struct bytes bytes, size_t offset, const char *text, size_t size)
{
    return bytes_part(bytes, offset, size).size == size &&
           memcmp(bytes.data + offset, text, size) == 0;
}

static inline bool bytes_have(struct bytes bytes, size_t offset, const char *text)
{
    return bytes_match(bytes, offset, text, strlen(text));
}

/* Whether they start with the text and then a NUL. */
static inline bool bytes_named(struct bytes bytes, const char *name)
{
    return bytes_match(bytes, 0, name, strlen(name) + 1);
}

/* 0 past the end. */
static inline uint32_t bytes_number(struct bytes bytes, size_t offset, size_t width,
                                    bool big_endian)
{
    struct bytes digits = bytes_part(bytes, offset, width);
    uint32_t value = 0;

    for (size_t i = 0; digits.size == width && i < width; i++) {
        value = value << 8 | digits.data[big_endian ? i : width - 1 - i];
    }
    return value;
}

#endif
