/* RoiAlign. It is not batched, since it names samples by their place in the batch. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

#define LARGEST_SAMPLING_RATIO 256
#define FARTHEST_CORNER 0x1p40

struct alignment {
    const opd_call *call;
    bool maximum;
    bool half_pixel;
    int64_t sampling_ratio;
    double scale;
};

/* Sample i of a bin lies at start + (i + 0.5) * step on one axis. Only those from `first` to
 * before `end` can touch the image. */
struct samples {
    double start;
    double step;
    int64_t count;
    int64_t first;
    int64_t end;
};

/* The two pixels around a sample on one axis. */
struct neighbours {
    int64_t offsets[2];
    double weights[2];
};

static opd_status read_alignment(struct alignment *alignment, const opd_node *node,
                                 opd_error *error)
{
    static const char *const modes[] = {"avg", "max", NULL};
    static const char *const transforms[] = {"half_pixel", "output_half_pixel", NULL};
    int mode = 0;
    int transform = 0;

    TRY(check_choice(node, "mode", modes, &mode, error));
    TRY(check_choice(node, "coordinate_transformation_mode", transforms, &transform, error));
    alignment->maximum = mode == 1;
    alignment->half_pixel = node->opset >= 16 && transform == 0;
    alignment->sampling_ratio = node_int(node, "sampling_ratio", 0);
    alignment->scale = node_float(node, "spatial_scale", 1);
    if (alignment->sampling_ratio > LARGEST_SAMPLING_RATIO) {
        return INVALID(error, "sampling_ratio is %" PRId64 "; expected at most %d",
                       alignment->sampling_ratio, LARGEST_SAMPLING_RATIO);
    }
    return OPD_OK;
}

static opd_status infer_align(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *image = node->inputs[0];
    int64_t height = node_int(node, "output_height", 1);
    int64_t width = node_int(node, "output_width", 1);
    struct alignment alignment;

    TRY(read_alignment(&alignment, node, error));
    TRY(check_same_dtype(node, 0, 1, OPD_FLOAT_DTYPES, error));
    TRY(check_dtype(node, 2, INDEX_DTYPES, error));
    TRY(check_rank(node, 0, 4, 4, error));
    TRY(check_rank(node, 2, 1, 1, error));

    int64_t boxes = node->inputs[2]->shape[0];

    TRY(check_shape(node, 1, 2, (int64_t[]){boxes, 4}, error));
    if (height < 1 || width < 1) {
        return INVALID(error,
                       "output_height and output_width are %" PRId64 " and %" PRId64
                       "; expected at least 1",
                       height, width);
    }
    value_set(outputs[0], image->dtype, 4, (int64_t[]){boxes, image->shape[1], height, width});
    return OPD_OK;
}

static opd_status supports_align(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    double ratio = (double)node_int(call->node, "sampling_ratio", 0);
    double samples = ratio > 0 ? ratio * ratio : 4; /* the boxes decide */

    (void)error;
    return estimate_plain(call, 8 * samples * (double)value_count(call->node->outputs[0]),
                          estimate);
}

static double box_corner(const struct alignment *alignment, int64_t box, int which)
{
    const opd_tensor *boxes = alignment->call->inputs[1];

    return tensor_get(boxes, box * boxes->strides[0] + which * boxes->strides[1]) *
           alignment->scale;
}

static int64_t box_sample(const opd_call *call, int64_t box)
{
    return tensor_get_int(call->inputs[2], box * call->inputs[2]->strides[0]);
}

static struct samples bin_samples(const struct alignment *alignment, const int64_t *index, int axis)
{
    double start = box_corner(alignment, index[0], 3 - axis);
    double length = box_corner(alignment, index[0], 5 - axis) - start;
    double bin = (alignment->half_pixel ? length : fmax(length, 1)) /
                 (double)alignment->call->outputs[0]->shape[axis];
    double size = (double)alignment->call->inputs[0]->shape[axis];
    /* Rounding the bin to float32 keeps one that is meant to be whole from gaining a sample. */
    double count = alignment->sampling_ratio > 0 ? (double)alignment->sampling_ratio
                                                 : fmax(ceilf((float)bin), 0);
    struct samples samples = {.start = start - (alignment->half_pixel ? 0.5 : 0) +
                                       (double)index[axis] * bin,
                              .step = bin / fmax(count, 1),
                              .count = (int64_t)count,
                              .end = (int64_t)count};

    /* A box may be far larger than the image, and work must follow the image. */
    if (count > LARGEST_SAMPLING_RATIO) {
        samples.first = real_to_int((-1 - samples.start) / samples.step - 1, 0, samples.count);
        samples.end = real_to_int((size - samples.start) / samples.step + 1, 0, samples.count);
    }
    return samples;
}

/* False if the sample lies outside the image. */
static bool find_neighbours(struct neighbours *neighbours, const struct samples *samples, int64_t i,
                            const opd_tensor *image, int axis)
{
    double x = samples->start + ((double)i + 0.5) * samples->step;
    int64_t size = image->shape[axis];

    if (x < -1 || x > (double)size || size == 0) {
        return false;
    }
    x = fmin(fmax(x, 0), (double)(size - 1));

    int64_t low = (int64_t)x;
    int64_t high = low + 1 < size ? low + 1 : low;

    *neighbours = (struct neighbours){{low * image->strides[axis], high * image->strides[axis]},
                                      {1 - (x - (double)low), x - (double)low}};
    return true;
}

/* In mode max, ONNX takes the largest weighted pixel, and not the largest interpolated sample. */
static void add_sample(const struct alignment *alignment, const struct row *channels,
                       const struct neighbours *y, const struct neighbours *x, double *results)
{
    double values[ROW_MAX];

    for (int corner = 0; corner < 4; corner++) {
        int64_t offset = y->offsets[corner / 2] + x->offsets[corner % 2];
        double weight = y->weights[corner / 2] * x->weights[corner % 2];
        struct row row = *channels;

        row.data = (char *)row.data + offset * (int64_t)opd_dtype_size(row.dtype);
        row_load(&row, values);
        for (int64_t i = 0; i < row.length; i++) {
            double value = weight * values[i];

            if (!alignment->maximum) {
                results[i] += value;
            } else if (value > results[i] || isnan(value)) {
                results[i] = value;
            }
        }
    }
}

static void align_channels(const struct alignment *alignment, const int64_t *index)
{
    const opd_tensor *image = alignment->call->inputs[0];
    const int64_t origin[OPD_MAX_RANK] = {box_sample(alignment->call, index[0]), index[1]};
    struct row output = tensor_row_at(alignment->call->outputs[0], index, 1);
    struct samples down = bin_samples(alignment, index, 2);
    struct samples across = bin_samples(alignment, index, 3);
    double count = fmax((double)down.count * (double)across.count, 1);
    double inside = 0;
    double results[ROW_MAX] = {0};

    for (int64_t i = 0; alignment->maximum && i < output.length; i++) {
        results[i] = -INFINITY;
    }
    for (int64_t row = down.first; row < down.end; row++) {
        for (int64_t column = across.first; column < across.end; column++) {
            struct neighbours y;
            struct neighbours x;

            if (find_neighbours(&y, &down, row, image, 2) &&
                find_neighbours(&x, &across, column, image, 3)) {
                struct row channels = tensor_row_at(image, origin, 1);

                add_sample(alignment, &channels, &y, &x, results);
                inside++;
            }
        }
    }
    for (int64_t i = 0; i < output.length; i++) {
        if (!alignment->maximum) {
            results[i] /= count;
        } else if (inside < count && results[i] < 0) {
            results[i] = 0; /* the value of a sample outside */
        }
    }
    row_store(&output, results);
}

static void align_bins(void *context, int64_t begin, int64_t end, size_t thread)
{
    const struct alignment *alignment = context;
    const int64_t *shape = alignment->call->outputs[0]->shape;
    int64_t index[OPD_MAX_RANK] = {0};

    (void)thread;
    for (int64_t bin = begin; bin < end; bin++) {
        index_from_position(4, (int64_t[]){shape[0], 1, shape[2], shape[3]}, bin, index);
        for (; index[1] < shape[1]; index[1] += ROW_MAX) {
            align_channels(alignment, index);
        }
    }
}

static opd_status run_align(const opd_call *call, opd_error *error)
{
    const opd_tensor *output = call->outputs[0];
    int64_t images = call->inputs[0]->shape[0];
    struct alignment alignment = {.call = call};

    TRY(read_alignment(&alignment, call->node, error));
    for (int64_t box = 0; box < output->shape[0]; box++) {
        if (box_sample(call, box) < 0 || box_sample(call, box) >= images) {
            return INVALID(error,
                           "box %" PRId64 " has batch index %" PRId64 ", but there are %" PRId64
                           " images",
                           box, box_sample(call, box), images);
        }
        for (int which = 0; which < 4; which++) {
            if (!(fabs(box_corner(&alignment, box, which)) <= FARTHEST_CORNER)) {
                return INVALID(error, "box %" PRId64 " has a corner at %g; expected it within %g",
                               box, box_corner(&alignment, box, which), FARTHEST_CORNER);
            }
        }
    }
    parallel_for(call->host, tensor_count(output) / output->shape[1], 32 * (double)output->shape[1],
                 align_bins, &alignment);
    return OPD_OK;
}

#define ALIGN_RULES                                                                                \
    STRING("mode"), INT("output_height"), INT("output_width"), INT("sampling_ratio"),              \
        FLOAT("spatial_scale")

static const opd_operator operators[] = {
    {OPERATOR("RoiAlign", 10, 15), ARITY(3, 3, 1, 1), SENSITIVE, ATTRIBUTES(ALIGN_RULES),
     .infer = infer_align},
    {OPERATOR("RoiAlign", 16, 0), ARITY(3, 3, 1, 1), SENSITIVE,
     ATTRIBUTES(ALIGN_RULES, STRING("coordinate_transformation_mode")), .infer = infer_align},
};

static const opd_kernel kernels[] = {
    {KERNEL("RoiAlign", strided_numbers), THREADED, .supports = supports_align, .run = run_align},
};

const opd_table roi_align_table = TABLE(operators, kernels);
