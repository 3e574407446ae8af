#include "plugins/reference/vision/interpolate.h"

static double span_sum(const opd_tensor *from, const struct filter_span *spans, int axis,
                       int64_t offset)
{
    const struct filter_span *span = &spans[axis];
    double sum = 0;

    for (int64_t i = 0; i < span->count; i++) {
        int64_t next = offset + (span->first + i) * from->strides[axis];

        sum += span->weights[i] * (axis + 1 < from->rank ? span_sum(from, spans, axis + 1, next)
                                                         : tensor_get(from, next));
    }
    return sum;
}

void interpolate(const opd_tensor *to, int64_t offset, const opd_tensor *from,
                 const struct filter_span *spans)
{
    int64_t source = 0;
    int axis = 0;

    for (; axis < from->rank && spans[axis].count == 1 && spans[axis].weights[0] == 1; axis++) {
        source += spans[axis].first * from->strides[axis];
    }
    if (axis == from->rank) {
        memcpy(tensor_at(to, offset), tensor_at(from, source), opd_dtype_size(to->dtype));
        return;
    }
    double sum = span_sum(from, spans, axis, source);

    tensor_set(to, offset, dtype_is_float(to->dtype) ? sum : nearbyint(sum));
}
