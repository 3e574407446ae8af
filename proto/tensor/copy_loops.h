/* What the portable and the AVX2 loops of a copy are both written with. */
#ifndef PROTO_TENSOR_COPY_LOOPS_H
#define PROTO_TENSOR_COPY_LOOPS_H

#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define PLANE char *to, const char *from, struct copy_axis rows, struct copy_axis columns

enum {
    LINE = 64 /* bytes */
};

INLINE int64_t least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

#endif
