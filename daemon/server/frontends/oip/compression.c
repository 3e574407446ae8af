#include "daemon/server/frontends/oip/compression.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define ZLIB_CONST
#include <zlib.h>

#include "daemon/base/size.h"

enum {
    LONGEST_STEP = 1 << 30, /* zlib counts in 32 bits */
    MEMORY_LEVEL = 8,       /* zlib's default */
    SAMPLE_SIZE = 8 << 10,
};

const char *coding_name(enum coding coding)
{
    static const char *const names[] = {"identity", "gzip", "deflate"};

    return names[coding];
}

static int window_bits(enum coding coding)
{
    return coding == CODING_GZIP ? MAX_WBITS + 16 : MAX_WBITS;
}

static bool is_word(const char *text, size_t size, const char *word)
{
    return size == strlen(word) && strncasecmp(text, word, size) == 0;
}

static bool find_coding(const char *name, size_t size, enum coding *coding)
{
    for (*coding = CODING_IDENTITY; *coding <= CODING_DEFLATE; ++*coding) {
        if (is_word(name, size, coding_name(*coding))) {
            return true;
        }
    }
    *coding = CODING_GZIP;
    return is_word(name, size, "x-gzip");
}

opd_status coding_of_body(const char *name, const char *header, enum coding *coding,
                          opd_error *error)
{
    *coding = CODING_IDENTITY;
    if (header && header[0] && !find_coding(header, strlen(header), coding)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "%s is \"%.100s\"; expected gzip or deflate", name,
                        header);
    }
    return OPD_OK;
}

enum coding coding_for_response(const char *header)
{
    enum coding best = CODING_IDENTITY;
    double best_weight = 0;

    for (const char *item = header; item && *(item += strspn(item, ", \t"));) {
        size_t size = strcspn(item, ",");
        const char *equals = memchr(item, '=', size);
        double weight = equals ? strtod(equals + 1, NULL) : 1;
        enum coding coding;

        if (find_coding(item, strcspn(item, ",; \t"), &coding) && weight > best_weight) {
            best = coding;
            best_weight = weight;
        }
        item += size;
    }
    return best;
}

opd_status coding_expand(enum coding coding, const char *from, size_t from_size, char *to,
                         size_t capacity, size_t *size, opd_error *error)
{
    const Bytef *end = (const Bytef *)from + from_size;
    z_stream stream = {.next_in = (const Bytef *)from};
    Bytef discarded[32 << 10];
    int result = inflateInit2(&stream, window_bits(coding));

    for (*size = 0; result == Z_OK && *size <= capacity;) {
        bool keeps = to && *size < capacity;
        size_t room = keeps ? size_min(capacity - *size, LONGEST_STEP) : sizeof discarded;

        stream.avail_in = (uInt)size_min((size_t)(end - stream.next_in), LONGEST_STEP);
        stream.next_out = keeps ? (Bytef *)to + *size : discarded;
        stream.avail_out = (uInt)room;
        result = inflate(&stream, Z_NO_FLUSH);
        *size += room - stream.avail_out;
        /* A gzip file may be several, end to end. */
        if (result == Z_STREAM_END && stream.next_in < end && coding == CODING_GZIP) {
            result = inflateReset(&stream);
        }
    }
    const char *fault = stream.msg               ? stream.msg
                        : result != Z_STREAM_END ? "it is cut off"
                        : stream.next_in < end   ? "bytes follow its end"
                                                 : NULL;
    (void)inflateEnd(&stream);
    if (*size > capacity) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the body expands to more than %zu bytes (--max-message-bytes)", capacity);
    }
    if (result == Z_MEM_ERROR) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    if (fault) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the body is not valid %s: %s",
                        coding_name(coding), fault);
    }
    return OPD_OK;
}

static int compress_part(z_stream *stream, const struct byte_span *part, const char *end, int flush)
{
    size_t left = part->size;
    int result = Z_OK;

    stream->next_in = (const Bytef *)part->data;
    while (result == Z_OK && (left > 0 || flush == Z_FINISH)) {
        uInt step = (uInt)size_min(left, LONGEST_STEP);

        stream->avail_in = step;
        stream->avail_out = (uInt)size_min((size_t)(end - (char *)stream->next_out), LONGEST_STEP);
        result = deflate(stream, flush);
        left -= step - stream->avail_in;
    }
    return result;
}

size_t coding_compress(enum coding coding, const struct byte_span *parts, size_t count, char *to,
                       size_t capacity)
{
    z_stream stream = {.next_out = (Bytef *)to};
    int result = deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, window_bits(coding), MEMORY_LEVEL,
                              Z_DEFAULT_STRATEGY);

    for (size_t i = 0; result == Z_OK && i < count; i++) {
        result = compress_part(&stream, &parts[i], to + capacity, Z_NO_FLUSH);
    }
    if (result == Z_OK) {
        result = compress_part(&stream, &(struct byte_span){0}, to + capacity, Z_FINISH);
    }
    (void)deflateEnd(&stream);
    return result == Z_STREAM_END ? (size_t)((char *)stream.next_out - to) : 0;
}

bool coding_pays(enum coding coding, const struct byte_span *parts, size_t count)
{
    struct byte_span largest = {0};
    char shrunk[SAMPLE_SIZE * 4 / 5];

    for (size_t i = 0; i < count; i++) {
        largest = parts[i].size > largest.size ? parts[i] : largest;
    }
    if (largest.size <= SAMPLE_SIZE) {
        return true;
    }
    struct byte_span middle = {
        largest.data + (largest.size - SAMPLE_SIZE) / 2,
        SAMPLE_SIZE,
    };
    return coding_compress(coding, &middle, 1, shrunk, sizeof shrunk) > 0;
}
