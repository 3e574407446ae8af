#include "plugins/common/grid_sample.h"

#include "plugins/common/arguments.h"

#define CUBIC_COEFFICIENT (-0.75)

opd_status grid_sampling_read(struct grid_sampling *sampling, const opd_node *node,
                              opd_error *error)
{
    /* Opset 20 renamed the modes, and exporters use both names on either side of it. */
    static const char *const names[] = {"linear", "nearest", "cubic", "bilinear", "bicubic", NULL};
    static const enum resize_mode modes[] = {RESIZE_LINEAR, RESIZE_NEAREST, RESIZE_CUBIC,
                                             RESIZE_LINEAR, RESIZE_CUBIC};
    static const char *const borders[] = {"zeros", "border", "reflection", NULL};
    int mode = 0;
    int border = 0;

    if (check_choice(node, "mode", names, &mode, error) ||
        check_choice(node, "padding_mode", borders, &border, error)) {
        return OPD_INVALID_ARGUMENT;
    }
    sampling->mode = modes[mode];
    sampling->border = border;
    sampling->align_corners = node_int(node, "align_corners", 0);
    return OPD_OK;
}

/* Mirrors about the outer pixels' centres with align_corners, and otherwise about their edges. */
static double reflect(const struct grid_sampling *sampling, double position, double size)
{
    if (sampling->border == GRID_REFLECTION && size > 1) {
        double margin = sampling->align_corners ? 0 : 0.5;
        double length = size - 1 + 2 * margin;
        double phase = fmod(fabs(position + margin), 2 * length);

        return (phase <= length ? phase : 2 * length - phase) - margin;
    }
    return position;
}

int64_t grid_sample_axis(const struct grid_sampling *sampling, double coordinate, int64_t length,
                         int64_t *first, double weights[GRID_MOST_TAPS])
{
    double size = (double)length;
    double x = reflect(sampling, grid_position(sampling, coordinate, length), size);
    int taps = grid_taps(sampling);

    if (isnan(x)) {
        weights[0] = NAN;
        *first = 0;
        return 1;
    }
    x = fmin(fmax(x, -GRID_MOST_TAPS), size + GRID_MOST_TAPS); /* farther out, nothing changes */

    int before = taps / 2 - 1;
    double low = taps == 1 ? nearbyint(x) : floor(x) - before;
    double positions[GRID_MOST_TAPS] = {0};
    double tap_weights[GRID_MOST_TAPS] = {0};
    int count = 0;

    for (int i = 0; i < taps; i++) {
        double distance = low + i - x;
        double position = reflect(sampling, low + i, size);

        positions[count] = fmin(fmax(position, 0), size - 1);
        tap_weights[count] = taps == 1   ? 1
                             : taps == 2 ? 1 - fabs(distance)
                                         : cubic_weight(distance, CUBIC_COEFFICIENT);
        count += sampling->border != GRID_ZEROS || position == positions[count];
    }

    /* Taps that the border moves stay next to the others, so one span still holds them all. */
    int64_t span = 0;

    *first = length - 1;
    memset(weights, 0, GRID_MOST_TAPS * sizeof *weights);
    for (int i = 0; i < count; i++) {
        *first = (int64_t)fmin((double)*first, positions[i]);
    }
    for (int i = 0; i < count; i++) {
        int64_t place = (int64_t)positions[i] - *first;

        weights[place] += tap_weights[i];
        span = place < span ? span : place + 1;
    }
    return span;
}
