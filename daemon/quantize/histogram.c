#include "daemon/quantize/histogram.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum {
    DROPPED_BITS = 17,
    NEGATIVE = HISTOGRAM_BINS / 2,
    FIRST_NOT_FINITE = 0x7f800000 >> DROPPED_BITS,
    CANDIDATES = 32, /* for each end of a range */
};

#define CANDIDATE_RATIO 0.95F

void histogram_add(struct float_histogram *histogram, const float *elements, size_t count)
{
    float least = histogram->least;
    float greatest = histogram->greatest;

    for (size_t i = 0; i < count; i++) {
        uint32_t bits;

        memcpy(&bits, &elements[i], sizeof bits);
        histogram->counts[bits >> DROPPED_BITS]++;
        least = elements[i] < least ? elements[i] : least;
        greatest = elements[i] > greatest ? elements[i] : greatest;
    }
    histogram->least = least;
    histogram->greatest = greatest;
}

bool histogram_is_finite(const struct float_histogram *histogram)
{
    for (size_t bin = FIRST_NOT_FINITE; bin < NEGATIVE; bin++) {
        if (histogram->counts[bin] > 0 || histogram->counts[NEGATIVE + bin] > 0) {
            return false;
        }
    }
    return isfinite(histogram->greatest - histogram->least);
}

static float bin_middle(uint32_t bin)
{
    uint32_t bits = bin << DROPPED_BITS | 1U << (DROPPED_BITS - 1);
    float middle;

    memcpy(&middle, &bits, sizeof middle);
    return middle;
}

static double histogram_error(const struct float_histogram *histogram, struct uint8_range range)
{
    double step = ((double)range.high - range.low) / UINT8_MAX;
    double noise = step * step / 12;
    double sum = 0;
    double count = 0;

    for (uint32_t bin = 0; bin < HISTOGRAM_BINS; bin++) {
        if (histogram->counts[bin] == 0) {
            continue;
        }
        double x = bin_middle(bin);
        double clipped = fmax(0, fmax(x - range.high, range.low - x));

        /* Zero is exact, and so nearly is what lies close to it. */
        sum += (double)histogram->counts[bin] * (fmin(noise, x * x) + clipped * clipped);
        count += (double)histogram->counts[bin];
    }
    return count > 0 ? sum / count : 0;
}

/* Moves one end of the range, which `end` points to, towards 0 as far as is best. */
static void narrow(const struct float_histogram *histogram, struct uint8_range *range, float *end)
{
    double least_error = INFINITY;
    float best = *end;

    for (int i = 0; i < CANDIDATES && *end != 0; i++) {
        double error = histogram_error(histogram, *range);

        if (error < least_error) {
            least_error = error;
            best = *end;
        }
        *end *= CANDIDATE_RATIO;
    }
    *end = best;
}

struct uint8_range histogram_best_range(const struct float_histogram *histogram)
{
    struct uint8_range range = {histogram->least, histogram->greatest};

    narrow(histogram, &range, &range.high);
    narrow(histogram, &range, &range.low);
    return range;
}

struct uint8_rounding range_rounding(struct uint8_range range)
{
    float scale = (range.high - range.low) / UINT8_MAX;

    if (scale < FLT_MIN) {
        return (struct uint8_rounding){1, 0};
    }
    return (struct uint8_rounding){scale, (uint8_t)fminf(rintf(-range.low / scale), UINT8_MAX)};
}
