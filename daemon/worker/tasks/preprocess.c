#include "daemon/worker/tasks/preprocess.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "daemon/worker/image/normalize.h"
#include "plugins/common/element.h"

/* What the model fixes for an axis, or PORT_FREE. */
static int64_t fixed_size(const struct preprocess *preprocess, const struct port *port, char letter)
{
    int axis = layout_axis(preprocess->layout, letter);

    return axis < 0 ? 1 : port->rank == PORT_FREE ? PORT_FREE : port->shape[axis];
}

static opd_status resolve_layout(struct preprocess *preprocess, const struct port *port,
                                 opd_error *error)
{
    preprocess->layout =
        preprocess->layout ? preprocess->layout : layout_guess(port->rank, port->shape);
    if (!preprocess->layout) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "its shape does not show where a picture's 1 or 3 channels go; if it takes "
                        "one, set layout to nchw, nhwc, chw, hwc or nhw");
    }
    const char *name = layout_name(preprocess->layout);
    if (port->rank != PORT_FREE && (size_t)port->rank != strlen(name)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "layout is %s, but the input has %d axes",
                        name, port->rank);
    }
    int64_t channels = fixed_size(preprocess, port, 'c');
    if (!preprocess->color) {
        preprocess->color = channels == 1 ? COLOR_GRAY : COLOR_RGB;
    }
    if (channels != PORT_FREE && channels != color_channels(preprocess->color)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "with layout %s it has %" PRId64 " channels, but its color gives %" PRId64,
                        name, channels, color_channels(preprocess->color));
    }
    return OPD_OK;
}

static opd_status resolve_size(struct preprocess *preprocess, const struct port *port,
                               opd_error *error)
{
    bool resizes = preprocess->resize[AXIS_X] > 0;

    if (resizes && !preprocess->fit) {
        return OPD_FAIL(
            error, OPD_INVALID_ARGUMENT,
            "resize needs fit: crop brings the shorter side to it, letterbox the longer "
            "side, and stretch both");
    }
    preprocess->fit = preprocess->fit ? preprocess->fit : FIT_STRETCH;
    for (int axis = 0; axis < 2; axis++) {
        const char *side = axis == AXIS_X ? "width" : "height";
        int64_t fixed = fixed_size(preprocess, port, side[0]);
        int64_t *size = &preprocess->size[axis];

        if (fixed == 0 || fixed > PICTURE_MAX_SIDE) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "no picture has a %s of %" PRId64, side,
                            fixed);
        }
        if (fixed != PORT_FREE && *size && *size != fixed) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "size is WIDTHxHEIGHT and gives a %s of %" PRId64
                            ", but the model fixes it at %" PRId64,
                            side, *size, fixed);
        }
        *size = fixed == PORT_FREE ? *size : fixed;
        preprocess->resize[axis] = resizes ? preprocess->resize[axis] : *size;
    }
    if (preprocess->fit != FIT_STRETCH && !preprocess->resize[0] && !preprocess->resize[1]) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the model takes any size, so fit needs size or resize");
    }
    return OPD_OK;
}

static bool is_uniform(const double *triple)
{
    return triple[0] == triple[1] && triple[0] == triple[2];
}

static opd_status check_range(const struct preprocess *preprocess, opd_dtype dtype,
                              opd_error *error)
{
    double span = ldexp(1, 8 * (int)opd_dtype_size(dtype));
    bool is_unsigned =
        dtype == OPD_UINT8 || dtype == OPD_UINT16 || dtype == OPD_UINT32 || dtype == OPD_UINT64;
    double end = is_unsigned ? span : dtype == OPD_FLOAT16 ? 65505 : span / 2;
    double least = is_unsigned ? 0 : -end;

    for (int channel = 0; channel < 3; channel++) {
        for (int pixel = 0; pixel <= 255; pixel += 255) {
            double value = normalized(preprocess, channel, pixel);

            if (!(nearbyint(value) >= least && nearbyint(value) < end)) {
                return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                                "scale, mean and std turn a pixel of %d into %g, which is out of "
                                "range for its dtype, %s",
                                pixel, value, opd_dtype_name(dtype));
            }
        }
    }
    return OPD_OK;
}

static opd_status resolve_values(struct preprocess *preprocess, opd_dtype dtype, opd_error *error)
{
    if (dtype == OPD_BOOL) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "its dtype, bool, cannot hold a picture");
    }
    if (preprocess->color == COLOR_GRAY &&
        !(is_uniform(preprocess->mean) && is_uniform(preprocess->std) &&
          is_uniform(preprocess->pad) && is_uniform(preprocess->background))) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "it is gray, so mean, std, pad and background take one value each");
    }
    if (preprocess->scale == 0 && dtype_is_float(dtype) &&
        (preprocess->mean[0] > 1 || preprocess->std[0] > 1)) {
        return OPD_FAIL(
            error, OPD_INVALID_ARGUMENT,
            "mean and std look meant for pixels from 0 to 255; if so set scale = 1, and "
            "if not scale = 1/255");
    }
    if (preprocess->scale == 0) {
        preprocess->scale = dtype_is_float(dtype) ? 1.0 / 255 : 1;
    }
    return check_range(preprocess, dtype, error);
}

opd_status preprocess_resolve(struct preprocess *preprocess, const struct port *port,
                              opd_error *error)
{
    opd_status status = resolve_layout(preprocess, port, error);

    status = status ? status : resolve_size(preprocess, port, error);
    return status ? status : resolve_values(preprocess, port->dtype, error);
}
