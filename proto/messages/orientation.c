#include "proto/messages/orientation.h"

#include <ctype.h>
#include <stdlib.h>
#define ZLIB_CONST
#include <zlib.h>

enum {
    ABSENT = -1,
    LONGEST_TEXT = 1 << 20, /* that is read of one chunk; Pillow refuses a file with more */
    PROFILE_HEADER_LINES = 3,

    TAG_ORIENTATION = 0x112,
    TIFF_ENTRY_BYTES = 12,
    TIFF_INLINE_BYTES = 4,
};

/* By TIFF's number for the type. Text, bytes and floats name no orientation. */
static const struct tiff_type {
    size_t size;
    enum {
        OTHER,
        INTEGER,
        FRACTION
    } kind;
} tiff_types[] = {
    [1] = {1, OTHER},    [2] = {1, OTHER},     [3] = {2, INTEGER}, [4] = {4, INTEGER},
    [5] = {8, FRACTION}, [6] = {1, INTEGER},   [7] = {1, OTHER},   [8] = {2, INTEGER},
    [9] = {4, INTEGER},  [10] = {8, FRACTION}, [11] = {4, OTHER},  [12] = {8, OTHER},
};

static int64_t read_entry(struct bytes tiff, struct bytes entry, bool big)
{
    size_t number = bytes_number(entry, 2, 2, big);
    struct tiff_type type =
        tiff_types[number < sizeof tiff_types / sizeof *tiff_types ? number : 0];
    size_t size = type.size * bytes_number(entry, 4, 4, big);
    struct bytes value = size <= TIFF_INLINE_BYTES
                             ? bytes_part(entry, 8, size)
                             : bytes_part(tiff, bytes_number(entry, 8, 4, big), size);

    if (size == 0 || value.size < size) {
        return ABSENT;
    }
    if (type.kind == FRACTION) {
        uint32_t above = bytes_number(value, 0, 4, big);
        uint32_t below = bytes_number(value, 4, 4, big);

        return below > 0 && above % below == 0 ? above / below : 0;
    }
    return type.kind == INTEGER ? bytes_number(value, 0, type.size, big) : 0;
}

static int64_t read_exif(struct bytes tiff)
{
    while (bytes_named(tiff, "Exif")) {
        tiff = bytes_from(tiff, 6);
    }
    bool big = bytes_have(tiff, 0, "MM");
    struct bytes directory = bytes_from(tiff, bytes_number(tiff, 4, 4, big));
    size_t count = big || bytes_have(tiff, 0, "II") ? bytes_number(directory, 0, 2, big) : 0;
    struct bytes entries = bytes_part(directory, 2, count * TIFF_ENTRY_BYTES);
    int64_t value = ABSENT;

    for (size_t at = 0; value == ABSENT && at < entries.size; at += TIFF_ENTRY_BYTES) {
        if (bytes_number(entries, at, 2, big) == TAG_ORIENTATION) {
            value = read_entry(tiff, bytes_from(entries, at), big);
        }
    }
    return value;
}

/* As an attribute or as an element. */
static int64_t read_xmp(struct bytes xmp)
{
    static const char name[] = "tiff:Orientation";
    const uint8_t *found;

    while ((found = memmem(xmp.data, xmp.size, name, strlen(name)))) {
        xmp = bytes_from(xmp, (size_t)(found - xmp.data) + strlen(name));
        size_t at = bytes_have(xmp, 0, "=\"") ? 2 : bytes_have(xmp, 0, ">") ? 1 : xmp.size;

        if (at < xmp.size && isdigit(xmp.data[at])) {
            return xmp.data[at] - '0';
        }
    }
    return ABSENT;
}

/* Failure is sticky. `memory` holds the one text at a time that cannot be read where it lies. */
struct reader {
    uint8_t *memory;
    size_t inflated;
    bool out_of_memory;
};

static const struct bytes nothing = {(const uint8_t *)"", 0};

static bool reserve(struct reader *reader)
{
    reader->memory = reader->memory ? reader->memory : malloc(LONGEST_TEXT);
    reader->out_of_memory |= !reader->memory;
    return reader->memory != NULL;
}

static struct bytes expand(struct reader *reader, struct metadata metadata)
{
    z_stream stream = {.next_in = metadata.bytes.data, .avail_in = (uInt)metadata.bytes.size};

    if (!metadata.compressed) {
        return metadata.bytes;
    }
    if (!reserve(reader) || inflateInit(&stream) != Z_OK) {
        reader->out_of_memory = true;
        return nothing;
    }
    stream.next_out = reader->memory;
    stream.avail_out = LONGEST_TEXT;
    int result = inflate(&stream, Z_FINISH);
    (void)inflateEnd(&stream);
    reader->inflated += stream.total_out;
    reader->out_of_memory |= result == Z_MEM_ERROR;
    return result == Z_DATA_ERROR ? nothing : (struct bytes){reader->memory, stream.total_out};
}

static struct bytes join_exif(struct reader *reader, const struct orientation_sources *sources)
{
    size_t size = 0;

    if (!reserve(reader)) {
        return nothing;
    }
    for (size_t i = 0; i <= sources->more_count; i++) {
        struct bytes segment = i == 0 ? sources->exif.bytes : sources->more_exif[i - 1];

        segment = bytes_part(segment, 0, LONGEST_TEXT - size);
        memcpy(reader->memory + size, segment.data, segment.size);
        size += segment.size;
    }
    return (struct bytes){reader->memory, size};
}

/* The text may lie in the reader's memory, since it only shrinks. */
static struct bytes decode_profile(struct reader *reader, struct bytes text)
{
    size_t digits = 0;
    unsigned byte = 0;

    if (!reserve(reader)) {
        return nothing;
    }
    for (int line = 0; line < PROFILE_HEADER_LINES; line++) {
        text = bytes_after(text, '\n');
    }
    for (size_t i = 0; i < text.size && digits / 2 < LONGEST_TEXT; i++) {
        int digit = tolower(text.data[i]);

        if (isxdigit(digit)) {
            byte = (byte << 4 | (unsigned)(isdigit(digit) ? digit - '0' : digit - 'a' + 10)) & 0xff;
            reader->memory[digits++ / 2] = (uint8_t)byte;
        } else if (!isspace(digit)) {
            return nothing;
        }
    }
    return (struct bytes){reader->memory, digits / 2};
}

static struct bytes find_exif(struct reader *reader, const struct orientation_sources *sources)
{
    if (sources->exif.bytes.data) {
        return sources->more_count ? join_exif(reader, sources) : expand(reader, sources->exif);
    }
    if (sources->exif_profile.bytes.data) {
        return decode_profile(reader, expand(reader, sources->exif_profile));
    }
    return nothing;
}

opd_status orientation_find(const struct orientation_sources *sources, size_t *inflated,
                            int *orientation, opd_error *error)
{
    struct reader reader = {.inflated = *inflated};
    int64_t value = read_exif(find_exif(&reader, sources));

    if (value == ABSENT && sources->xmp.bytes.data) {
        value = read_xmp(expand(&reader, sources->xmp));
    }
    free(reader.memory);
    *inflated = reader.inflated;
    *orientation = value >= 1 && value <= 8 ? (int)value : 1;
    if (reader.out_of_memory) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory while reading a request");
    }
    if (reader.inflated > ORIENTATION_MAX_INFLATED) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the compressed metadata of the request's files passes the limit of %d "
                        "bytes; send fewer at once",
                        ORIENTATION_MAX_INFLATED);
    }
    return OPD_OK;
}
