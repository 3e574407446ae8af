/* The distribution of a tensor's elements, and the uint8 range that rounds them with least error.
 */
#ifndef QUANTIZE_HISTOGRAM_H
#define QUANTIZE_HISTOGRAM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    HISTOGRAM_BINS = 1 << 15
};

/* A bin is the first 15 bits of a float, so one pass serves any magnitudes. A zeroed one is empty.
 */
struct float_histogram {
    uint64_t counts[HISTOGRAM_BINS];
    float least;
    float greatest;
};

/* It includes 0. */
struct uint8_range {
    float low;
    float high;
};

struct uint8_rounding {
    float scale;
    uint8_t zero_point;
};

void histogram_add(struct float_histogram *histogram, const float *elements, size_t count);
bool histogram_is_finite(const struct float_histogram *histogram);

/* That with the least mean squared error from rounding and clipping. */
struct uint8_range histogram_best_range(const struct float_histogram *histogram);

struct uint8_rounding range_rounding(struct uint8_range range);

#endif
