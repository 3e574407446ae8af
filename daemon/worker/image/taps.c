#include "daemon/worker/image/taps.h"

#include "daemon/base/memory.h"
#include <math.h>
#include <stdlib.h>

static double box(double x)
{
    return x > -0.5 && x <= 0.5;
}

static double triangle(double x)
{
    return fmax(1 - fabs(x), 0);
}

/* Keys' cubic convolution, whose slope at 1 is `a`. */
static double cubic(double x, double a)
{
    x = fabs(x);
    if (x < 1) {
        return ((a + 2) * x - (a + 3)) * x * x + 1;
    }
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

static double cubic_soft(double x)
{
    return cubic(x, -0.5);
}

static double cubic_sharp(double x)
{
    return cubic(x, -0.75);
}

static double sinc(double x)
{
    return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI);
}

static double lanczos3(double x)
{
    return fabs(x) < 3 ? sinc(x) * sinc(x / 3) : 0;
}

static double lanczos4(double x)
{
    return fabs(x) < 4 ? sinc(x) * sinc(x / 4) : 0;
}

struct filter {
    double (*weigh)(double distance);
    double reach;
};

/* Without antialiasing and with it. Where there is no function, the cases below have their own. */
static const struct filter filters[][2] = {
    [INTERPOLATION_BILINEAR] = {{triangle, 1}, {triangle, 1}},
    [INTERPOLATION_BICUBIC] = {{cubic_sharp, 2}, {cubic_soft, 2}},
    [INTERPOLATION_LANCZOS] = {{lanczos4, 4}, {lanczos3, 3}},
    [INTERPOLATION_AREA] = {{NULL, 1}, {box, 0.5}},
    [INTERPOLATION_NEAREST] = {{NULL, 0}, {NULL, 0}},
};

struct axis {
    struct filter filter;
    int64_t from;
    double scale;   /* input pixels to one output pixel */
    double stretch; /* of the filter */
    double *weights;
};

static int32_t inside(const struct axis *axis, double position)
{
    return (int32_t)fmin(fmax(position, 0), (double)axis->from - 1);
}

/* The filter is widened to cover every input pixel, and is cut off at the edges. */
static struct resize_tap weigh_smoothly(const struct axis *axis, int64_t pixel)
{
    double center = ((double)pixel + 0.5) * axis->scale;
    double reach = axis->filter.reach * axis->stretch;
    int32_t first = inside(axis, center - reach + 0.5);
    int32_t end = (int32_t)fmin(center + reach + 0.5, (double)axis->from);

    for (int32_t i = first; i < end; i++) {
        axis->weights[i - first] = axis->filter.weigh((i - center + 0.5) * (1 / axis->stretch));
    }
    return (struct resize_tap){first, end - first, NULL};
}

/* The filter keeps its width, and the pixels at the edges go on beyond them. */
static struct resize_tap weigh_sparsely(const struct axis *axis, int64_t pixel)
{
    double center = ((double)pixel + 0.5) * axis->scale - 0.5;
    double lowest = floor(center) - axis->filter.reach + 1;
    int32_t width = 2 * (int32_t)axis->filter.reach;
    int32_t first = inside(axis, lowest);

    for (int32_t i = 0; i < width; i++) {
        axis->weights[i] = 0;
    }
    for (int32_t i = 0; i < width; i++) {
        axis->weights[inside(axis, lowest + i) - first] += axis->filter.weigh(lowest + i - center);
    }
    return (struct resize_tap){first, inside(axis, lowest + width - 1) - first + 1, NULL};
}

/* Each input pixel counts by how much of it the output pixel covers. */
static struct resize_tap weigh_by_area(const struct axis *axis, int64_t pixel)
{
    double left = (double)pixel * axis->scale;
    double right = left + axis->scale;
    int32_t first = inside(axis, left);
    int32_t last = inside(axis, ceil(right) - 1);

    for (int32_t i = first; i <= last; i++) {
        axis->weights[i - first] = fmin(right, i + 1) - fmax(left, i);
    }
    return (struct resize_tap){first, last - first + 1, NULL};
}

static struct resize_tap weigh_nearest(const struct axis *axis, double position)
{
    axis->weights[0] = 1;
    return (struct resize_tap){inside(axis, position), 1, NULL};
}

static void fix_point(const double *weights, int32_t count, int32_t *fixed)
{
    double sum = 0;

    for (int32_t i = 0; i < count; i++) {
        sum += weights[i];
    }
    for (int32_t i = 0; i < count; i++) {
        fixed[i] = (int32_t)lround(weights[i] / sum * (1 << TAPS_FRACTION_BITS));
    }
}

static void weigh_all(struct resize_taps *taps, const struct preprocess *preprocess,
                      const struct axis *axis, int64_t to, int64_t start, int64_t count)
{
    bool nearest = preprocess->interpolation == INTERPOLATION_NEAREST;
    int32_t *weights = taps->weights;

    /* Which pixel is nearest to a point between two depends on rounding, so the point is found as
     * each library finds it: Pillow adds up steps, and OpenCV inverts the inverse of the scale. */
    double step = 1 / ((double)to / (double)axis->from);
    double center = axis->scale / 2;
    for (int64_t pixel = 0; nearest && pixel < start; pixel++) {
        center += axis->scale;
    }
    for (int64_t pixel = start; pixel < start + count; pixel++) {
        struct resize_tap *tap = &taps->items[pixel - start];

        if (nearest) {
            *tap = weigh_nearest(axis, preprocess->antialias ? center : (double)pixel * step);
            center += axis->scale;
        } else if (preprocess->antialias) {
            *tap = weigh_smoothly(axis, pixel);
        } else {
            *tap = axis->filter.weigh ? weigh_sparsely(axis, pixel) : weigh_by_area(axis, pixel);
        }
        fix_point(axis->weights, tap->count, weights);
        tap->weights = weights;
        weights += tap->count;
    }
}

/* A whole scale, such as 3, puts every output pixel right on an input pixel. */
static void drop_zeros(struct resize_tap *tap)
{
    for (; tap->count > 1 && tap->weights[0] == 0; tap->count--) {
        tap->first++;
        tap->weights++;
    }
    while (tap->count > 1 && tap->weights[tap->count - 1] == 0) {
        tap->count--;
    }
}

opd_status taps_init(struct resize_taps *taps, const struct preprocess *preprocess, int64_t from,
                     int64_t to, int64_t start, int64_t count, opd_error *error)
{
    *taps = (struct resize_taps){.start = start, .size = count};
    if (from == to) {
        return OPD_OK;
    }
    struct axis axis = {
        .filter = filters[preprocess->interpolation][preprocess->antialias],
        .from = from,
        .scale = (double)from / (double)to,
    };
    axis.stretch = preprocess->antialias || !axis.filter.weigh ? fmax(axis.scale, 1) : 1;

    size_t widest = 2 * (size_t)ceil(axis.filter.reach * axis.stretch) + 1;
    axis.weights = calloc(widest, sizeof *axis.weights);
    taps->items = calloc((size_t)count, sizeof *taps->items);
    taps->weights = calloc((size_t)count * widest, sizeof *taps->weights);
    bool made = axis.weights && taps->items && taps->weights;
    if (made) {
        weigh_all(taps, preprocess, &axis, to, start, count);
        taps->start = taps->items[0].first;
        taps->size = 0;
    }
    for (struct resize_tap *tap = taps->items; made && tap < taps->items + count; tap++) {
        tap->first -= (int32_t)taps->start;
        taps->size = tap->first + tap->count > taps->size ? tap->first + tap->count : taps->size;
        drop_zeros(tap);
    }
    free(axis.weights);
    return made ? OPD_OK : FAIL_NO_MEMORY(error);
}

void taps_fini(struct resize_taps *taps)
{
    free(taps->items);
    free(taps->weights);
}
