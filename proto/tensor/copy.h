/* The one routine that moves elements between layouts: tiled, vectorised, and divisible among
 * threads. Decide once with copy_init(), then run any number of times. */
#ifndef PROTO_TENSOR_COPY_H
#define PROTO_TENSOR_COPY_H

#include <opd/types.h>

#include "proto/tensor/copy_plane.h"

/* Plain data: it may be copied, and needs no fini. */
struct copy {
    size_t element;
    int rank;                            /* at least 2, or 0 if there is nothing to copy */
    struct copy_axis axes[OPD_MAX_RANK]; /* merged and sorted, outermost first */
    int64_t to_offset;                   /* in bytes, of the element that is copied first */
    int64_t from_offset;
    int divided;       /* which of the last two axes the parts share out */
    copy_plane *plane; /* takes the last two axes */
};

/* Looks at dtype, shape and strides, never at data. The two agree in dtype and shape; `from` is
 * any view, and `to` any that does not overlap itself. */
void copy_init(struct copy *copy, const opd_tensor *to, const opd_tensor *from);

/* Does share `part` of `parts`, which are about equal and may run concurrently. The addresses are
 * those of element [0,...,0] and need no alignment. Nothing but elements is read or written. */
void copy_run(const struct copy *copy, void *to, const void *from, size_t part, size_t parts);

#endif
