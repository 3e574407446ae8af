#include "proto/messages/frame.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    MOST_DIGITS = 6
};

static const struct frame_format {
    const char *name;
    bool interleaved;
    bool v_first;
} formats[] = {
    {"nv12", true, false},     {"nv21", true, true},  {"i420", false, false},
    {"yuv420p", false, false}, {"yv12", false, true}, {NULL, false, false},
};

static int64_t half(int64_t size)
{
    return (size + 1) / 2;
}

/* A positive number that `end` follows. Returns where that stands, or NULL. */
static const char *read_number(const char *text, char end, int64_t *number)
{
    size_t digits = strspn(text, "0123456789");

    *number = digits <= MOST_DIGITS && text[digits] == end ? strtoll(text, NULL, 10) : 0;
    return *number > 0 ? text + digits : NULL;
}

static bool read_key(const char *word, const char *key, int64_t *number)
{
    return strncasecmp(word, key, strlen(key)) == 0 && read_number(word + strlen(key), 0, number);
}

static bool read_choice(const char *word, const char *off, const char *on, bool *value)
{
    bool known = strcasecmp(word, off) == 0 || strcasecmp(word, on) == 0;

    *value = known ? strcasecmp(word, on) == 0 : *value;
    return known;
}

static void place_chroma(struct frame_layout *layout, const struct frame_format *format,
                         int64_t rows)
{
    int64_t first = layout->stride * rows;

    layout->interleaved = format->interleaved;
    layout->chroma_stride = half(layout->stride) * (format->interleaved ? 2 : 1);
    layout->chroma[format->v_first] = first;
    layout->chroma[!format->v_first] =
        first + (format->interleaved ? 1 : layout->chroma_stride * half(rows));
}

opd_status frame_layout_read(struct frame_layout *layout, const char *text, opd_error *error)
{
    char copy[FRAME_MAX_TEXT + 1] = "";
    size_t length = text ? strlen(text) : SIZE_MAX;
    char *rest = length <= FRAME_MAX_TEXT ? memcpy(copy, text, length + 1) : copy;
    const char *name = strsep(&rest, ",");
    const char *size = strsep(&rest, ",");
    const struct frame_format *format = formats;

    *layout = (struct frame_layout){.text = text};
    while (format->name && strcasecmp(format->name, name) != 0) {
        format++;
    }
    size = size ? read_number(size, 'x', &layout->width) : NULL;
    if (!format->name || !size || !read_number(size + 1, 0, &layout->height)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "frame: expected nv12, nv21, i420 or yv12 and then the size, as in "
                        "\"nv12,1920x1080\"");
    }
    int64_t rows = layout->height;
    layout->stride = layout->width;
    for (const char *word; (word = strsep(&rest, ","));) {
        if (!read_choice(word, "bt601", "bt709", &layout->bt709) &&
            !read_choice(word, "limited", "full", &layout->full_range) &&
            !read_key(word, "stride=", &layout->stride) && !read_key(word, "rows=", &rows)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "frame: expected bt601, bt709, limited, full, stride=BYTES or "
                            "rows=COUNT after the size, got \"%s\"",
                            word);
        }
    }
    if (layout->stride < layout->width || rows < layout->height) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "frame: %" PRId64 "x%" PRId64 " pixels do not fit in %" PRId64
                        " rows with a stride of %" PRId64,
                        layout->width, layout->height, rows, layout->stride);
    }
    place_chroma(layout, format, rows);
    return OPD_OK;
}

opd_status frame_check_bytes(const struct frame_layout *layout, size_t bytes, opd_error *error)
{
    bool v_last = layout->chroma[1] > layout->chroma[0];
    int64_t luma = layout->chroma[!v_last];
    int64_t whole = luma + 2 * half(layout->stride) * half(luma / layout->stride);
    int64_t least = layout->chroma[v_last] + (half(layout->height) - 1) * layout->chroma_stride +
                    (half(layout->width) - 1) * (layout->interleaved ? 2 : 1) + 1;

    if (bytes < (size_t)least || bytes > (size_t)whole) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the frame has %zu bytes, but %" PRId64 "x%" PRId64
                        " pixels with a stride of %" PRId64 " take %" PRId64,
                        bytes, layout->width, layout->height, layout->stride, whole);
    }
    return OPD_OK;
}
