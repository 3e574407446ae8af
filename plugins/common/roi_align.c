#include "plugins/common/roi_align.h"

#include "plugins/common/arguments.h"

#include <inttypes.h>

#define LARGEST_SAMPLING_RATIO 256
#define FARTHEST_CORNER 0x1p40

opd_status roi_align_read(struct roi_align *align, const opd_node *node, opd_error *error)
{
    static const char *const modes[] = {"avg", "max", NULL};
    static const char *const transforms[] = {"half_pixel", "output_half_pixel", NULL};
    int mode = 0;
    int transform = 0;

    if (check_choice(node, "mode", modes, &mode, error) ||
        check_choice(node, "coordinate_transformation_mode", transforms, &transform, error)) {
        return OPD_INVALID_ARGUMENT;
    }
    align->maximum = mode == 1;
    align->half_pixel = node->opset >= 16 && transform == 0;
    align->sampling_ratio = node_int(node, "sampling_ratio", 0);
    align->scale = node_float(node, "spatial_scale", 1);
    if (align->sampling_ratio > LARGEST_SAMPLING_RATIO) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "sampling_ratio is %" PRId64 "; expected at most %d", align->sampling_ratio,
                        LARGEST_SAMPLING_RATIO);
    }
    return OPD_OK;
}

double roi_align_flops(const opd_node *node)
{
    double ratio = (double)node_int(node, "sampling_ratio", 0);

    return 8 * (ratio > 0 ? ratio * ratio : 4) * (double)value_count(node->outputs[0]);
}

static double box_corner(const struct roi_align *align, const opd_call *call, int64_t box,
                         int which)
{
    const opd_tensor *boxes = call->inputs[1];

    return tensor_get(boxes, box * boxes->strides[0] + which * boxes->strides[1]) * align->scale;
}

opd_status roi_align_check_boxes(const struct roi_align *align, const opd_call *call,
                                 opd_error *error)
{
    int64_t images = call->inputs[0]->shape[0];

    for (int64_t box = 0; box < call->outputs[0]->shape[0]; box++) {
        if (roi_image(call, box) < 0 || roi_image(call, box) >= images) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "box %" PRId64 " has batch index %" PRId64 ", but there are %" PRId64
                            " images",
                            box, roi_image(call, box), images);
        }
        for (int which = 0; which < 4; which++) {
            double corner = box_corner(align, call, box, which);

            if (!(fabs(corner) <= FARTHEST_CORNER)) {
                return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                                "box %" PRId64 " has a corner at %g; expected it within %g", box,
                                corner, FARTHEST_CORNER);
            }
        }
    }
    return OPD_OK;
}

struct roi_samples roi_bin_samples(const struct roi_align *align, const opd_call *call, int64_t box,
                                   int axis, int64_t place)
{
    double start = box_corner(align, call, box, 3 - axis);
    double length = box_corner(align, call, box, 5 - axis) - start;
    double bin =
        (align->half_pixel || length > 1 ? length : 1) / (double)call->outputs[0]->shape[axis];
    double size = (double)call->inputs[0]->shape[axis];
    /* Rounding the bin to float32 keeps one that is meant to be whole from gaining a sample. */
    double count =
        align->sampling_ratio > 0 ? (double)align->sampling_ratio : fmax(ceilf((float)bin), 0);
    struct roi_samples samples = {.start =
                                      start - (align->half_pixel ? 0.5 : 0) + (double)place * bin,
                                  .step = count > 1 ? bin / count : bin,
                                  .count = (int64_t)count,
                                  .end = (int64_t)count};

    /* A box may be far larger than the image, and work must follow the image. */
    if (count > LARGEST_SAMPLING_RATIO) {
        samples.first = real_to_int((-1 - samples.start) / samples.step - 1, 0, samples.count);
        samples.end = real_to_int((size - samples.start) / samples.step + 1, 0, samples.count);
    }
    return samples;
}
