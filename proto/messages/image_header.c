#include "proto/image_header.h"

#include <string.h>

enum {
    MOST_STEPS = 1 << 16, /* segments, chunks or stray bytes before the pixels */

    MARKER_DHT = 0xc4,
    MARKER_JPG = 0xc8,
    MARKER_DAC = 0xcc,
    MARKER_EOI = 0xd9,
    MARKER_SOS = 0xda,
    MARKER_APP1 = 0xe1,

    TAG_ORIENTATION = 0x112,
    TIFF_LONG = 4,
    TIFF_ENTRY_BYTES = 12,
};

struct bytes {
    const uint8_t *data;
    size_t size;
};

/* What follows `offset`, which may lie past the end, up to `size` bytes of it. */
static struct bytes part(struct bytes whole, size_t offset, size_t size)
{
    offset = offset < whole.size ? offset : whole.size;
    return (struct bytes){whole.data + offset,
                          size < whole.size - offset ? size : whole.size - offset};
}

static bool has_at(struct bytes bytes, size_t offset, const char *text)
{
    size_t size = strlen(text);

    return part(bytes, offset, size).size == size && memcmp(bytes.data + offset, text, size) == 0;
}

/* 0 past the end. */
static uint32_t number_at(struct bytes bytes, size_t offset, size_t width, bool big_endian)
{
    struct bytes digits = part(bytes, offset, width);
    uint32_t value = 0;

    for (size_t i = 0; digits.size == width && i < width; i++) {
        value = value << 8 | digits.data[big_endian ? i : width - 1 - i];
    }
    return value;
}

/* Viewers show a file with broken EXIF data as it is stored. */
static int read_orientation(struct bytes exif)
{
    struct bytes tiff = part(exif, has_at(exif, 0, "Exif") ? 6 : 0, SIZE_MAX);
    bool big = has_at(tiff, 0, "MM");
    struct bytes directory = part(tiff, number_at(tiff, 4, 4, big), SIZE_MAX);
    size_t count = big || has_at(tiff, 0, "II") ? number_at(directory, 0, 2, big) : 0;

    for (size_t i = 0; i < count; i++) {
        struct bytes entry = part(directory, 2 + i * TIFF_ENTRY_BYTES, TIFF_ENTRY_BYTES);

        if (number_at(entry, 0, 2, big) == TAG_ORIENTATION) {
            size_t width = number_at(entry, 2, 2, big) == TIFF_LONG ? 4 : 2;
            uint32_t value = number_at(entry, 8, width, big);

            return value >= 1 && value <= 8 ? (int)value : 1;
        }
    }
    return 1;
}

static opd_status finish(struct image_header *header, const char *format, opd_error *error)
{
    if (header->width == 0 || header->height == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the %s file is corrupt: it gives no size",
                        format);
    }
    header->orientation = header->orientation ? header->orientation : 1;
    return OPD_OK;
}

static opd_status no_pixels(const char *format, size_t steps, size_t size, opd_error *error)
{
    if (steps == MOST_STEPS) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the %s file is corrupt: no pixels follow the first %d parts of its header",
                        format, MOST_STEPS);
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                    "the %s file is cut off: its %zu bytes end before its pixels", format, size);
}

static bool starts_frame(uint32_t marker)
{
    return (marker & 0xf0) == 0xc0 && marker != MARKER_DHT && marker != MARKER_JPG &&
           marker != MARKER_DAC;
}

static opd_status read_jpeg(struct image_header *header, struct bytes file, opd_error *error)
{
    size_t steps = 0;

    for (size_t at = 2; at + 4 <= file.size && steps < MOST_STEPS; steps++) {
        uint32_t marker = file.data[at + 1];

        /* Like libjpeg, pass over stray bytes, filling, and the markers that have no length. */
        if (file.data[at] != 0xff || marker == 0xff || marker <= 1 ||
            (marker >= 0xd0 && marker <= MARKER_EOI)) {
            at++;
            continue;
        }
        if (marker == MARKER_SOS) {
            return finish(header, "JPEG", error);
        }
        size_t length = number_at(file, at + 2, 2, true);
        struct bytes segment = part(part(file, at + 2, length), 2, SIZE_MAX);

        if (starts_frame(marker)) {
            header->height = number_at(segment, 1, 2, true);
            header->width = number_at(segment, 3, 2, true);
        } else if (marker == MARKER_APP1 && !header->orientation && has_at(segment, 0, "Exif")) {
            header->orientation = read_orientation(segment);
        }
        at += 2 + length;
    }
    return no_pixels("JPEG", steps, file.size, error);
}

static opd_status read_png(struct image_header *header, struct bytes file, opd_error *error)
{
    size_t steps = 0;

    for (size_t at = 8; at + 8 <= file.size && steps < MOST_STEPS; steps++) {
        size_t length = number_at(file, at, 4, true);
        struct bytes chunk = part(file, at + 8, length);

        if (has_at(file, at + 4, "IDAT")) {
            return finish(header, "PNG", error);
        }
        if (has_at(file, at + 4, "IHDR")) {
            header->width = number_at(chunk, 0, 4, true);
            header->height = number_at(chunk, 4, 4, true);
        } else if (!header->orientation && has_at(file, at + 4, "eXIf")) {
            header->orientation = read_orientation(chunk);
        }
        at += 12 + length;
    }
    return no_pixels("PNG", steps, file.size, error);
}

static opd_status refuse(struct bytes file, opd_error *error)
{
    static const struct {
        size_t offset;
        const char *signature;
        const char *name;
    } others[] = {
        {0, "GIF8", "a GIF file"},
        {8, "WEBP", "a WebP file"},
        {0, "BM", "a BMP file"},
        {0, "II*", "a TIFF file"},
        {0, "MM", "a TIFF file"},
        {4, "ftypavi", "an AVIF file"},
        {4, "ftyphei", "a HEIC file"},
        {4, "ftypmif1", "a HEIC file"},
        {4, "jP  ", "a JPEG 2000 file"},
        {4, "JXL ", "a JPEG XL file"},
        {0, "\xff\x0a", "a JPEG XL file"},
        {0, "%PDF", "a PDF file"},
        {0, "\x93NUMPY", "a NumPy file"},
        {0, "/9j/", "base64 text"},
        {0, "iVBOR", "base64 text"},
        {0, "data:", "a data URL"},
        {0, "--", "a multipart form in place of the file alone"},
        {0, "<", "markup such as HTML or SVG"},
    };
    const char *name = file.size ? "bytes of another kind" : "an empty file";

    for (size_t i = 0; i < sizeof others / sizeof *others; i++) {
        name = has_at(file, others[i].offset, others[i].signature) ? others[i].name : name;
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected a JPEG or PNG file, got %s", name);
}

opd_status image_header_read(struct image_header *header, const uint8_t *file, size_t size,
                             opd_error *error)
{
    struct bytes bytes = {size ? file : (const uint8_t *)"", size};

    if (has_at(bytes, 0, "\xff\xd8")) {
        *header = (struct image_header){.format = IMAGE_JPEG};
        return read_jpeg(header, bytes, error);
    }
    if (has_at(bytes, 0, "\x89PNG")) {
        *header = (struct image_header){.format = IMAGE_PNG};
        return read_png(header, bytes, error);
    }
    return refuse(bytes, error);
}
