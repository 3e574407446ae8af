/* Relu, Clip, and the Add of a residual connection. */
#include "plugins/common/post_ops.h"
#include "plugins/xnnpack/plugin.h"
#include "plugins/xnnpack/vec4.h"

#include <stdlib.h>

/* Dense operands are one row. */
struct rows {
    int64_t count;
    int64_t length;
    int64_t pitches[3]; /* of the output, then of the inputs */
    size_t tasks;
    struct activation clamp;
};

static void claim_add(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    (void)kernel;
    post_ops_offer(offer, node, 1, OPD_BIT(ACTIVATION_CLAMP));
}

/* Clip's bounds are read from the node, and so are no inputs. */
static void claim_clamp(const opd_kernel *kernel, const opd_node *node, opd_offer *offer)
{
    struct activation clamp;

    if (activation_read(&clamp, node)) {
        claim_first_input(kernel, node, offer);
    }
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_region *region = call->region;
    const opd_value *output = call->node->outputs[0];
    double count = (double)value_count(output);

    for (size_t i = 0; i < region->input_count; i++) {
        const opd_value *input = region->inputs[i];

        if (input->rank != output->rank || value_count(input) != value_count(output)) {
            return OPD_FAIL(error, OPD_UNSUPPORTED, "input %zu is broadcast", i);
        }
    }
    estimate->flops = count * (double)region->node_count;
    estimate->cost =
        CALL_NS + count * (double)(region->input_count + 1) * sizeof(float) / BYTES_PER_NS;
    if (call->signature->outputs[0].density == OPD_PITCHED) {
        estimate->cost += count / (double)output->shape[1]; /* a nanosecond for each row */
    }
    return OPD_OK;
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_tensor *output = call->outputs[0];
    struct rows *rows = calloc(1, sizeof *rows);

    if (!rows) {
        return OPD_FAIL(error, OPD_OVERLOADED, "there is too little memory");
    }
    if (!activation_read(&rows->clamp, call->region->nodes[call->region->node_count - 1])) {
        rows->clamp = activation_none();
    }
    rows->length = tensor_count(output);
    if (call->signature->outputs[0].density == OPD_PITCHED) {
        rows->length = output->shape[1];
        rows->pitches[0] = pixel_pitch(output);
        for (size_t i = 0; i < call->input_count; i++) {
            rows->pitches[i + 1] = pixel_pitch(call->inputs[i]);
        }
    }
    rows->count = tensor_count(output) / rows->length;
    rows->tasks = vec4_tasks(call->host, (double)tensor_count(output));
    call->binding = rows;
    return OPD_OK;
}

static void unbind(const opd_host *host, void *binding)
{
    (void)host;
    free(binding);
}

static void compute_run(float *to, const float *a, const float *b, int64_t length,
                        const struct activation *clamp)
{
    vec4 low = vec4_splat(clamp->low);
    vec4 high = vec4_splat(clamp->high);

    for (int64_t i = 0; i < length; i += 4) {
        vec4 x = b ? vec4_load(a + i) + vec4_load(b + i) : vec4_load(a + i);

        vec4_store(to + i, vec4_clamp(x, low, high), length - i);
    }
}

static void compute_task(void *context, size_t task)
{
    const opd_call *call = context;
    const struct rows *rows = call->binding;
    float *to = call->outputs[0]->data;
    const float *a = call->inputs[0]->data;
    const float *b = call->input_count > 1 ? call->inputs[1]->data : NULL;
    int64_t total = rows->count * rows->length;
    int64_t next = total * (int64_t)task / (int64_t)rows->tasks;
    int64_t end = total * (int64_t)(task + 1) / (int64_t)rows->tasks;
    int64_t column = next % rows->length;

    for (int64_t row = next / rows->length; next < end; row++, column = 0) {
        int64_t length = rows->length - column < end - next ? rows->length - column : end - next;

        compute_run(to + row * rows->pitches[0] + column, a + row * rows->pitches[1] + column,
                    b ? b + row * rows->pitches[2] + column : NULL, length, &rows->clamp);
        next += length;
    }
}

static opd_status run(const opd_call *call, opd_error *error)
{
    const struct rows *rows = call->binding;

    (void)error;
    call->host->parallel(call->host, rows->tasks, compute_task, (void *)call);
    return OPD_OK;
}

#define ANY_ORDER .dtypes = F32, .layout = OPD_LAYOUT_SHARED
#define PIXELS                                                                                     \
    .dtypes = F32, .layout = OPD_LAYOUT_CHANNELS_LAST, .density = OPD_PITCHED, .ranks = IMAGE_RANKS

static const opd_signature signatures[] = {
    {INPUTS({ANY_ORDER, .flags = OPD_OPERAND_IN_PLACE}), OUTPUTS({ANY_ORDER})},
    {INPUTS({PIXELS, .flags = OPD_OPERAND_IN_PLACE}), OUTPUTS({PIXELS})},
};

#define KERNEL                                                                                     \
    .size = sizeof(opd_kernel), .flags = OPD_KERNEL_THREADED, SIGNATURES(signatures),              \
    .supports = supports, .bind = bind, .unbind = unbind, .run = run

static const opd_kernel kernels[] = {
    {KERNEL, .op = "Add", .name = "add", .fuses = "Add [Relu|Clip]", .claim = claim_add},
    {KERNEL, .op = "Relu", .name = "clamp", .claim = claim_clamp},
    {KERNEL, .op = "Clip", .name = "clamp", .claim = claim_clamp},
};

const opd_table pointwise_table = {.size = sizeof(opd_table), KERNELS(kernels)};
