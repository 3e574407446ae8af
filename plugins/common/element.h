/* Elements of any dtype, seen as double or as int64_t. Every conversion is defined for every value:
 * a real becomes an integer by truncation, saturating, with NaN as 0; an integer becomes a
 * narrower one by wrapping; whatever is not zero becomes true. */
#ifndef COMMON_ELEMENT_H
#define COMMON_ELEMENT_H

#include "plugins/common/half.h"

#include <math.h>
#include <opd/plugin.h>

static inline bool dtype_is_float(opd_dtype dtype)
{
    return (OPD_BIT(dtype) & OPD_FLOAT_DTYPES) != 0;
}

static inline int64_t real_to_int(double value, int64_t least, int64_t most)
{
    if (isnan(value)) {
        return 0;
    }
    if (value <= (double)least) {
        return least;
    }
    return value >= (double)most ? most : (int64_t)value;
}

static inline uint64_t real_to_uint64(double value)
{
    if (value >= 0x1p64) {
        return UINT64_MAX;
    }
    return value > 0 ? (uint64_t)value : 0;
}

/* A uint64 is seen as the int64_t of the same bits. This gives an integer that sorts as the element
 * does, and from that the element again. */
static inline int64_t int_sort_key(opd_dtype dtype, int64_t value)
{
    return dtype == OPD_UINT64 ? value ^ INT64_MIN : value;
}

/* X(dtype, its C type, an element `e` as a number, that of a double `v`, that of an int64_t `v`) */
#define ELEMENT_FLOAT_LIST(X)                                                                      \
    X(OPD_FLOAT32, float, e, v, v)                                                                 \
    X(OPD_FLOAT16, uint16_t, float_from_float16(e), float16_from_double(v),                        \
      float16_from_double((double)v))                                                              \
    X(OPD_BFLOAT16, uint16_t, float_from_bfloat16(e), bfloat16_from_double(v),                     \
      bfloat16_from_double((double)v))                                                             \
    X(OPD_FLOAT64, double, e, v, v)
#define ELEMENT_INTEGER_LIST(X)                                                                    \
    X(OPD_INT8, int8_t, e, real_to_int(v, INT8_MIN, INT8_MAX), v)                                  \
    X(OPD_UINT8, uint8_t, e, real_to_int(v, 0, UINT8_MAX), v)                                      \
    X(OPD_INT16, int16_t, e, real_to_int(v, INT16_MIN, INT16_MAX), v)                              \
    X(OPD_INT32, int32_t, e, real_to_int(v, INT32_MIN, INT32_MAX), v)                              \
    X(OPD_INT64, int64_t, e, real_to_int(v, INT64_MIN, INT64_MAX), v)                              \
    X(OPD_UINT16, uint16_t, e, real_to_int(v, 0, UINT16_MAX), v)                                   \
    X(OPD_UINT32, uint32_t, e, real_to_int(v, 0, UINT32_MAX), v)                                   \
    X(OPD_UINT64, uint64_t, e, real_to_uint64(v), v)                                               \
    X(OPD_BOOL, uint8_t, e != 0, v != 0, v != 0)
#define ELEMENT_LIST(X) ELEMENT_FLOAT_LIST(X) ELEMENT_INTEGER_LIST(X)

/* Room for one element of any dtype. */
union element {
    int64_t int64;
    int32_t int32;
    int16_t int16;
    uint16_t half;
    uint8_t byte;
    float float32;
    double float64;
};

/* `offset` counts elements from `data`. */
static inline double element_get(opd_dtype dtype, const void *data, int64_t offset)
{
#define X(constant, type, number, from_real, from_int)                                             \
    case constant: {                                                                               \
        type e = ((const type *)data)[offset];                                                     \
        return (double)(number);                                                                   \
    }
    switch (dtype) {
        ELEMENT_LIST(X)
    default:
        return 0;
    }
#undef X
}

static inline int64_t element_get_int(opd_dtype dtype, const void *data, int64_t offset)
{
#define X(constant, type, number, from_real, from_int)                                             \
    case constant: {                                                                               \
        type e = ((const type *)data)[offset];                                                     \
        return (int64_t)(number);                                                                  \
    }
    switch (dtype) {
        ELEMENT_INTEGER_LIST(X)
    default:
        return real_to_int(element_get(dtype, data, offset), INT64_MIN, INT64_MAX);
    }
#undef X
}

static inline void element_set(opd_dtype dtype, void *data, int64_t offset, double v)
{
#define X(constant, type, number, from_real, from_int)                                             \
    case constant:                                                                                 \
        ((type *)data)[offset] = (type)(from_real);                                                \
        break;
    switch (dtype) {
        ELEMENT_LIST(X)
    default:
        break;
    }
#undef X
}

static inline void element_set_int(opd_dtype dtype, void *data, int64_t offset, int64_t v)
{
#define X(constant, type, number, from_real, from_int)                                             \
    case constant:                                                                                 \
        ((type *)data)[offset] = (type)(from_int);                                                 \
        break;
    switch (dtype) {
        ELEMENT_LIST(X)
    default:
        break;
    }
#undef X
}

static inline double tensor_get(const opd_tensor *tensor, int64_t offset)
{
    return element_get(tensor->dtype, tensor->data, offset);
}

static inline int64_t tensor_get_int(const opd_tensor *tensor, int64_t offset)
{
    return element_get_int(tensor->dtype, tensor->data, offset);
}

static inline void tensor_set(const opd_tensor *tensor, int64_t offset, double value)
{
    element_set(tensor->dtype, tensor->data, offset, value);
}

static inline void tensor_set_int(const opd_tensor *tensor, int64_t offset, int64_t value)
{
    element_set_int(tensor->dtype, tensor->data, offset, value);
}

#endif
