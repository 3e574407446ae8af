/* Follows the samples through the operators' batch rules. What those cannot see is whether a
 * constant was folded from the batch size, which comparing the two copies shows. */
#include <stdlib.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/engine/passes/stages.h"

#define REFUSE(error, ...) OPD_FAIL(error, OPD_UNSUPPORTED, __VA_ARGS__)

struct tracking {
    int64_t samples;
    opd_batch *places; /* by value id, in the larger copy */
    opd_error *error;
};

/* Whether the shapes are the same but for `axis`, which may be -1, and grows with the samples. */
static bool scales(const opd_value *one, const opd_value *many, int axis, int64_t samples)
{
    bool same = one->rank == many->rank && one->dtype == many->dtype && axis < one->rank;

    for (int i = 0; same && i < one->rank; i++) {
        same = many->shape[i] == one->shape[i] * (i == axis ? samples : 1);
    }
    return same;
}

/* Whether `many` is each block of `one`, repeated for every sample. */
static bool repeats(const char *one, const char *many, size_t bytes, size_t block, int64_t samples)
{
    for (size_t start = 0; start < bytes; start += block) {
        for (int64_t i = 0; i < samples; i++, many += block) {
            if (memcmp(one + start, many, block) != 0) {
                return false;
            }
        }
    }
    return true;
}

static opd_batch compare_elements(const struct value *one, const struct value *many,
                                  int64_t samples)
{
    const char *a = one->constant->data;
    const char *b = many->constant->data;
    size_t bytes = value_bytes(one);

    if (scales(&one->base, &many->base, -1, samples)) {
        return (opd_batch){.kind = memcmp(a, b, bytes) == 0 ? OPD_BATCH_NONE : OPD_BATCH_SIZED};
    }
    for (int axis = 0; bytes > 0 && axis < one->base.rank; axis++) {
        size_t block = bytes / (size_t)opd_shape_count(axis, one->base.shape);

        if (scales(&one->base, &many->base, axis, samples) &&
            repeats(a, b, bytes, block, samples)) {
            return (opd_batch){OPD_BATCH_AXIS, axis, one->base.shape[axis]};
        }
    }
    return (opd_batch){.kind = OPD_BATCH_SIZED};
}

/* A condition or a position that follows from the batch size may have picked another tensor. */
static bool have_same_source(const opd_value *one, const opd_value *many)
{
    const opd_node *producer = one->producer;

    if (!producer || !many->producer) {
        return producer == many->producer && value_of(one)->id == value_of(many)->id;
    }
    size_t output = 0;
    while (producer->outputs[output] != one) {
        output++;
    }
    return node_of(producer)->index == node_of(many->producer)->index &&
           output < many->producer->output_count && many->producer->outputs[output] == many;
}

static opd_status locate(struct tracking *tracking, const struct value *one,
                         const struct value *many, opd_batch *place)
{
    *place = (opd_batch){0};
    if (!one || !many ||
        (!one->constant && !many->constant && have_same_source(&one->base, &many->base))) {
        *place = many ? tracking->places[many->id] : *place;
        return OPD_OK;
    }
    if (!one->constant || !many->constant) {
        place->kind = OPD_BATCH_SIZED;
        return OPD_OK;
    }
    if (one->constant == many->constant) {
        return OPD_OK;
    }
    opd_status status = constant_pin(one->constant, tracking->error);
    if (status) {
        return status;
    }
    status = constant_pin(many->constant, tracking->error);
    if (!status) {
        *place = compare_elements(one, many, tracking->samples);
        constant_unpin(many->constant);
    }
    constant_unpin(one->constant);
    return status;
}

static bool is_consistent(const opd_value *one, const opd_value *many, opd_batch place,
                          int64_t samples)
{
    if (place.kind != OPD_BATCH_AXIS) {
        return place.kind == OPD_BATCH_NONE && scales(one, many, -1, samples);
    }
    return place.axis >= 0 && place.inner > 0 && scales(one, many, place.axis, samples) &&
           one->shape[place.axis] % place.inner == 0;
}

static opd_status follow(struct tracking *tracking, const struct node *one, const struct node *many,
                         opd_batch *inputs)
{
    const opd_operator *table = &many->declaration->table;
    opd_batch *outputs = inputs + many->base.input_count;
    bool batched = false;

    if (node_is_random(many)) {
        return REFUSE(tracking->error, "each request draws random numbers of its own");
    }
    for (size_t i = 0; i < many->base.input_count; i++) {
        if (locate(tracking, node_in(one, i), node_in(many, i), &inputs[i])) {
            return tracking->error->status;
        }
        if (inputs[i].kind == OPD_BATCH_SIZED && !node_needs_value(many, i)) {
            return REFUSE(tracking->error, "its input \"%.200s\" depends on the batch size",
                          many->inputs[i]->name);
        }
        batched |= inputs[i].kind != OPD_BATCH_NONE;
    }
    if (batched && !table->batch) {
        return REFUSE(tracking->error, "its operator does not say where the batch axis goes");
    }
    if (batched && !table->batch(&many->base, tracking->samples, inputs, outputs)) {
        return REFUSE(tracking->error, "it does not keep the samples apart");
    }
    for (size_t i = 0; i < many->base.output_count; i++) {
        if (!is_consistent(one->base.outputs[i], many->base.outputs[i], outputs[i],
                           tracking->samples)) {
            return REFUSE(tracking->error, "its output does not grow in step with the batch");
        }
        tracking->places[node_out(many, i)->id] = outputs[i];
    }
    return OPD_OK;
}

static opd_status follow_nodes(struct tracking *tracking, const struct graph *single,
                               const struct graph *batch)
{
    for (size_t i = 0; i < batch->node_count; i++) {
        const struct node *node = batch->nodes[i];
        opd_batch *places =
            calloc(node->base.input_count + node->base.output_count, sizeof *places);
        opd_status status;

        if (!places) {
            return FAIL_NO_MEMORY(tracking->error);
        }
        if (i < single->node_count && single->nodes[i]->origin == node->origin &&
            single->nodes[i]->declaration == node->declaration) {
            status = follow(tracking, single->nodes[i], node, places);
        } else {
            status = REFUSE(tracking->error, "whether it runs depends on the batch size");
        }
        free(places);
        if (status) {
            return node_prefix_error(node, tracking->error);
        }
    }
    return OPD_OK;
}

static opd_status check_outputs(struct tracking *tracking, const struct graph *single,
                                const struct graph *batch)
{
    for (size_t i = 0; i < batch->output_count; i++) {
        const struct value *output = batch->outputs[i];
        opd_batch place;

        if (locate(tracking, single->outputs[i], output, &place)) {
            return tracking->error->status;
        }
        if (place.kind != OPD_BATCH_AXIS || place.axis != 0 ||
            output->base.shape[0] != tracking->samples * place.inner) {
            opd_error_set(tracking->error, OPD_UNSUPPORTED,
                          "output \"%.200s\" does not have the samples along its first axis",
                          output->base.name);
            return output->base.producer
                       ? node_prefix_error(node_of(output->base.producer), tracking->error)
                       : OPD_UNSUPPORTED;
        }
    }
    return OPD_OK;
}

opd_status check_batching(const struct graph *single, const struct graph *batch, int64_t samples,
                          opd_error *error)
{
    struct tracking tracking = {samples, calloc(batch->value_count + 1, sizeof(opd_batch)), error};

    if (!tracking.places) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < batch->input_count; i++) {
        tracking.places[batch->inputs[i]->id] = (opd_batch){OPD_BATCH_AXIS, 0, 1};
    }
    opd_status status = follow_nodes(&tracking, single, batch);
    status = status ? status : check_outputs(&tracking, single, batch);
    free(tracking.places);
    return status;
}
