/* DFT. A length that is a power of two takes a radix-2 FFT, and any other Bluestein's convolution
 * by such FFTs, so that no length costs more than n log n. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"
#include "plugins/reference/core/scalar.h"

#include <complex.h>

#define MOST_POINTS (INT64_C(1) << 30)

struct transform {
    int axis;
    int64_t length;
    int64_t padded; /* the size of the FFTs */
    bool inverse;
    bool onesided;

    /* In the workspace, each of `padded` numbers. */
    double complex *twiddles;
    double complex *chirp;
    double complex *filter;  /* the spectrum of the chirp's conjugate */
    double complex *signals; /* one for each thread */
};

static opd_status read_transform(struct transform *transform, const opd_node *node,
                                 opd_error *error)
{
    const opd_value *input = node->inputs[0];
    struct int_list length;
    struct int_list axis;

    *transform = (struct transform){.inverse = node_int(node, "inverse", 0) != 0,
                                    .onesided = node_int(node, "onesided", 0) != 0};
    TRY(check_scalar(node, 1, error));
    TRY(check_scalar(node, 2, error));
    TRY(node_int_list(node, "dft_length", 1, &length, error));
    TRY(node_int_list(node, "axis", 2, &axis, error));
    TRY(axis_normalize(axis.count         ? int_list_get(&axis, 0)
                       : node->opset < 20 ? 1
                                          : -2,
                       input->rank, &transform->axis, error));
    if (transform->axis == input->rank - 1) {
        return INVALID(error, "the axis is the last, which holds real and imaginary parts");
    }
    int64_t size = input->shape[transform->axis];

    transform->length = length.count                                ? int_list_get(&length, 0)
                        : transform->inverse && transform->onesided ? 2 * (size - 1)
                                                                    : size;
    if (transform->length < 1 || transform->length > MOST_POINTS) {
        return INVALID(error, "the transform has %" PRId64 " points; expected 1 to 2^30",
                       transform->length);
    }
    bool is_power = (transform->length & (transform->length - 1)) == 0;

    transform->padded = 1;
    while (transform->padded < (is_power ? transform->length : 2 * transform->length - 1)) {
        transform->padded *= 2;
    }
    return OPD_OK;
}

static opd_status infer_transform(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *input = node->inputs[0];
    struct transform transform;

    TRY(check_dtype(node, 0, OPD_FLOAT_DTYPES, error));
    TRY(check_rank(node, 0, 2, OPD_MAX_RANK, error));
    TRY(read_transform(&transform, node, error));
    int64_t parts = input->shape[input->rank - 1];

    if (transform.onesided ? parts != 1 + transform.inverse : parts != 1 && parts != 2) {
        return INVALID(error, "input 0 has shape %s; expected a last size of %s", SHAPE_OF(input),
                       !transform.onesided ? "1 or 2"
                       : transform.inverse ? "2"
                                           : "1");
    }
    value_set_like(outputs[0], input);
    outputs[0]->shape[transform.axis] =
        transform.onesided && !transform.inverse ? transform.length / 2 + 1 : transform.length;
    outputs[0]->shape[input->rank - 1] = transform.onesided && transform.inverse ? 1 : 2;
    return OPD_OK;
}

static uint32_t mixed_axes(const struct transform *transform, const opd_node *node)
{
    return OPD_BIT(transform->axis) | OPD_BIT(node->inputs[0]->rank - 1);
}

static bool batch_transform(const opd_node *node, int64_t samples, const opd_batch *inputs,
                            opd_batch *outputs)
{
    struct transform transform;

    (void)samples;
    return read_transform(&transform, node, NULL) == OPD_OK &&
           batch_along(node, mixed_axes(&transform, node), inputs, outputs);
}

static void fft(const struct transform *transform, double complex *x)
{
    int64_t size = transform->padded;

    for (int64_t i = 1, reversed = 0; i < size; i++) {
        int64_t bit = size;

        do {
            bit /= 2;
            reversed ^= bit;
        } while (!(reversed & bit));
        if (i < reversed) {
            double complex other = x[reversed];

            x[reversed] = x[i];
            x[i] = other;
        }
    }
    for (int64_t half = 1, step = size / 2; half < size; half *= 2, step /= 2) {
        for (double complex *block = x; block < x + size; block += 2 * half) {
            for (int64_t i = 0; i < half; i++) {
                double complex turned = block[half + i] * transform->twiddles[i * step];

                block[half + i] = block[i] - turned;
                block[i] += turned;
            }
        }
    }
}

/* An inverse FFT is the conjugate of the FFT of the conjugate. */
static void bluestein(const struct transform *transform, double complex *x)
{
    for (int64_t i = 0; i < transform->length; i++) {
        x[i] *= transform->chirp[i];
    }
    fft(transform, x);
    for (int64_t i = 0; i < transform->padded; i++) {
        x[i] = conj(x[i] * transform->filter[i]);
    }
    fft(transform, x);
    for (int64_t i = 0; i < transform->length; i++) {
        x[i] = conj(x[i]) * transform->chirp[i] / (double)transform->padded;
    }
}

static void fill_tables(const struct transform *transform)
{
    int64_t length = transform->length;
    int64_t padded = transform->padded;

    for (int64_t i = 0; i < padded / 2; i++) {
        transform->twiddles[i] = cexp(I * (-2 * M_PI * (double)i / (double)padded));
    }
    if (padded == length) {
        return;
    }
    memset(transform->filter, 0, (size_t)padded * sizeof *transform->filter);
    for (int64_t i = 0; i < length; i++) {
        transform->chirp[i] = cexp(I * (-M_PI * (double)(i * i % (2 * length)) / (double)length));
        transform->filter[i] = transform->filter[(padded - i) % padded] = conj(transform->chirp[i]);
    }
    fft(transform, transform->filter);
}

/* The first points of a signal, as a tensor like `part`. */
static opd_tensor signal_view(const struct transform *transform, double complex *x,
                              const opd_tensor *part)
{
    opd_tensor view = *part;

    view.data = x;
    view.dtype = OPD_FLOAT64;
    view.strides[transform->axis] = 2;
    view.strides[view.rank - 1] = 1;
    return view;
}

static void transform_part(void *context, const opd_tensor *parts, const int64_t *index,
                           size_t thread)
{
    const struct transform *transform = context;
    double complex *x = transform->signals + (int64_t)thread * transform->padded;
    int64_t length = transform->length;
    opd_tensor input = parts[1];

    (void)index;
    input.shape[transform->axis] = int_minimum(input.shape[transform->axis], length);
    opd_tensor view = signal_view(transform, x, &input);

    memset(x, 0, (size_t)transform->padded * sizeof *x);
    tensor_copy(NULL, &view, &input);
    for (int64_t i = 0; transform->inverse && i < length; i++) {
        x[i] = transform->onesided && i > length / 2 ? conj(x[length - i])
                                                     : conj(x[i]) / (double)length;
    }
    (transform->padded == length ? fft : bluestein)(transform, x);
    for (int64_t i = 0; transform->inverse && i < length; i++) {
        x[i] = conj(x[i]);
    }
    view = signal_view(transform, x, &parts[0]);
    tensor_copy(NULL, &parts[0], &view);
}

static opd_status supports_transform(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    struct transform transform;

    TRY(read_transform(&transform, call->node, error));
    return estimate_plain(
        call, 2.5 * log2((double)transform.padded) * (double)value_count(call->node->outputs[0]),
        estimate);
}

static opd_status bind_transform(opd_call *call, opd_error *error)
{
    struct transform transform;

    TRY(read_transform(&transform, call->node, error));
    return reserve_doubles(call, 2 * (double)transform.padded * (3 + call->host->threads), error);
}

static opd_status run_transform(const opd_call *call, opd_error *error)
{
    struct transform transform;

    TRY(read_transform(&transform, call->node, error));
    transform.twiddles = call->workspace;
    transform.chirp = transform.twiddles + transform.padded;
    transform.filter = transform.chirp + transform.padded;
    transform.signals = transform.filter + transform.padded;
    fill_tables(&transform);
    for_each_part(call->host, (const opd_tensor *[]){call->outputs[0], call->inputs[0]}, 2,
                  mixed_axes(&transform, call->node), transform_part, &transform);
    return OPD_OK;
}

#define TRANSFORM                                                                                  \
    .value_inputs = OPD_BIT(1) | OPD_BIT(2), SENSITIVE, .infer = infer_transform,                  \
    .batch = batch_transform

static const opd_operator operators[] = {
    {OPERATOR("DFT", 17, 19), ARITY(1, 2, 1, 1),
     ATTRIBUTES(INT("axis"), INT("inverse"), INT("onesided")), TRANSFORM},
    {OPERATOR("DFT", 20, 0), ARITY(1, 3, 1, 1), ATTRIBUTES(INT("inverse"), INT("onesided")),
     TRANSFORM},
};

static const opd_kernel kernels[] = {
    {KERNEL("DFT", strided_numbers), THREADED, .supports = supports_transform,
     .bind = bind_transform, .run = run_transform},
};

const opd_table fourier_table = TABLE(operators, kernels);
