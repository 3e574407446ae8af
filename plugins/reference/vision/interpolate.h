/* Weighted sums over a box of elements, for interpolation. */
#ifndef REFERENCE_VISION_INTERPOLATE_H
#define REFERENCE_VISION_INTERPOLATE_H

#include "plugins/reference/core/iterate.h"

/* Consecutive positions on one axis, and their weights. */
struct filter_span {
    int64_t first;
    int64_t count;
    const double *weights;
};

/* Takes one span for each axis of `from`, and sets one element of `to`, which has the same dtype.
 * Integers are rounded to the nearest, and a lone element of weight 1 keeps every bit. */
void interpolate(const opd_tensor *to, int64_t offset, const opd_tensor *from,
                 const struct filter_span *spans);

#endif
