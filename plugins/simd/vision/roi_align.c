/* RoiAlign on channels-last features. A bin is a weighted sum of whole pixels, or their maximum. */
#include "plugins/common/roi_align.h"
#include "plugins/simd/core/parallel_for.h"

#define MOST_TAPS 64 /* pixels that are summed in one pass over the channels */
#define WIDE 4       /* vectors of channels at once */

struct binding {
    struct parallel_for work;
    struct roi_align align;
};

struct bin {
    float *output;
    int64_t channels;
    bool maximum;
    bool begun; /* the output holds the result of earlier taps */
    int count;
    const float *pixels[MOST_TAPS];
    float weights[MOST_TAPS];
};

INLINE void add_vectors(const struct bin *bin, bool maximum, int vectors, int64_t channel)
{
    int64_t left = bin->channels - channel;
    vec sums[WIDE];

    UNROLL
    for (int v = 0; v < vectors; v++) {
        sums[v] = bin->begun ? vec_load_up_to(bin->output + channel + v * LANES, left - v * LANES)
                             : vec_splat(maximum ? -INFINITY : 0);
    }
    for (int tap = 0; tap < bin->count; tap++) {
        vec weight = vec_splat(bin->weights[tap]);

        UNROLL
        for (int v = 0; v < vectors; v++) {
            vec x = vec_load(bin->pixels[tap] + channel + v * LANES);

            sums[v] = maximum ? vec_max(sums[v], x * weight) : vec_fma(x, weight, sums[v]);
        }
    }
    UNROLL
    for (int v = 0; v < vectors; v++) {
        vec_store_up_to(bin->output + channel + v * LANES, sums[v], left - v * LANES);
    }
}

static void add_taps(struct bin *bin)
{
    int64_t channel = 0;

    for (; !bin->maximum && channel + WIDE * LANES <= bin->channels; channel += WIDE * LANES) {
        add_vectors(bin, false, WIDE, channel);
    }
    for (; channel < bin->channels; channel += LANES) {
        add_vectors(bin, bin->maximum, 1, channel);
    }
    bin->begun = true;
    bin->count = 0;
}

/* False if the run was cancelled. */
static bool align_bin(const opd_call *call, struct bin *bin, const float *image,
                      const struct roi_samples *down, const struct roi_samples *across)
{
    double count = (double)most(down->count, 1) * (double)most(across->count, 1);
    double share = bin->maximum ? 1 : 1 / count;
    double inside = 0;
    struct roi_neighbours y;
    struct roi_neighbours x;

    bin->begun = false;
    for (int64_t row = down->first; row < down->end; row++) {
        if (!roi_find_neighbours(&y, down, row, call->inputs[0], 2)) {
            continue;
        }
        if (bin->begun && !call->host->checkpoint(call->host)) {
            return false;
        }
        for (int64_t column = across->first; column < across->end; column++) {
            if (!roi_find_neighbours(&x, across, column, call->inputs[0], 3)) {
                continue;
            }
            if (bin->count == MOST_TAPS) {
                add_taps(bin);
            }
            UNROLL
            for (int corner = 0; corner < 4; corner++) {
                bin->pixels[bin->count] = image + y.offsets[corner / 2] + x.offsets[corner % 2];
                bin->weights[bin->count++] =
                    (float)(y.weights[corner / 2] * x.weights[corner % 2] * share);
            }
            inside++;
        }
    }
    add_taps(bin);
    for (int64_t i = 0; bin->maximum && inside < count && i < bin->channels; i++) {
        bin->output[i] = bin->output[i] < 0 ? 0 : bin->output[i]; /* as a sample outside is */
    }
    return true;
}

/* An item is one row of a box's bins. */
static void align_rows(const opd_call *call, int64_t first, int64_t end, int64_t thread)
{
    const struct roi_align *align = &((const struct binding *)call->binding)->align;
    const opd_tensor *input = call->inputs[0];
    const opd_tensor *output = call->outputs[0];
    struct bin bin = {.channels = output->shape[1], .maximum = align->maximum};

    (void)thread;
    for (int64_t item = first; item < end; item++) {
        int64_t box = item / output->shape[2];
        int64_t row = item % output->shape[2];
        const float *image = (const float *)input->data + roi_image(call, box) * input->strides[0];
        struct roi_samples down = roi_bin_samples(align, call, box, 2, row);

        for (int64_t column = 0; column < output->shape[3]; column++) {
            struct roi_samples across = roi_bin_samples(align, call, box, 3, column);

            bin.output =
                (float *)output->data + (item * output->shape[3] + column) * pixel_pitch(output);
            if (!align_bin(call, &bin, image, &down, &across)) {
                return;
            }
        }
    }
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *output = call->node->outputs[0];
    double bins = (double)value_count(output) / (double)most(output->shape[1], 1);
    double vectors = (double)divide_up(output->shape[1], LANES);

    (void)error;
    estimate->flops = roi_align_flops(call->node);
    estimate->cost =
        200 + 20 * bins + estimate->flops / (double)most(output->shape[1], 1) * (1 + vectors / 4);
    return OPD_OK;
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const int64_t *shape = call->outputs[0]->shape;
    struct binding binding = {.work = parallel_for_new(call, shape[0] * shape[2], align_rows)};

    (void)roi_align_read(&binding.align, call->node, NULL);
    return binding_new(call, &binding, sizeof binding, error);
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct binding *binding = call->binding;
    opd_status status = roi_align_check_boxes(&binding->align, call, error);

    return status ? status : parallel_for_run(call, error);
}

static const opd_signature signatures[] = {{INPUTS(PIXELS, ANY_VIEW), OUTPUTS(PIXELS)}};

static const opd_kernel kernels[] = {
    {PARALLEL_KERNEL("pixels", "RoiAlign"), SIGNATURES(signatures), .supports = supports,
     .bind = bind, .run = run},
};

DEFINE_TABLE(roi_align, kernels);
