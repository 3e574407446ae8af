/* A model's output, as the code that decodes it sees it. */
#ifndef WORKER_DECODERS_OUTPUT_VIEW_H
#define WORKER_DECODERS_OUTPUT_VIEW_H

#include "proto/messages/interface.h"

/* At load it has no data, and sizes may be PORT_FREE. */
struct output_view {
    const char *name;
    bool is_integer; /* in the model */
    int rank;
    int64_t shape[OPD_MAX_RANK];
    int64_t strides[OPD_MAX_RANK];
    const float *data;
};

/* Whether two sizes are equal, or may turn out to be. */
static inline bool sizes_agree(int64_t a, int64_t b)
{
    return a == b || a == PORT_FREE || b == PORT_FREE;
}

static inline bool size_reaches(int64_t size, int64_t least)
{
    return size >= least || size == PORT_FREE;
}

/* Whether `view`, which may be NULL, has this rank and these sizes, of which any may be PORT_FREE.
 */
static inline bool view_agrees(const struct output_view *view, int rank, const int64_t *shape)
{
    bool agrees = view && view->rank == rank;

    for (int axis = 0; agrees && axis < rank; axis++) {
        agrees = sizes_agree(view->shape[axis], shape[axis]);
    }
    return agrees;
}

#define VIEW_HAS_SHAPE(view, ...)                                                                  \
    view_agrees(view, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (int64_t[]){__VA_ARGS__})

/* The address of element [i,j,0,...]. */
static inline const float *view_at(const struct output_view *view, int64_t i, int64_t j)
{
    return view->data + i * view->strides[0] + j * view->strides[1];
}

static inline struct output_view view_swap(struct output_view view, int a, int b)
{
    struct output_view swapped = view;

    swapped.shape[a] = view.shape[b];
    swapped.shape[b] = view.shape[a];
    swapped.strides[a] = view.strides[b];
    swapped.strides[b] = view.strides[a];
    return swapped;
}

#endif
