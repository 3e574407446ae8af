/* The inner loops of a copy. A routine chosen for a plane also takes it with one axis cut short:
 * the longer, or one of dozens of places. */
#ifndef PROTO_COPY_PLANE_H
#define PROTO_COPY_PLANE_H

#include "proto/copy.h"

/* The best routine that every CPU runs. */
copy_plane *copy_plane_portable(struct copy_axis rows, struct copy_axis columns, size_t element);

/* A better one for this CPU and this plane, or NULL. A `cold` one is not expected in any cache. */
copy_plane *copy_plane_avx2(struct copy_axis rows, struct copy_axis columns, size_t element,
                            bool cold);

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
