#include "plugins/common/resize.h"

#include "plugins/common/arguments.h"
#include "plugins/common/node.h"

#include <inttypes.h>
#include <math.h>

#define LIMIT (INT64_C(1) << 48)

/* A scale such as 0.7 arrives rounded to float32. Rounding what it yields in the same way makes
 * 10 * 0.7 come to 7, as the model's author meant, and not to just below. */
static double round_like_scale(double value)
{
    return fabs(value) < 0x1p22 ? (float)value : value;
}

static opd_status read_modes(struct resize_geometry *resize, const opd_node *node, opd_error *error)
{
    static const char *const modes[] = {"nearest", "linear", "cubic", NULL};
    static const char *const early_modes[] = {"nearest", "linear", "bilinear", NULL};
    static const char *const transforms[] = {
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
        "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize", NULL};
    static const char *const roundings[] = {"round_prefer_floor", "round_prefer_ceil", "floor",
                                            "ceil", NULL};
    bool early = node->opset < 11 || node_is(node, "Upsample");
    int mode = 0;
    int transform = 0;
    int rounding = 0;
    opd_status status = check_choice(node, "mode", early ? early_modes : modes, &mode, error);

    if (!status) {
        status =
            check_choice(node, "coordinate_transformation_mode", transforms, &transform, error);
    }
    status = status ? status : check_choice(node, "nearest_mode", roundings, &rounding, error);
    resize->mode = early && mode ? RESIZE_LINEAR : mode;
    resize->transform = early ? RESIZE_ASYMMETRIC : transform;
    resize->rounding = early ? RESIZE_BY_DIRECTION : rounding;
    resize->antialias = mode != RESIZE_NEAREST && node_int(node, "antialias", 0);
    resize->exclude_outside = node_int(node, "exclude_outside", 0);
    resize->cubic_coefficient = node_float(node, "cubic_coeff_a", -0.75F);
    return status;
}

static opd_status read_axes(struct resize_geometry *resize, const opd_node *node, opd_error *error)
{
    struct int_list axes = {0};
    opd_status status = node_int_list(node, "axes", NO_INPUT, &axes, error);

    status = status ? status : axes_normalize(&axes, resize->rank, resize->listed, NULL, error);
    if (status) {
        return status;
    }
    for (int axis = 0; axis < resize->rank; axis++) {
        int64_t size = node->inputs[0]->shape[axis];

        resize->axes[axis] = (struct resize_axis){
            .input = size, .output = size, .numerator = 1, .denominator = 1, .end = 1};
    }
    resize->listed_count = axes.count ? (int)axes.count : resize->rank;
    for (int i = 0; i < resize->listed_count; i++) {
        resize->listed[i] = axes.count ? resize->listed[i] : i;
        resize->axes[resize->listed[i]].listed = true;
    }
    return OPD_OK;
}

static opd_status apply_scales(struct resize_geometry *resize, const float *scales, int64_t count,
                               opd_error *error)
{
    if (count != resize->listed_count) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "scales has %" PRId64 " values; expected %d",
                        count, resize->listed_count);
    }
    for (int i = 0; i < count; i++) {
        struct resize_axis *axis = &resize->axes[resize->listed[i]];
        double length = round_like_scale((double)axis->input * scales[i]);

        if (!(scales[i] > 0 && length < LIMIT)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "scales holds %g; expected a positive number that gives a size below "
                            "2^48",
                            scales[i]);
        }
        axis->numerator = scales[i];
        axis->output = (int64_t)length;
    }
    return OPD_OK;
}

static opd_status keep_aspect(struct resize_geometry *resize, bool larger, opd_error *error)
{
    struct resize_axis best = resize->axes[resize->listed[0]];

    for (int i = 1; i < resize->listed_count; i++) {
        const struct resize_axis *axis = &resize->axes[resize->listed[i]];

        if ((axis->numerator * best.denominator > best.numerator * axis->denominator) == larger) {
            best = *axis;
        }
    }
    for (int i = 0; i < resize->listed_count; i++) {
        struct resize_axis *axis = &resize->axes[resize->listed[i]];
        double length = (double)axis->input * best.numerator / best.denominator + 0.5;

        if (length >= LIMIT) {
            return OPD_FAIL(error, OPD_TOO_LARGE, "axis %d would have size %g", resize->listed[i],
                            length);
        }
        axis->numerator = best.numerator;
        axis->denominator = best.denominator;
        axis->output = (int64_t)length;
    }
    return OPD_OK;
}

static opd_status apply_sizes(struct resize_geometry *resize, const opd_node *node,
                              opd_error *error)
{
    static const char *const policies[] = {"stretch", "not_larger", "not_smaller", NULL};
    struct int_list sizes = {0};
    int policy = 0;
    opd_status status = check_choice(node, "keep_aspect_ratio_policy", policies, &policy, error);

    status = status ? status : node_int_list(node, "sizes", 3, &sizes, error);
    if (status) {
        return status;
    }
    if (sizes.count != (size_t)resize->listed_count) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "sizes has %zu values; expected %d",
                        sizes.count, resize->listed_count);
    }
    for (int i = 0; i < resize->listed_count; i++) {
        struct resize_axis *axis = &resize->axes[resize->listed[i]];
        int64_t size = int_list_get(&sizes, i);

        if (size < 0 || size >= LIMIT || (axis->input == 0 && size > 0)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "axis %d cannot be resized from %" PRId64 " to %" PRId64,
                            resize->listed[i], axis->input, size);
        }
        axis->output = size;
        if (axis->input > 0) {
            axis->numerator = (double)size;
            axis->denominator = (double)axis->input;
        }
    }
    resize->by_sizes = true;
    resize->keeps_aspect = policy != 0;
    return policy ? keep_aspect(resize, policy == 2, error) : OPD_OK;
}

/* Exporters leave an input out by giving an empty one. */
static const opd_value *given(const opd_node *node, size_t index)
{
    const opd_value *value = node_input(node, index);

    return value && value_count(value) > 0 ? value : NULL;
}

static opd_status read_extent(struct resize_geometry *resize, const opd_node *node,
                              opd_error *error)
{
    const opd_attribute *list = node_attribute(node, "scales");
    const opd_value *scales = given(node, resize->rounding == RESIZE_BY_DIRECTION ? 1 : 2);

    if (list) {
        return apply_scales(resize, list->floats, (int64_t)list->count, error);
    }
    if (node_attribute(node, "height_scale")) {
        const float image[] = {1, 1, node_float(node, "height_scale", 1),
                               node_float(node, "width_scale", 1)};

        return apply_scales(resize, image, COUNT_OF(image), error);
    }
    if (!scales == !given(node, 3)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected either scales or sizes, but got %s",
                        scales ? "both" : "neither");
    }
    if (!scales) {
        return apply_sizes(resize, node, error);
    }
    if (scales->dtype != OPD_FLOAT32) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "scales is %s; expected float32",
                        opd_dtype_name(scales->dtype));
    }
    return apply_scales(resize, scales->data, value_count(scales), error);
}

opd_status resize_read(struct resize_geometry *resize, const opd_node *node, opd_error *error)
{
    const opd_value *roi = given(node, 1);

    *resize = (struct resize_geometry){.rank = node->inputs[0]->rank};

    opd_status status = read_modes(resize, node, error);

    status = status ? status : read_axes(resize, node, error);
    status = status ? status : read_extent(resize, node, error);
    if (status) {
        return status;
    }
    if (resize->transform == RESIZE_CROP &&
        (!roi || !(OPD_BIT(roi->dtype) & OPD_FLOAT_DTYPES) || roi->rank != 1 ||
         roi->shape[0] != 2 * resize->listed_count)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "tf_crop_and_resize expects roi to be a list of %d floats",
                        2 * resize->listed_count);
    }
    return OPD_OK;
}

bool resize_keeps(const struct resize_geometry *resize, int axis)
{
    const struct resize_axis *line = &resize->axes[axis];

    if (resize->transform == RESIZE_CROP) {
        return !line->listed;
    }
    return line->input == line->output && line->numerator == line->denominator;
}

/* Output position to input position, as if both counted from the same corner. */
static double unscale(const struct resize_geometry *resize, const struct resize_axis *axis,
                      double position)
{
    double result = position * axis->denominator / axis->numerator;

    return resize->mode == RESIZE_NEAREST && !resize->by_sizes ? round_like_scale(result) : result;
}

static double coordinate(const struct resize_geometry *resize, const struct resize_axis *axis,
                         double x)
{
    double last = (double)(axis->input - 1);
    double steps = (double)(axis->output - 1);

    switch (resize->transform) {
    case RESIZE_HALF_PIXEL_SYMMETRIC:
        return ((double)axis->input - unscale(resize, axis, steps + 1)) / 2 +
               unscale(resize, axis, x + 0.5) - 0.5;
    case RESIZE_PYTORCH_HALF_PIXEL:
        return steps > 0 ? unscale(resize, axis, x + 0.5) - 0.5 : 0;
    case RESIZE_ALIGN_CORNERS: /* by the whole length, also where a scale gives a fractional one */
        return steps > 0 ? x * last / steps : 0;
    case RESIZE_ASYMMETRIC:
        return unscale(resize, axis, x);
    case RESIZE_TF_HALF_PIXEL:
        return unscale(resize, axis, x + 0.5);
    case RESIZE_CROP:
        return steps > 0 ? axis->start * last + x * (axis->end - axis->start) * last / steps
                         : (axis->start + axis->end) * last / 2;
    default:
        return unscale(resize, axis, x + 0.5) - 0.5;
    }
}

static double nearest(const struct resize_geometry *resize, const struct resize_axis *axis,
                      double x)
{
    switch (resize->rounding) {
    case RESIZE_ROUND_PREFER_FLOOR:
        return ceil(x - 0.5);
    case RESIZE_ROUND_PREFER_CEIL:
        return floor(x + 0.5);
    case RESIZE_FLOOR:
        return floor(x);
    case RESIZE_CEIL:
        return ceil(x);
    default:
        return axis->numerator < axis->denominator ? ceil(x) : floor(x);
    }
}

/* Antialiasing widens the filter by the factor that the axis shrinks by. */
static double stretch(const struct resize_geometry *resize, const struct resize_axis *axis)
{
    return resize->antialias ? fmax(1, axis->denominator / axis->numerator) : 1;
}

static double radius(const struct resize_geometry *resize, const struct resize_axis *axis)
{
    return (resize->mode == RESIZE_CUBIC ? 2 : 1) * stretch(resize, axis);
}

static int64_t clamp(int64_t position, const struct resize_axis *axis)
{
    if (position < 0) {
        return 0;
    }
    return position < axis->input ? position : axis->input - 1;
}

double cubic_weight(double distance, double coefficient)
{
    double x = fabs(distance);

    if (x <= 1) {
        return ((coefficient + 2) * x - (coefficient + 3)) * x * x + 1;
    }
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * coefficient : 0;
}

int64_t resize_taps(const struct resize_geometry *resize, int axis)
{
    const struct resize_axis *line = &resize->axes[axis];

    if (resize->mode == RESIZE_NEAREST || resize_keeps(resize, axis)) {
        return 1;
    }
    return (int64_t)fmin((double)line->input, ceil(2 * radius(resize, line)));
}

int64_t resize_sample(const struct resize_geometry *resize, int axis, int64_t position,
                      int64_t *first, double *weights)
{
    const struct resize_axis *line = &resize->axes[axis];
    double x = coordinate(resize, line, (double)position);

    *first = position;
    weights[0] = 1;
    if (resize_keeps(resize, axis)) {
        return 1;
    }
    if (resize->transform == RESIZE_CROP && !(x >= 0 && x <= (double)(line->input - 1))) {
        *first = 0;
        return 0;
    }
    if (resize->mode == RESIZE_NEAREST) {
        *first = clamp((int64_t)nearest(resize, line, x), line);
        return 1;
    }

    double reach = radius(resize, line);
    int64_t low = (int64_t)floor(x - reach) + 1;
    /* The second bound keeps rounding from adding a tap to those that resize_taps() counts. */
    int64_t high = (int64_t)fmin(ceil(x + reach), (double)low + ceil(2 * reach)) - 1;
    int64_t count = clamp(high, line) - clamp(low, line) + 1;
    double total = 0;

    *first = clamp(low, line);
    if (count == 1) {
        return 1;
    }
    memset(weights, 0, (size_t)count * sizeof *weights);
    for (int64_t tap = low; tap <= high; tap++) {
        double distance = ((double)tap - x) / stretch(resize, line);
        double weight = resize->mode == RESIZE_CUBIC
                            ? cubic_weight(distance, resize->cubic_coefficient)
                            : 1 - fabs(distance);

        if (!resize->exclude_outside || tap == clamp(tap, line)) {
            weights[clamp(tap, line) - *first] += weight;
            total += weight;
        }
    }
    for (int64_t i = 0; i < count; i++) {
        weights[i] /= total;
    }
    return count;
}
