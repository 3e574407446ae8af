/* Transpositions of 4-byte elements, which is what most conversions are. */
#include "proto/tensor/copy_loops.h"
#include "proto/tensor/copy_plane.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <inttypes.h>

#define AVX2 __attribute__((target("avx2")))
#define LOAD(address) _mm256_loadu_ps((const float *)(address))
#define STORE(address, vector) _mm256_storeu_ps((float *)(address), vector)

enum {
    SIZE = 4,
    LANES = 8,
    QUAD = 4,           /* rows that one shuffle network transposes */
    TILE = LINE / SIZE, /* elements on a side */
    STRETCH = 4 * TILE, /* of the longer axis, which is finished before the next is begun */
};

/* For a part that is smaller than a tile. */
static void copy_remnant(PLANE, size_t element)
{
    copy_plane_portable(rows, columns, element)(to, from, rows, columns, element);
}

AVX2 INLINE __m256 load_halves(const char *low, const char *high)
{
    return _mm256_loadu2_m128((const float *)high, (const float *)low);
}

/* Four elements of each of eight lines become four vectors. The loads do the crossing of lanes. */
AVX2 INLINE void load_transposed(__m256 *rows, const char *from, int64_t stride)
{
    const char *upper = from + 4 * stride;
    __m256 a = load_halves(from, upper);
    __m256 b = load_halves(from + stride, upper + stride);
    __m256 c = load_halves(from + 2 * stride, upper + 2 * stride);
    __m256 d = load_halves(from + 3 * stride, upper + 3 * stride);
    __m256 low_ac = _mm256_unpacklo_ps(a, c);
    __m256 low_bd = _mm256_unpacklo_ps(b, d);
    __m256 high_ac = _mm256_unpackhi_ps(a, c);
    __m256 high_bd = _mm256_unpackhi_ps(b, d);

    rows[0] = _mm256_unpacklo_ps(low_ac, low_bd);
    rows[1] = _mm256_unpackhi_ps(low_ac, low_bd);
    rows[2] = _mm256_unpacklo_ps(high_ac, high_bd);
    rows[3] = _mm256_unpackhi_ps(high_ac, high_bd);
}

/* Four whole lines of the destination. Their left halves are given. */
AVX2 INLINE void store_quad(char *to, int64_t to_stride, const __m256 *left, const char *from,
                            int64_t from_stride)
{
    __m256 right[QUAD];

    load_transposed(right, from + LANES * from_stride, from_stride);
    UNROLL for (int i = 0; i < QUAD; i++)
    {
        STORE(to + i * to_stride, left[i]);
        STORE(to + i * to_stride + LANES * SIZE, right[i]);
    }
}

/* Asks for four lines of the next stretch on each side. */
INLINE void fetch_ahead(const char **pixels, const char *planes, int64_t plane_stride)
{
    UNROLL for (int i = 0; i < QUAD; i++, *pixels += LINE)
    {
        __builtin_prefetch(*pixels, 0, 2);
        __builtin_prefetch(planes + i * plane_stride + STRETCH * SIZE, 0, 2);
    }
}

/* Planes often lie a whole number of pages apart, and then compete for one cache set. So each of
 * these two finishes with a line of a plane before eight others can push it out. Both go through
 * all planes for a stretch of pixels, which the CPU fetches ahead by itself unless they are `cold`.
 */
AVX2 INLINE void planes_to_pixels(PLANE, size_t element, bool cold)
{
    if (rows.size < TILE || columns.size < TILE) {
        copy_remnant(to, from, rows, columns, element);
        return;
    }
    for (int64_t first = 0; first < rows.size; first += STRETCH) {
        const char *ahead = to + (first + STRETCH) * rows.to;

        for (int64_t strip = 0; strip < columns.size; strip += TILE) {
            int64_t column = least(strip, columns.size - TILE);

            for (int64_t next = first; next < least(first + STRETCH, rows.size); next += TILE) {
                int64_t row = least(next, rows.size - TILE);
                const char *source = from + row * SIZE + column * columns.from;
                char *target = to + row * rows.to + column * SIZE;
                __m256 left[TILE];

                UNROLL for (int i = 0; i < TILE; i += QUAD)
                {
                    load_transposed(left + i, source + i * SIZE, columns.from);
                }
                for (int i = 0; i < TILE; i += QUAD) {
                    if (cold) {
                        fetch_ahead(&ahead, source + i * columns.from, columns.from);
                    }
                    store_quad(target + i * rows.to, rows.to, left + i, source + i * SIZE,
                               columns.from);
                }
            }
        }
    }
}

AVX2 INLINE void pixels_to_planes(PLANE, size_t element, bool cold)
{
    if (rows.size < QUAD || columns.size < TILE) {
        copy_remnant(to, from, rows, columns, element);
        return;
    }
    for (int64_t first = 0; first < columns.size; first += STRETCH) {
        const char *ahead = from + (first + STRETCH) * columns.from;

        for (int64_t band = 0; band < rows.size; band += TILE) {
            for (int64_t strip = first; strip < least(first + STRETCH, columns.size);
                 strip += TILE) {
                int64_t column = least(strip, columns.size - TILE);

                for (int64_t next = band; next < least(band + TILE, rows.size); next += QUAD) {
                    int64_t row = least(next, rows.size - QUAD);
                    const char *source = from + row * SIZE + column * columns.from;
                    char *target = to + row * rows.to + column * SIZE;
                    __m256 left[QUAD];

                    if (cold) {
                        fetch_ahead(&ahead, target, rows.to);
                    }
                    load_transposed(left, source, columns.from);
                    store_quad(target, rows.to, left, source, columns.from);
                }
            }
        }
    }
}

#define WARM_AND_COLD(name)                                                                        \
    AVX2 static void copy_warm_##name(PLANE, size_t element)                                       \
    {                                                                                              \
        name(to, from, rows, columns, element, false);                                             \
    }                                                                                              \
    AVX2 static void copy_cold_##name(PLANE, size_t element)                                       \
    {                                                                                              \
        name(to, from, rows, columns, element, true);                                              \
    }

WARM_AND_COLD(planes_to_pixels)
WARM_AND_COLD(pixels_to_planes)

/* In three vectors of eight 3-channel pixels, each channel has every lane exactly once. So blends
 * gather a channel, and one permutation puts it in order. Lane i comes from operand i % 3. */
AVX2 INLINE __m256 blend3(__m256 first, __m256 second, __m256 third)
{
    return _mm256_blend_ps(_mm256_blend_ps(first, second, 0x92), third, 0x24);
}

#define PERMUTE(vector, ...) _mm256_permutevar8x32_ps(vector, _mm256_setr_epi32(__VA_ARGS__))

AVX2 static void copy_pixels_to_3_planes(PLANE, size_t element)
{
    if (columns.size < LANES) {
        copy_remnant(to, from, rows, columns, element);
        return;
    }
    for (int64_t next = 0; next < columns.size; next += LANES) {
        int64_t at = least(next, columns.size - LANES) * SIZE;
        __m256 a = LOAD(from + 3 * at);
        __m256 b = LOAD(from + 3 * at + sizeof a);
        __m256 c = LOAD(from + 3 * at + 2 * sizeof a);

        STORE(to + at, PERMUTE(blend3(a, b, c), 0, 3, 6, 1, 4, 7, 2, 5));
        STORE(to + at + rows.to, PERMUTE(blend3(c, a, b), 1, 4, 7, 2, 5, 0, 3, 6));
        STORE(to + at + 2 * rows.to, PERMUTE(blend3(b, c, a), 2, 5, 0, 3, 6, 1, 4, 7));
    }
}

AVX2 static void copy_3_planes_to_pixels(PLANE, size_t element)
{
    if (rows.size < LANES) {
        copy_remnant(to, from, rows, columns, element);
        return;
    }
    for (int64_t next = 0; next < rows.size; next += LANES) {
        int64_t at = least(next, rows.size - LANES) * SIZE;
        __m256 a = PERMUTE(LOAD(from + at), 0, 3, 6, 1, 4, 7, 2, 5);
        __m256 b = PERMUTE(LOAD(from + at + columns.from), 5, 0, 3, 6, 1, 4, 7, 2);
        __m256 c = PERMUTE(LOAD(from + at + 2 * columns.from), 2, 5, 0, 3, 6, 1, 4, 7);

        STORE(to + 3 * at, blend3(a, b, c));
        STORE(to + 3 * at + sizeof a, blend3(c, a, b));
        STORE(to + 3 * at + 2 * sizeof a, blend3(b, c, a));
    }
}

copy_plane *copy_plane_avx2(struct copy_axis rows, struct copy_axis columns, size_t element,
                            bool cold)
{
    if (element != SIZE || columns.to != SIZE || rows.from != SIZE || columns.from == SIZE ||
        !__builtin_cpu_supports("avx2")) {
        return NULL;
    }
    if (rows.size == 3 && columns.from == 3 * SIZE && columns.size >= LANES) {
        return copy_pixels_to_3_planes;
    }
    if (columns.size == 3 && rows.to == 3 * SIZE && rows.size >= LANES) {
        return copy_3_planes_to_pixels;
    }
    if (rows.size <= QUAD || columns.size < TILE) {
        return NULL;
    }
    if (rows.size >= TILE && imaxabs(columns.from) > imaxabs(rows.to)) {
        return cold ? copy_cold_planes_to_pixels : copy_warm_planes_to_pixels;
    }
    return cold ? copy_cold_pixels_to_planes : copy_warm_pixels_to_planes;
}

#else

copy_plane *copy_plane_avx2(struct copy_axis rows, struct copy_axis columns, size_t element,
                            bool cold)
{
    (void)rows;
    (void)columns;
    (void)element;
    (void)cold;
    return NULL;
}

#endif
