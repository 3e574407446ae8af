/* The inner loops of a copy. A routine chosen for a plane also takes it with one axis cut short:
 * the longer, or one of dozens of places. */
#ifndef PROTO_TENSOR_COPY_PLANE_H
#define PROTO_TENSOR_COPY_PLANE_H

#include <opd/types.h>

struct copy_axis {
    int64_t size;
    int64_t to; /* strides in bytes */
    int64_t from;
};

/* Copies rows.size by columns.size elements. */
typedef void copy_plane(char *to, const char *from, struct copy_axis rows, struct copy_axis columns,
                        size_t element);

/* The best routine that every CPU runs. */
copy_plane *copy_plane_portable(struct copy_axis rows, struct copy_axis columns, size_t element);

/* A better one for this CPU and this plane, or NULL. A `cold` one is not expected in any cache. */
copy_plane *copy_plane_avx2(struct copy_axis rows, struct copy_axis columns, size_t element,
                            bool cold);

#endif
