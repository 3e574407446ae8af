#include "daemon/trial/batching.h"

#include <inttypes.h>
#include <math.h>
#include <opd/tensor.h>
#include <stdlib.h>

#include "daemon/base/memory.h"
#include "daemon/trial/attempt.h"
#include "daemon/trial/compose.h"

enum {
    /* On the usual tolerance: both results are rounded, and maybe by different kernels. */
    SLACK = 10
};

/* What the rule has said of one axis. */
struct promise {
    const struct sample *batch;
    const struct node *node;
    int rank; /* of input 0 */
    int axis;
    int64_t samples;
    opd_batch inputs[SAMPLE_MAX_VALUES];
    opd_batch outputs[SAMPLE_MAX_VALUES];
};

/* The samples are in input 0, and in every other that is no constant and is as long there. */
static bool ask_rule(struct promise *promise)
{
    const opd_node *node = &promise->node->base;

    for (size_t i = 0; i < node->input_count; i++) {
        const opd_value *input = node->inputs[i];

        if (input && !(input->flags & OPD_VALUE_CONSTANT) && input->rank == promise->rank &&
            input->shape[promise->axis] == promise->samples) {
            promise->inputs[i] = (opd_batch){OPD_BATCH_AXIS, promise->axis, 1};
        }
    }
    return promise->samples >= 2 && promise->inputs[0].kind == OPD_BATCH_AXIS &&
           node->declaration->batch(node, promise->samples, promise->inputs, promise->outputs);
}

/* One sample's part of an operand. False if that is not one stretch of an axis. */
static bool cut(const struct promise *promise, const struct value *value, opd_batch place,
                int64_t index, opd_tensor *part)
{
    *part = promise->batch->contents[value->id];
    if (place.kind != OPD_BATCH_AXIS) {
        return place.kind == OPD_BATCH_NONE;
    }
    if (place.axis < 0 || place.axis >= part->rank ||
        part->shape[place.axis] % promise->samples != 0 ||
        part->shape[place.axis] / promise->samples != place.inner) {
        return false;
    }
    part->shape[place.axis] = place.inner;
    part->format = OPD_FORMAT_NONE;
    part->data = (char *)part->data + index * place.inner * part->strides[place.axis] *
                                          (int64_t)opd_dtype_size(part->dtype);
    return true;
}

/* False if the operator refuses the sample on its own, for then the host makes no batch. */
static bool build_alone(struct sample *alone, const struct promise *promise, int64_t index)
{
    const opd_node *node = &promise->node->base;
    struct value *inputs[SAMPLE_MAX_VALUES] = {NULL};
    opd_tensor part;

    for (size_t i = 0; i < node->input_count; i++) {
        const struct value *input = node_in(promise->node, i);

        if (input && cut(promise, input, promise->inputs[i], index, &part)) {
            inputs[i] = given(alone, &part, input->constant != NULL);
        }
    }
    for (size_t i = 0; i < node->attribute_count; i++) {
        set_attribute(alone, node->attributes[i]);
    }
    alone->domain = node->domain;
    alone->opset = node->opset;
    alone->output_count = node->output_count;
    (void)apply(alone, node->op, node->input_count, inputs);
    if (!sample_link(alone)) {
        return false;
    }
    sample_leave_unknown(alone);
    return true;
}

/* Shapes that do not fit the promise are no fault, since the host sees those and makes no batch. */
static opd_status compare_output(const struct promise *promise, const struct sample *alone,
                                 int64_t index, size_t output, opd_error *error)
{
    const struct value *value = node_out(alone->graph.nodes[0], output);
    const opd_tensor *wanted = &alone->contents[value->id];
    opd_tensor part;

    if (!cut(promise, node_out(promise->node, output), promise->outputs[output], index, &part) ||
        part.dtype != wanted->dtype || part.rank != wanted->rank ||
        memcmp(part.shape, wanted->shape, (size_t)part.rank * sizeof *part.shape) != 0) {
        return OPD_OK;
    }
    opd_tensor got = value_tensor(value, must(memory_allocate(value_bytes(value))));
    double tolerance = SLACK * usual_tolerance(got.dtype) * fmax(promise->batch->tolerance, 1);

    copy_elements(&got, &part);
    opd_status status = compare_contents(&got, wanted, tolerance, error);
    memory_free(got.data);
    return status;
}

static void judge(const struct trial *trial, const struct promise *promise,
                  const struct sample *alone, int64_t index)
{
    struct tally *tally = alone->settler.tally;
    opd_error error;

    /* A forced format is an inquiry into another fault. */
    if (alone->truth != TRUTH_SETTLED || tally->forced) {
        return;
    }
    for (size_t i = 0; tally->failures == 0 && i < promise->node->base.output_count; i++) {
        if (compare_output(promise, alone, index, i, &error)) {
            scene_enter(trial->scene, "the check itself", promise->batch);
            memcpy(tally->sample, trial->scene->sample, sizeof tally->sample);
            tally->failures++;
            tally->fault = FAULT_BATCH;
            (void)snprintf(tally->message, sizeof tally->message,
                           "the operator's batch allows samples along axis %d, but sample %" PRId64
                           " of %" PRId64
                           " gives another result than on its own: output %zu: %.300s",
                           promise->axis, index, promise->samples, i, error.message);
        }
    }
}

/* The first and the last sample become a pair of twins. */
static void try_alone(const struct trial *trial, const struct promise *promise, settler *settle,
                      const void *context)
{
    const int64_t indices[] = {0, promise->samples - 1};
    struct sample *twins = must(calloc(2, sizeof *twins));
    struct trial alone = *trial;
    bool valid = true;

    scene_enter(trial->scene, "the operator's infer", NULL);
    for (int twin = 0; twin < 2; twin++) {
        alone.twins[twin] = &twins[twin];
        sample_init(&twins[twin], promise->batch->registry, promise->batch->model, twin);
        valid = valid && build_alone(&twins[twin], promise, indices[twin]);
    }
    if (valid) {
        alone.node = 0;
        settle(context, alone);
    }
    for (int twin = 0; twin < 2; twin++) {
        judge(trial, promise, &twins[twin], indices[twin]);
        sample_fini(&twins[twin]);
    }
    free(twins);
}

void batching_check(const struct trial *trial, settler *settle, const void *context)
{
    const struct sample *batch = trial->twins[0];
    const struct node *node = batch->graph.nodes[0];
    const opd_operator *table = &node->declaration->table;
    const struct value *first = node_in(node, 0);
    bool known = batch->truth == TRUTH_GIVEN ||
                 (batch->truth == TRUTH_SETTLED && batch->settler.tally->failures == 0);

    if (!known || !first || !table->batch || (table->flags & OPD_OPERATOR_DATA_DEPENDENT)) {
        return;
    }
    for (int axis = 0; axis < first->base.rank; axis++) {
        struct promise promise = {.batch = batch,
                                  .node = node,
                                  .rank = first->base.rank,
                                  .axis = axis,
                                  .samples = first->base.shape[axis]};

        scene_enter(trial->scene, "the operator's batch", batch);
        if (ask_rule(&promise)) {
            try_alone(trial, &promise, settle, context);
        }
    }
}
