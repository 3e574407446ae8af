/* The only file that sees XNNPACK. m4/xnnpack.m4 tells which version it has. */
#include "plugins/xnnpack/library.h"

#include <math.h>
#include <string.h>
#include <xnnpack.h>

#if XNNPACK_CACHES == 0
#define NO_CACHES
#elif XNNPACK_CACHES == 1
#define NO_CACHES NULL,
#else
#define NO_CACHES NULL, NULL,
#endif

static opd_status check(enum xnn_status status, const char *action, opd_error *error)
{
    switch (status) {
    case xnn_status_success:
        return OPD_OK;
    case xnn_status_out_of_memory:
        return OPD_FAIL(error, OPD_OVERLOADED, "XNNPACK has too little memory to %s", action);
    case xnn_status_unsupported_hardware:
        return OPD_FAIL(error, OPD_UNAVAILABLE, "XNNPACK does not support this CPU");
    default:
        return OPD_FAIL(error, OPD_INTERNAL, "XNNPACK failed to %s, with status %d", action,
                        (int)status);
    }
}

static const opd_host *memory_host;

/* XNNPACK's tables of pointers can be far larger than a layer's tensors, and only the host knows
 * whether they fit. Each block starts with its size, which reallocate() needs. */
static void *allocate(void *context, size_t size)
{
    char *block =
        size < PTRDIFF_MAX ? memory_host->allocate(memory_host, OPD_ALIGNMENT + size) : NULL;

    (void)context;
    if (!block) {
        return NULL;
    }
    memcpy(block, &size, sizeof size);
    return block + OPD_ALIGNMENT;
}

static void *allocate_aligned(void *context, size_t alignment, size_t size)
{
    return alignment <= OPD_ALIGNMENT ? allocate(context, size) : NULL;
}

static void deallocate(void *context, void *memory)
{
    (void)context;
    memory_host->free(memory_host, memory ? (char *)memory - OPD_ALIGNMENT : NULL);
}

static void *reallocate(void *context, void *memory, size_t size)
{
    size_t old_size = 0;

    if (memory) {
        memcpy(&old_size, (char *)memory - OPD_ALIGNMENT, sizeof old_size);
    }
    if (memory && size <= old_size && size >= old_size / 2) {
        return memory;
    }
    void *moved = allocate(context, size);
    if (moved && memory) {
        memcpy(moved, memory, size < old_size ? size : old_size);
        deallocate(context, memory);
    }
    return moved;
}

opd_status library_init(const opd_host *host, opd_error *error)
{
    static const struct xnn_allocator allocator = {
        .allocate = allocate,
        .reallocate = reallocate,
        .deallocate = deallocate,
        .aligned_allocate = allocate_aligned,
        .aligned_deallocate = deallocate,
    };

    memory_host = host;
    return check(xnn_initialize(&allocator), "start", error);
}

opd_status library_create(struct xnn_operator **op, const struct layer *layer, const float *weights,
                          opd_error *error)
{
    const struct window *w = &layer->window;
    enum xnn_status status;

    if (layer->kind == LAYER_CONNECTED) {
        status = xnn_create_fully_connected_nc_f32(w->input_channels, w->output_channels,
                                                   layer->input_pitch, layer->output_pitch, weights,
                                                   NULL, -INFINITY, INFINITY, 0, NO_CACHES op);
    } else {
        status = (layer->kind == LAYER_CONVOLUTION ? xnn_create_convolution2d_nhwc_f32
                                                   : xnn_create_deconvolution2d_nhwc_f32)(
            w->pad_begin[0], w->pad_end[1], w->pad_end[0], w->pad_begin[1], w->kernel[0],
            w->kernel[1], w->stride[0], w->stride[1], w->dilation[0], w->dilation[1], w->groups,
            w->input_channels / w->groups, w->output_channels / w->groups, layer->input_pitch,
            layer->output_pitch, weights, NULL, -INFINITY, INFINITY, 0, NO_CACHES op);
    }
    return check(status, "pack the weights", error);
}

void library_delete(struct xnn_operator *op)
{
    (void)xnn_delete_operator(op);
}

#if HAVE_DECL_XNN_RESHAPE_CONVOLUTION2D_NHWC_F32

static enum xnn_status reshape(xnn_operator_t op, const struct layer *layer, pthreadpool_t pool,
                               size_t *workspace_bytes)
{
    const struct window *w = &layer->window;
    size_t alignment; /* at most a cache line */

    switch (layer->kind) {
    case LAYER_CONVOLUTION:
        return xnn_reshape_convolution2d_nhwc_f32(op, layer->batch, w->input[0], w->input[1],
                                                  workspace_bytes, &alignment, NULL, NULL, pool);
    case LAYER_TRANSPOSED:
        return xnn_reshape_deconvolution2d_nhwc_f32(op, layer->batch, w->input[0], w->input[1],
                                                    layer_adjustment(w, 0), layer_adjustment(w, 1),
                                                    NULL, NULL, pool);
    default:
        return xnn_reshape_fully_connected_nc_f32(op, layer->batch, pool);
    }
}

static enum xnn_status setup(xnn_operator_t op, const struct layer *layer, pthreadpool_t pool,
                             const float *input, float *output, void *workspace)
{
    (void)pool;
    switch (layer->kind) {
    case LAYER_CONVOLUTION:
        return xnn_setup_convolution2d_nhwc_f32(op, workspace, input, output);
    case LAYER_TRANSPOSED:
        return xnn_setup_deconvolution2d_nhwc_f32(op, input, output);
    default:
        return xnn_setup_fully_connected_nc_f32(op, input, output);
    }
}

#else /* sizes come with the addresses, and there is no workspace */

static enum xnn_status reshape(xnn_operator_t op, const struct layer *layer, pthreadpool_t pool,
                               size_t *workspace_bytes)
{
    (void)op;
    (void)layer;
    (void)pool;
    (void)workspace_bytes;
    return xnn_status_success;
}

static enum xnn_status setup(xnn_operator_t op, const struct layer *layer, pthreadpool_t pool,
                             const float *input, float *output, void *workspace)
{
    const struct window *w = &layer->window;

    (void)workspace;
    switch (layer->kind) {
    case LAYER_CONVOLUTION:
        return xnn_setup_convolution2d_nhwc_f32(op, layer->batch, w->input[0], w->input[1], input,
                                                output, pool);
    case LAYER_TRANSPOSED:
        return xnn_setup_deconvolution2d_nhwc_f32(op, layer->batch, w->input[0], w->input[1],
                                                  layer_adjustment(w, 0), layer_adjustment(w, 1),
                                                  input, output, pool);
    default:
        return xnn_setup_fully_connected_nc_f32(op, layer->batch, input, output, pool);
    }
}

#endif

opd_status library_reshape(struct xnn_operator *op, const struct layer *layer, const opd_host *host,
                           size_t *workspace_bytes, opd_error *error)
{
    *workspace_bytes = 0;
    return check(reshape(op, layer, host->pthreadpool, workspace_bytes), "take the shape", error);
}

opd_status library_run(struct xnn_operator *op, const struct layer *layer, const opd_host *host,
                       const float *input, float *output, void *workspace, opd_error *error)
{
    enum xnn_status status = setup(op, layer, host->pthreadpool, input, output, workspace);

    if (status == xnn_status_success) {
        status = xnn_run_operator(op, host->pthreadpool);
    }
    return check(status, "run", error);
}
