/* Where GridSample reads, and with what weights. Axes are independent, as in resize.h. */
#ifndef COMMON_GRID_SAMPLE_H
#define COMMON_GRID_SAMPLE_H

#include "plugins/common/resize.h"

#include <math.h>

#define GRID_MOST_TAPS 4

enum grid_border {
    GRID_ZEROS,
    GRID_BORDER,
    GRID_REFLECTION,
};

struct grid_sampling {
    enum resize_mode mode;
    enum grid_border border;
    bool align_corners;
};

/* Checks the attributes, so it serves infer; after that it cannot fail. */
opd_status grid_sampling_read(struct grid_sampling *sampling, const opd_node *node,
                              opd_error *error);

/* On one axis, at most. */
static inline int grid_taps(const struct grid_sampling *sampling)
{
    if (sampling->mode == RESIZE_NEAREST) {
        return 1;
    }
    return sampling->mode == RESIZE_LINEAR ? 2 : GRID_MOST_TAPS;
}

/* In pixels, for a coordinate that runs from -1 to 1 across an axis of this length. */
static inline double grid_position(const struct grid_sampling *sampling, double coordinate,
                                   int64_t length)
{
    double size = (double)length;

    return sampling->align_corners ? (coordinate + 1) / 2 * (size - 1)
                                   : ((coordinate + 1) * size - 1) / 2;
}

/* The weights of the positions from *first on, all in range. Returns their number, which may be 0.
 */
int64_t grid_sample_axis(const struct grid_sampling *sampling, double coordinate, int64_t length,
                         int64_t *first, double weights[GRID_MOST_TAPS]);

#endif
