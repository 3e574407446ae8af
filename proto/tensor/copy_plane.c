/* Each routine is written once for any element size, and compiled for each: the loops over a tile
 * then unroll, and the tile stays in registers. A last tile overlaps the one before it, so edges
 * need no code of their own.
 *
 * Every transposition rests on one fact. Interleaving the two halves of an array of m elements
 * moves element i to 2i mod (m - 1), and transposing a matrix of r rows moves it to ri mod (m - 1).
 * So log2(r) interleavings transpose it, however many columns it has. */
#include "proto/tensor/copy_plane.h"
#include "proto/tensor/copy_loops.h"

#include <string.h>

/* Defines copy_NAME(), which calls NAME() with a constant element size. */
#define FOR_EACH_SIZE(name)                                                                        \
    static void copy_##name(PLANE, size_t element)                                                 \
    {                                                                                              \
        if (element == 1) {                                                                        \
            name(to, from, rows, columns, 1);                                                      \
        } else if (element == 2) {                                                                 \
            name(to, from, rows, columns, 2);                                                      \
        } else if (element == 4) {                                                                 \
            name(to, from, rows, columns, 4);                                                      \
        } else {                                                                                   \
            name(to, from, rows, columns, 8);                                                      \
        }                                                                                          \
    }

enum {
    VECTOR = 16, /* bytes */
    SCALAR_TILE = 64,
    BAND = 256,      /* rows of a transposition whose half-written lines wait in the cache */
    MOST_NARROW = 4, /* channels */
};

typedef uint8_t vector __attribute__((vector_size(VECTOR)));
typedef uint16_t vector16 __attribute__((vector_size(VECTOR)));
typedef uint32_t vector32 __attribute__((vector_size(VECTOR)));
typedef uint64_t vector64 __attribute__((vector_size(VECTOR)));

/* ---- Runs: the columns are dense on both sides ---- */

/* A run of `width` to twice that many bytes is two moves, which overlap. */
INLINE void short_runs(char *to, const char *from, struct copy_axis rows, size_t size, size_t width)
{
    for (int64_t row = 0; row < rows.size; row++) {
        char *target = to + row * rows.to;
        const char *source = from + row * rows.from;

        memcpy(target, source, width);
        memcpy(target + size - width, source + size - width, width);
    }
}

static void copy_runs(PLANE, size_t element)
{
    size_t size = (size_t)columns.size * element;

    if (size > 128) {
        for (int64_t row = 0; row < rows.size; row++) {
            memcpy(to + row * rows.to, from + row * rows.from, size);
        }
    } else if (size > 64) {
        short_runs(to, from, rows, size, 64);
    } else if (size > 32) {
        short_runs(to, from, rows, size, 32);
    } else if (size > 16) {
        short_runs(to, from, rows, size, 16);
    } else if (size > 8) {
        short_runs(to, from, rows, size, 8);
    } else if (size > 4) {
        short_runs(to, from, rows, size, 4);
    } else if (size > 2) {
        short_runs(to, from, rows, size, 2);
    } else {
        short_runs(to, from, rows, size, 1);
    }
}

/* ---- Any strides ---- */

INLINE void scalars(PLANE, size_t element)
{
    bool swap = columns.size < VECTOR && rows.size > columns.size; /* for a long inner loop */
    struct copy_axis outer = swap ? columns : rows;
    struct copy_axis inner = swap ? rows : columns;

    for (int64_t band = 0; band < outer.size; band += SCALAR_TILE) {
        for (int64_t start = 0; start < inner.size; start += SCALAR_TILE) {
            int64_t count = least(SCALAR_TILE, inner.size - start);

            for (int64_t line = band; line < least(band + SCALAR_TILE, outer.size); line++) {
                char *target = to + line * outer.to + start * inner.to;
                const char *source = from + line * outer.from + start * inner.from;

                _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i++)
                {
                    memcpy(target + i * inner.to, source + i * inner.from, element);
                }
            }
        }
    }
}

FOR_EACH_SIZE(scalars)

/* ---- Transpositions: the rows are dense in the source, and the columns in the destination ---- */

#define SHUFFLE(type, ...) (vector) __builtin_shufflevector((type)a, (type)b, __VA_ARGS__)

INLINE void zip(vector a, vector b, vector *low, vector *high, size_t element)
{
    if (element == 1) {
        *low = SHUFFLE(vector, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        *high = SHUFFLE(vector, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    } else if (element == 2) {
        *low = SHUFFLE(vector16, 0, 8, 1, 9, 2, 10, 3, 11);
        *high = SHUFFLE(vector16, 4, 12, 5, 13, 6, 14, 7, 15);
    } else if (element == 4) {
        *low = SHUFFLE(vector32, 0, 4, 1, 5);
        *high = SHUFFLE(vector32, 2, 6, 3, 7);
    } else {
        *low = SHUFFLE(vector64, 0, 2);
        *high = SHUFFLE(vector64, 1, 3);
    }
}

INLINE void unzip(vector a, vector b, vector *even, vector *odd, size_t element)
{
    if (element == 1) {
        *even = SHUFFLE(vector, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
        *odd = SHUFFLE(vector, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    } else if (element == 2) {
        *even = SHUFFLE(vector16, 0, 2, 4, 6, 8, 10, 12, 14);
        *odd = SHUFFLE(vector16, 1, 3, 5, 7, 9, 11, 13, 15);
    } else if (element == 4) {
        *even = SHUFFLE(vector32, 0, 2, 4, 6);
        *odd = SHUFFLE(vector32, 1, 3, 5, 7);
    } else {
        zip(a, b, even, odd, element);
    }
}

/* Transposes the `count` vectors as a matrix of `lines` rows, or back to one. */
INLINE void transpose_tile(vector *tile, int count, int lines, bool back, size_t element)
{
    UNROLL for (int stage = 0; stage < __builtin_ctz((unsigned)lines); stage++)
    {
        vector next[VECTOR];
        int half = count / 2;

        UNROLL for (int i = 0; i < half; i++)
        {
            if (back) {
                unzip(tile[2 * i], tile[2 * i + 1], &next[i], &next[half + i], element);
            } else {
                zip(tile[i], tile[half + i], &next[2 * i], &next[2 * i + 1], element);
            }
        }
        UNROLL for (int i = 0; i < count; i++)
        {
            tile[i] = next[i];
        }
    }
}

INLINE void square(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                   size_t element)
{
    int lanes = (int)(VECTOR / element);
    vector tile[VECTOR];

    UNROLL for (int i = 0; i < lanes; i++)
    {
        memcpy(&tile[i], from + i * from_stride, VECTOR);
    }
    transpose_tile(tile, lanes, lanes, false, element);
    UNROLL for (int i = 0; i < lanes; i++)
    {
        memcpy(to + i * to_stride, &tile[i], VECTOR);
    }
}

/* Goes down strips that are one cache line of the destination wide. Lines are then written whole,
 * which matters most when strides are powers of two and all of them compete for one cache set. */
INLINE void squares(PLANE, size_t element)
{
    int64_t size = (int64_t)element;
    int64_t lanes = VECTOR / size;

    if (rows.size < lanes || columns.size < lanes) {
        copy_scalars(to, from, rows, columns, element);
        return;
    }
    for (int64_t band = 0; band < rows.size; band += BAND) {
        for (int64_t strip = 0; strip < columns.size; strip += LINE / size) {
            int64_t strip_end = least(strip + LINE / size, columns.size);

            for (int64_t next = band; next < least(band + BAND, rows.size); next += lanes) {
                int64_t row = least(next, rows.size - lanes);

                for (int64_t start = strip; start < strip_end; start += lanes) {
                    int64_t column = least(start, columns.size - lanes);

                    square(to + row * rows.to + column * size, rows.to,
                           from + row * size + column * columns.from, columns.from, element);
                }
            }
        }
    }
}

FOR_EACH_SIZE(squares)

/* Between a few planes and dense pixels, two vectors of each plane at a time. */
INLINE void narrow(PLANE, int channels, bool to_pixels, size_t element)
{
    int64_t size = (int64_t)element;
    int64_t pixels = to_pixels ? rows.size : columns.size;
    int step = (int)(2 * VECTOR / size);

    if (pixels < step) {
        copy_scalars(to, from, rows, columns, element);
        return;
    }
    for (int64_t next = 0; next < pixels; next += step) {
        int64_t planar = least(next, pixels - step) * size;
        vector tile[VECTOR];

        UNROLL for (int i = 0; i < 2 * channels; i++)
        {
            int64_t offset = to_pixels ? planar + i / 2 * columns.from + i % 2 * VECTOR
                                       : planar * channels + i * VECTOR;

            memcpy(&tile[i], from + offset, VECTOR);
        }
        transpose_tile(tile, 2 * channels, step, to_pixels, element);
        UNROLL for (int i = 0; i < 2 * channels; i++)
        {
            int64_t offset = to_pixels ? planar * channels + i * VECTOR
                                       : planar + i / 2 * rows.to + i % 2 * VECTOR;

            memcpy(to + offset, &tile[i], VECTOR);
        }
    }
}

INLINE void any_narrow(PLANE, bool to_pixels, size_t element)
{
    int64_t channels = to_pixels ? columns.size : rows.size;

    if (channels == 2) {
        narrow(to, from, rows, columns, 2, to_pixels, element);
    } else if (channels == 3) {
        narrow(to, from, rows, columns, 3, to_pixels, element);
    } else {
        narrow(to, from, rows, columns, MOST_NARROW, to_pixels, element);
    }
}

INLINE void planes_to_pixels(PLANE, size_t element)
{
    any_narrow(to, from, rows, columns, true, element);
}

INLINE void pixels_to_planes(PLANE, size_t element)
{
    any_narrow(to, from, rows, columns, false, element);
}

FOR_EACH_SIZE(planes_to_pixels)
FOR_EACH_SIZE(pixels_to_planes)

static bool is_narrow(int64_t channels, int64_t pixels, int64_t pitch, int64_t size)
{
    return channels >= 2 && channels <= MOST_NARROW && pixels > channels &&
           pitch == channels * size;
}

copy_plane *copy_plane_portable(struct copy_axis rows, struct copy_axis columns, size_t element)
{
    int64_t size = (int64_t)element;

    if (columns.to == size && columns.from == size) {
        return copy_runs;
    }
    if (columns.to != size || rows.from != size) {
        return copy_scalars;
    }
    if (is_narrow(columns.size, rows.size, rows.to, size)) {
        return copy_planes_to_pixels;
    }
    return is_narrow(rows.size, columns.size, columns.from, size) ? copy_pixels_to_planes
                                                                  : copy_squares;
}
