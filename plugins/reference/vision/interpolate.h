/* Weighted sums over a box of elements, for interpolation. */
#ifndef REFERENCE_SPAN_H
#define REFERENCE_SPAN_H

#include "plugins/reference/walk.h"

/* Consecutive positions on one axis, and their weights. */
struct span {
    int64_t first;
    int64_t count;
    const double *weights;
};

/* Takes one span for each axis of `from`, and sets one element of `to`, which has the same dtype.
 * Integers are rounded to the nearest, and a lone element of weight 1 keeps every bit. */
void span_blend(const opd_tensor *to, int64_t offset, const opd_tensor *from,
                const struct span *spans);

#endif
