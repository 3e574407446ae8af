/* Copies elements between two tensors of any strides, where on one side a tensor of indices may add
 * to each place. Gathering, scattering, tiling and moving blocks of pixels are all such copies. */
#ifndef SIMD_INDEX_INDEXED_COPY_H
#define SIMD_INDEX_INDEXED_COPY_H

#include "plugins/simd/core/loops.h"
#include "plugins/simd/core/parallel_for.h"

/* The tensors of the loops. */
enum {
    PLAIN_SIDE,
    INDEXED_SIDE,
    INDICES,
};

/* What becomes of an element that is already there. All but the first are for float32. */
enum combination {
    COMBINE_REPLACE,
    COMBINE_ADD,
    COMBINE_MULTIPLY,
    COMBINE_MAXIMUM,
    COMBINE_MINIMUM,
};

/* Set `loops` with loops_add() and the fields after it, and then call indexed_copy_finish(). */
struct indexed_copy {
    struct parallel_for work;
    struct loop run; /* these two are the innermost loops, and share one index */
    struct loop repeat;
    int64_t chunks; /* into which a run is cut */

    struct loops loops;
    bool scatters; /* it writes the indexed side, in the order of the loops */
    enum combination combination;
    int first_axis;       /* of input 0, the first that an index chooses along */
    int tuple;            /* indices for each place, from input 1 */
    int64_t tuple_stride; /* from one of them to the next */
};

/* These set the loops for an index at each element, along `first_axis`, and for tuples along the
 * last axis of `indices`, whose axes before `first_axis` are those of the indexed side. */
void indexed_copy_by_elements(struct indexed_copy *copy, const opd_tensor *plain,
                              const opd_tensor *indexed, const opd_tensor *indices);
void indexed_copy_by_tuples(struct indexed_copy *copy, const opd_tensor *plain,
                            const opd_tensor *indexed, const opd_tensor *indices);

/* The indexed side is input 0 and the plain one the output, or for a scatter the output and input
 * 2. */
void indexed_copy_finish(struct indexed_copy *copy, const opd_call *call);

/* The same, and sets call->binding. */
opd_status indexed_copy_bind(opd_call *call, struct indexed_copy *copy, opd_error *error);

/* Checks the indices of the copy that call->binding starts with, and then runs it. */
opd_status indexed_copy_run(const opd_call *call, opd_error *error);

/* An opd_kernel.supports that takes every node. */
opd_status indexed_copy_supports(const opd_call *call, opd_estimate *estimate, opd_error *error);

#define INDEX_VIEW                                                                                 \
    {                                                                                              \
        .dtypes = OPD_BIT(OPD_INT32) | OPD_BIT(OPD_INT64), .density = OPD_STRIDED                  \
    }

#endif
