#include "plugins/xnnpack/epilogue.h"

#include "plugins/common/node.h"
#include "plugins/common/post_ops.h"
#include "plugins/xnnpack/vec4.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>

struct job {
    const struct layer *layer;
    const float *bias;
    float *output;
    size_t tasks;
    atomic_bool unfinished;
};

static int64_t rows_of(const struct layer *layer, const int64_t *image)
{
    return layer->batch * opd_shape_count(layer->window.rank, image);
}

/* XNNPACK reads a little past an input's end. */
static size_t bytes_of(const struct layer *layer, const int64_t *image, int64_t pitch)
{
    size_t bytes = (size_t)(rows_of(layer, image) * pitch) * sizeof(float);

    return (bytes / OPD_ALIGNMENT + 2) * OPD_ALIGNMENT;
}

size_t epilogue_workspace_bytes(const struct layer *layer)
{
    return bytes_of(layer, layer->window.input, layer->input_pitch) +
           bytes_of(layer, layer->window.output, layer->output_pitch);
}

/* Leaves the sums that are not finite as they are. */
static void epilogue_task(void *context, size_t task)
{
    struct job *job = context;
    const struct layer *layer = job->layer;
    int64_t rows = rows_of(layer, layer->window.output);
    int64_t channels = layer->window.output_channels;
    int64_t end = rows * (int64_t)(task + 1) / (int64_t)job->tasks;
    vec4 low = vec4_splat(layer->low);
    vec4 high = vec4_splat(layer->high);
    vec4_mask unfinished = {0};

    for (int64_t row = rows * (int64_t)task / (int64_t)job->tasks; row < end; row++) {
        float *sums = job->output + row * layer->output_pitch;

        for (int64_t i = 0; i < channels; i += 4) {
            vec4 sum = vec4_load_up_to(sums + i, channels - i);
            vec4 result = vec4_clamp(sum + vec4_load(job->bias + i), low, high);
            vec4_mask finite = (vec4)((vec4_mask)sum & INT32_MAX) <= FLT_MAX;

            vec4_store(sums + i, vec4_select(finite, result, sum), channels - i);
            unfinished |= ~finite;
        }
    }
    if (unfinished[0] | unfinished[1] | unfinished[2] | unfinished[3]) {
        job->unfinished = true;
    }
}

static void negate_input(const struct layer *layer, const float *from, float *to)
{
    for (int64_t row = 0; row < rows_of(layer, layer->window.input); row++) {
        for (int64_t i = 0; i < layer->window.input_channels; i++) {
            to[row * layer->input_pitch + i] = -from[row * layer->input_pitch + i];
        }
    }
}

/* With the input negated, a true infinity changes its sign, and one that stands for NaN does not.
 * The difference of the two sums is therefore that infinity, or NaN. */
static void epilogue_the_rest(const struct job *job, const float *negated_sums)
{
    const struct layer *layer = job->layer;

    for (int64_t row = 0; row < rows_of(layer, layer->window.output); row++) {
        for (int64_t i = 0; i < layer->window.output_channels; i++) {
            int64_t at = row * layer->output_pitch + i;

            if (!isfinite(negated_sums[at])) {
                float sum = job->output[at] - negated_sums[at] + job->bias[i];

                job->output[at] =
                    vec4_clamp(vec4_splat(sum), vec4_splat(layer->low), vec4_splat(layer->high))[0];
            }
        }
    }
}

opd_status epilogue_run(struct xnn_operator *op, const struct layer *layer, const float *bias,
                        const opd_call *call, opd_error *error)
{
    const opd_host *host = call->host;
    const float *input = call->inputs[FUSED_INPUT_X]->data;
    char *workspace = call->workspace;
    void *operators_own = workspace + epilogue_workspace_bytes(layer);
    struct job job = {layer, bias, call->outputs[0]->data,
                      vec4_tasks(host, (double)tensor_count(call->outputs[0])), false};
    opd_status status = library_run(op, layer, host, input, job.output, operators_own, error);

    if (status) {
        return status;
    }
    host->parallel(host, job.tasks, epilogue_task, &job);
    if (!job.unfinished) {
        return OPD_OK;
    }
    float *negated = call->workspace;
    float *sums = (float *)(workspace + bytes_of(layer, layer->window.input, layer->input_pitch));

    negate_input(layer, input, negated);
    status = library_run(op, layer, host, negated, sums, operators_own, error);
    if (!status) {
        epilogue_the_rest(&job, sums);
    }
    return status;
}
