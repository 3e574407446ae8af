#include "daemon/check/batch_rule.h"

#include <inttypes.h>
#include <math.h>
#include <opd/tensor.h>
#include <stdlib.h>

#include "daemon/base/memory.h"
#include "daemon/check/report.h"
#include "daemon/check/sample_builder.h"
#include "daemon/check/verify.h"

enum {
    /* On the usual tolerance: both results are rounded, and maybe by different kernels. */
    SLACK = 10
};

/* What the rule has said of one axis. */
struct batch_claim {
    const struct sample *batch;
    const struct node *node;
    int rank; /* of input 0 */
    int axis;
    int64_t samples;
    opd_batch inputs[SAMPLE_MAX_VALUES];
    opd_batch outputs[SAMPLE_MAX_VALUES];
};

/* The samples are in input 0, and in every other that is no constant and is as long there. */
static bool ask_rule(struct batch_claim *claim)
{
    const opd_node *node = &claim->node->base;

    for (size_t i = 0; i < node->input_count; i++) {
        const opd_value *input = node->inputs[i];

        if (input && !(input->flags & OPD_VALUE_CONSTANT) && input->rank == claim->rank &&
            input->shape[claim->axis] == claim->samples) {
            claim->inputs[i] = (opd_batch){OPD_BATCH_AXIS, claim->axis, 1};
        }
    }
    return claim->samples >= 2 && claim->inputs[0].kind == OPD_BATCH_AXIS &&
           node->declaration->batch(node, claim->samples, claim->inputs, claim->outputs);
}

/* One sample's part of an operand. False if that is not one stretch of an axis. */
static bool cut(const struct batch_claim *claim, const struct value *value, opd_batch place,
                int64_t index, opd_tensor *part)
{
    *part = claim->batch->contents[value->id];
    if (place.kind != OPD_BATCH_AXIS) {
        return place.kind == OPD_BATCH_NONE;
    }
    if (place.axis < 0 || place.axis >= part->rank ||
        part->shape[place.axis] % claim->samples != 0 ||
        part->shape[place.axis] / claim->samples != place.inner) {
        return false;
    }
    part->shape[place.axis] = place.inner;
    part->format = OPD_FORMAT_NONE;
    part->data = (char *)part->data + index * place.inner * part->strides[place.axis] *
                                          (int64_t)opd_dtype_size(part->dtype);
    return true;
}

/* False if the operator refuses the sample on its own, for then the host makes no batch. */
static bool build_alone(struct sample *alone, const struct batch_claim *claim, int64_t index)
{
    const opd_node *node = &claim->node->base;
    struct value *inputs[SAMPLE_MAX_VALUES] = {NULL};
    opd_tensor part;

    for (size_t i = 0; i < node->input_count; i++) {
        const struct value *input = node_in(claim->node, i);

        if (input && cut(claim, input, claim->inputs[i], index, &part)) {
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

/* Shapes that do not fit the claim are no fault, since the host sees those and makes no batch. */
static opd_status compare_output(const struct batch_claim *claim, const struct sample *alone,
                                 int64_t index, size_t output, opd_error *error)
{
    const struct value *value = node_out(alone->graph.nodes[0], output);
    const opd_tensor *wanted = &alone->contents[value->id];
    opd_tensor part;

    if (!cut(claim, node_out(claim->node, output), claim->outputs[output], index, &part) ||
        part.dtype != wanted->dtype || part.rank != wanted->rank ||
        memcmp(part.shape, wanted->shape, (size_t)part.rank * sizeof *part.shape) != 0) {
        return OPD_OK;
    }
    opd_tensor got = value_tensor(value, must(memory_allocate(value_bytes(value))));
    double tolerance = SLACK * usual_tolerance(got.dtype) * fmax(claim->batch->tolerance, 1);

    copy_elements(&got, &part);
    opd_status status = compare_contents(&got, wanted, tolerance, error);
    memory_free(got.data);
    return status;
}

static void compare_alone(const struct kernel_test *test, const struct batch_claim *claim,
                          const struct sample *alone, int64_t index)
{
    struct signature_result *result = alone->baseline.result;
    opd_error error;

    /* A forced format is for diagnosing another fault. */
    if (alone->expected != EXPECT_BASELINE || result->forced) {
        return;
    }
    for (size_t i = 0; result->failures == 0 && i < claim->node->base.output_count; i++) {
        if (compare_output(claim, alone, index, i, &error)) {
            trace_stage(test->trace, "the check itself", claim->batch);
            memcpy(result->sample, test->trace->sample, sizeof result->sample);
            result->failures++;
            result->fault = FAULT_BATCH;
            (void)snprintf(result->message, sizeof result->message,
                           "the operator's batch allows samples along axis %d, but sample %" PRId64
                           " of %" PRId64
                           " gives another result than on its own: output %zu: %.300s",
                           claim->axis, index, claim->samples, i, error.message);
        }
    }
}

/* The first and the last sample become a pair. */
static void try_alone(const struct kernel_test *test, const struct batch_claim *claim,
                      baseline_finder *find_baseline, const void *context)
{
    const int64_t indices[] = {0, claim->samples - 1};
    struct sample *pair = must(calloc(2, sizeof *pair));
    struct kernel_test alone = *test;
    bool valid = true;

    trace_stage(test->trace, "the operator's infer", NULL);
    for (int member = 0; member < 2; member++) {
        alone.pair[member] = &pair[member];
        sample_init(&pair[member], claim->batch->registry, claim->batch->model, member);
        valid = valid && build_alone(&pair[member], claim, indices[member]);
    }
    if (valid) {
        alone.node = 0;
        find_baseline(context, alone);
    }
    for (int member = 0; member < 2; member++) {
        compare_alone(test, claim, &pair[member], indices[member]);
        sample_fini(&pair[member]);
    }
    free(pair);
}

void batch_rule_check(const struct kernel_test *test, baseline_finder *find_baseline,
                      const void *context)
{
    const struct sample *batch = test->pair[0];
    const struct node *node = batch->graph.nodes[0];
    const opd_operator *table = &node->declaration->table;
    const struct value *first = node_in(node, 0);
    bool known = batch->expected == EXPECT_CASE ||
                 (batch->expected == EXPECT_BASELINE && batch->baseline.result->failures == 0);

    if (!known || !first || !table->batch || (table->flags & OPD_OPERATOR_DATA_DEPENDENT)) {
        return;
    }
    for (int axis = 0; axis < first->base.rank; axis++) {
        struct batch_claim claim = {.batch = batch,
                                    .node = node,
                                    .rank = first->base.rank,
                                    .axis = axis,
                                    .samples = first->base.shape[axis]};

        trace_stage(test->trace, "the operator's batch", batch);
        if (ask_rule(&claim)) {
            try_alone(test, &claim, find_baseline, context);
        }
    }
}
