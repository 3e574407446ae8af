/* Copies between float32 and float16 or bfloat16, in any layouts. Narrowing rounds to nearest even.
 */
#ifndef ENGINE_GRAPH_CAST_H
#define ENGINE_GRAPH_CAST_H

#include <opd/types.h>

struct cast {
    opd_tensor to; /* both with their axes merged, and sorted by the strides of `to` */
    opd_tensor from;
    int cut; /* a block has the axes after this one, and a chunk of it */
    int64_t chunk;
    int64_t blocks;
};

/* The two agree in shape and are not empty, and one is float32. `to` does not overlap itself. */
void cast_init(struct cast *cast, const opd_tensor *to, const opd_tensor *from);

/* Does share `part` of `parts`, which may run concurrently. The data needs no alignment. */
void cast_run(const struct cast *cast, void *to, const void *from, size_t part, size_t parts);

#endif
