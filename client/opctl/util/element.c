#include "client/opctl/util/element.h"

#include <math.h>
#include <string.h>

static double from_float16(uint16_t bits)
{
    int exponent = bits >> 10 & 31;
    int fraction = bits & 1023;
    double magnitude = ldexp(exponent ? fraction + 1024 : 2 * fraction, exponent - 25);

    if (exponent == 31) {
        magnitude = fraction ? NAN : INFINITY;
    }
    return bits >> 15 ? -magnitude : magnitude;
}

static double from_bfloat16(uint16_t bits)
{
    uint32_t wide = (uint32_t)bits << 16;
    float value;

    memcpy(&value, &wide, sizeof value);
    return value;
}

double element_at(const opd_tensor *tensor, int64_t offset)
{
    switch (tensor->dtype) {
    case OPD_FLOAT32:
        return ((const float *)tensor->data)[offset];
    case OPD_FLOAT16:
        return from_float16(((const uint16_t *)tensor->data)[offset]);
    case OPD_BFLOAT16:
        return from_bfloat16(((const uint16_t *)tensor->data)[offset]);
    case OPD_FLOAT64:
        return ((const double *)tensor->data)[offset];
    case OPD_INT8:
        return ((const int8_t *)tensor->data)[offset];
    case OPD_INT16:
        return ((const int16_t *)tensor->data)[offset];
    case OPD_INT32:
        return ((const int32_t *)tensor->data)[offset];
    case OPD_INT64:
        return (double)((const int64_t *)tensor->data)[offset];
    case OPD_UINT16:
        return ((const uint16_t *)tensor->data)[offset];
    case OPD_UINT32:
        return ((const uint32_t *)tensor->data)[offset];
    case OPD_UINT64:
        return (double)((const uint64_t *)tensor->data)[offset];
    default:
        return ((const uint8_t *)tensor->data)[offset];
    }
}

json_t *element_json(const opd_tensor *tensor, int64_t offset)
{
    switch (tensor->dtype) {
    case OPD_FLOAT32:
    case OPD_FLOAT16:
    case OPD_BFLOAT16:
    case OPD_FLOAT64:
        return json_from_double(element_at(tensor, offset));
    case OPD_INT64:
        return json_integer(((const int64_t *)tensor->data)[offset]);
    case OPD_UINT64: {
        int64_t bits = ((const int64_t *)tensor->data)[offset];

        /* Jansson has no integers from 2^63 on. */
        return bits >= 0 ? json_integer(bits) : json_from_double(element_at(tensor, offset));
    }
    case OPD_BOOL:
        return json_boolean(element_at(tensor, offset) != 0);
    default:
        return json_integer((json_int_t)element_at(tensor, offset));
    }
}

int64_t element_offset(const opd_tensor *tensor, int64_t index)
{
    int64_t offset = 0;

    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        offset += index % tensor->shape[axis] * tensor->strides[axis];
        index /= tensor->shape[axis];
    }
    return offset;
}
