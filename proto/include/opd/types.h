/* The vocabulary shared by clients, the daemon and plugins. Nothing here needs a library.
 *
 * Every number and every struct layout in this file is ABI: lists grow only at their end. */
#ifndef OPD_TYPES_H
#define OPD_TYPES_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OPD_EXPORT __attribute__((visibility("default")))
#define OPD_MAX_RANK 8

/* X(constant, name on the wire) */
#define OPD_STATUS_LIST(X)                                                                         \
    X(OPD_OK, "ok")                                                                                \
    X(OPD_INVALID_ARGUMENT, "invalid_argument")                                                    \
    X(OPD_NOT_FOUND, "not_found")                                                                  \
    X(OPD_UNSUPPORTED, "unsupported")                                                              \
    X(OPD_FORMAT_MISMATCH, "format_mismatch")                                                      \
    X(OPD_TOO_LARGE, "too_large")                                                                  \
    X(OPD_OVERLOADED, "overloaded")                                                                \
    X(OPD_DEADLINE_EXCEEDED, "deadline_exceeded")                                                  \
    X(OPD_UNAVAILABLE, "unavailable")                                                              \
    X(OPD_PERMISSION_DENIED, "permission_denied")                                                  \
    X(OPD_WORKER_CRASHED, "worker_crashed")                                                        \
    X(OPD_INTERNAL, "internal")                                                                    \
    X(OPD_CANCELLED, "cancelled") /* only for a request that `cancel` names; never a plugin's */

typedef enum opd_status {
#define OPD_X(constant, name) constant,
    OPD_STATUS_LIST(OPD_X)
#undef OPD_X
} opd_status;

/* X(constant, name on the wire, bytes per element). A bool is one byte; any but 0 is true. */
#define OPD_DTYPE_LIST(X)                                                                          \
    X(OPD_FLOAT32, "float32", 4)                                                                   \
    X(OPD_FLOAT16, "float16", 2)                                                                   \
    X(OPD_BFLOAT16, "bfloat16", 2)                                                                 \
    X(OPD_FLOAT64, "float64", 8)                                                                   \
    X(OPD_INT8, "int8", 1)                                                                         \
    X(OPD_UINT8, "uint8", 1)                                                                       \
    X(OPD_INT16, "int16", 2)                                                                       \
    X(OPD_INT32, "int32", 4)                                                                       \
    X(OPD_INT64, "int64", 8)                                                                       \
    X(OPD_BOOL, "bool", 1)                                                                         \
    X(OPD_UINT16, "uint16", 2)                                                                     \
    X(OPD_UINT32, "uint32", 4)                                                                     \
    X(OPD_UINT64, "uint64", 8)

typedef enum opd_dtype {
    OPD_DTYPE_NONE,
#define OPD_X(constant, name, size) constant,
    OPD_DTYPE_LIST(OPD_X)
#undef OPD_X
} opd_dtype;

typedef enum opd_format {
    OPD_FORMAT_NONE, /* in a tensor: the strides decide; in a request: "preserve" */
    OPD_FORMAT_ANY,  /* in a request only: whichever costs least */
    OPD_CONTIGUOUS,
    OPD_COLUMN_MAJOR,
    OPD_CHANNELS_LAST_1D,
    OPD_CHANNELS_LAST,
    OPD_CHANNELS_LAST_3D,
} opd_format;

/* A view of memory that someone else owns. The shape is in logical order (N,C,H,W) whatever the
 * layout. Strides count elements, and may be zero or negative. */
typedef struct opd_tensor {
    void *data; /* element [0,...,0] */
    opd_dtype dtype;
    opd_format format; /* settles what the strides leave open, as for N1HW */
    int rank;
    uint32_t reserved; /* zero */
    int64_t shape[OPD_MAX_RANK];
    int64_t strides[OPD_MAX_RANK];
} opd_tensor;

/* A function that takes an opd_error fills it when, and only when, it fails. */
typedef struct opd_error {
    opd_status status;
    char message[2044];
} opd_error;

__attribute__((format(printf, 3, 4))) static inline void
opd_error_set(opd_error *error, opd_status status, const char *format, ...)
{
    va_list arguments;

    if (!error) {
        return;
    }
    error->status = status;
    va_start(arguments, format);
    (void)vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

/* Fills `error`, which may be NULL, and yields `status`: return OPD_FAIL(error, status, "...").
 * It is a macro so that compilers and analysers see the value; `status` is evaluated twice. */
#define OPD_FAIL(error, status, ...) (opd_error_set(error, status, __VA_ARGS__), (status))

/* 0 for a value that is no dtype. */
static inline size_t opd_dtype_size(opd_dtype dtype)
{
#define OPD_X(constant, name, size) size,
    static const uint8_t sizes[] = {0, OPD_DTYPE_LIST(OPD_X)};
#undef OPD_X

    return (size_t)dtype < sizeof sizes ? sizes[dtype] : 0;
}

static inline const char *opd_dtype_name(opd_dtype dtype)
{
#define OPD_X(constant, name, size) name,
    static const char *const names[] = {"none", OPD_DTYPE_LIST(OPD_X)};
#undef OPD_X

    return names[opd_dtype_size(dtype) ? dtype : OPD_DTYPE_NONE];
}

/* The number of elements, for a shape already known to be in range. */
static inline int64_t opd_shape_count(int rank, const int64_t *shape)
{
    uint64_t count = 1;

    for (int axis = 0; axis < rank; axis++) {
        count *= (uint64_t)shape[axis];
    }
    return (int64_t)count;
}

#ifdef __cplusplus
}
#endif

#endif
