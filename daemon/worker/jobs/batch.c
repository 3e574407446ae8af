/* Lays the samples of a job's requests end to end and cuts them into runs. That merges small
 * requests, splits large ones, and feeds a model that is fixed at one sample, all in one way. */
#include <opd/tensor.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/engine/buckets.h"
#include "daemon/engine/plan/explain.h"
#include "daemon/worker/job.h"
#include "proto/text.h"

struct batch {
    struct job *job;
    struct item *items;
    size_t count;
    const struct item *leader; /* its layouts are the runs' */
    int64_t samples;           /* of all unfinished items; 0 for one that runs whole */
    int64_t first;             /* the current run's first sample, and how many it has */
    int64_t length;
    int64_t padded; /* the size of its plan, which this is the query for */
    struct query query;
};

/* The part of an item that is in the current run. */
struct share {
    int64_t in_item;
    int64_t in_run;
    int64_t length;
};

/* The item's query for another number of samples, with its axes in the same order. */
static opd_status resize_query(struct job *job, const struct item *item, int64_t samples,
                               struct query *query, opd_error *error)
{
    size_t count = job->model->graph.input_count;

    *query = item->query;
    if (samples == item->samples) {
        return OPD_OK;
    }
    opd_tensor *inputs = pool_copy(&job->pool, query->inputs, count, sizeof *inputs);
    if (!inputs) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        if (input_has_samples(&job->model->interface, i)) {
            tensor_resize_batch(&inputs[i], samples);
        }
    }
    query->inputs = inputs;
    return OPD_OK;
}

static opd_status plan_at(struct job *job, const struct item *item, int64_t samples,
                          struct entry **entry, opd_error *error)
{
    struct query query;
    opd_status status = resize_query(job, item, samples, &query, error);

    query_for_stage(&query, job->model, 0);
    return status ? status : model_plan(job->model, 0, &query, entry, error);
}

static opd_status check_separable(struct job *job, const struct item *item, int64_t samples,
                                  opd_error *error)
{
    struct entry *single;
    struct entry *batch;

    if (samples <= 1) {
        return OPD_OK;
    }
    opd_status status = plan_at(job, item, samples, &batch, error);
    if (status || batch->separable) {
        return status;
    }
    status = plan_at(job, item, 1, &single, error);
    return status ? status : entry_check_separable(batch, single, samples, error);
}

/* Runs are of about equal length. They are single samples if longer ones would mix them. */
static opd_status find_run_length(struct job *job, const struct item *item, int64_t samples,
                                  int64_t *length, opd_error *error)
{
    struct entry *single;

    *length = samples > 0;
    if (samples <= 1 || !job->model->interface.batchable) {
        return OPD_OK;
    }
    opd_status status = plan_at(job, item, 1, &single, error);
    if (status) {
        return status;
    }
    int64_t most = longest_run(job->model->engine, &single->plan, job->max_batch);
    int64_t runs = (samples + most - 1) / most;
    int64_t even = (samples + runs - 1) / runs;
    if (!check_separable(job, item, even, error) &&
        !check_separable(job, item, samples % even, error)) {
        *length = even;
    }
    return OPD_OK;
}

/* The size of the plan that a run of this length uses. */
static int64_t padded_length(struct job *job, const struct item *item, int64_t length)
{
    struct entry *single;
    opd_error ignored;

    if (length <= 1 || !job->model->policy.device || plan_at(job, item, 1, &single, &ignored) ||
        !single->plan.uses_device) {
        return length;
    }
    int64_t bucket =
        bucket_of(length, longest_run(job->model->engine, &single->plan, job->max_batch));
    return check_separable(job, item, bucket, &ignored) ? length : bucket;
}

opd_status batch_plan_alone(struct job *job, const struct item *item, struct entry **entry,
                            int64_t *runs, opd_error *error)
{
    int64_t length;
    opd_status status = find_run_length(job, item, item->samples, &length, error);

    /* Unless the file fixes the batch at 1, the answer is that of the request run whole. */
    if (!status && !job->model->interface.any_batch) {
        status = check_separable(job, item, item->samples, error);
    }
    *runs = length ? (item->samples + length - 1) / length : 1;
    return status ? status : plan_at(job, item, padded_length(job, item, length), entry, error);
}

opd_status batch_typical_query(struct job *job, const struct item *item, struct query *query,
                               opd_error *error)
{
    int64_t length;
    opd_status status = find_run_length(job, item, item->samples, &length, error);

    return status ? status : resize_query(job, item, batch_class(length), query, error);
}

/* `position` is where the item starts among all samples, and moves past it. */
static bool find_share(const struct batch *batch, const struct item *item, int64_t *position,
                       struct share *share)
{
    int64_t start = *position;

    if (item->finished) {
        return false;
    }
    *position += item->samples;
    int64_t from = start > batch->first ? start : batch->first;
    int64_t to =
        *position < batch->first + batch->length ? *position : batch->first + batch->length;
    *share = (struct share){from - start, from - batch->first, to - from};
    return batch->samples == 0 || to > from;
}

static opd_tensor slice_rows(opd_tensor tensor, int64_t first, int64_t count)
{
    if (tensor.data && opd_tensor_bytes(&tensor) > 0) {
        tensor.data =
            (char *)tensor.data + first * tensor.strides[0] * (int64_t)opd_dtype_size(tensor.dtype);
    }
    tensor.shape[0] = count;
    return tensor;
}

static void gather(const struct batch *batch, struct run *run)
{
    int64_t position = 0;
    struct share share;

    for (const struct item *item = batch->items; item < batch->items + batch->count; item++) {
        if (!find_share(batch, item, &position, &share)) {
            continue;
        }
        for (size_t i = 0; i < run->model->graph.input_count; i++) {
            opd_tensor part = item->query.inputs[i];
            bool cut = batch->samples > 0 && input_has_samples(&run->model->interface, i);

            if (cut) {
                part = slice_rows(part, share.in_item, share.length);
            }
            if (item->request.inputs[i].picture) {
                pictures_gather(run, item, i, cut ? share.in_item : 0, cut ? share.in_run : 0,
                                part.shape[0]);
            } else {
                run_gather(run, i, &part, share.in_run);
            }
        }
    }
}

/* Where a model that runs sample by sample has no axis 0 to join its outputs on, it gains one. */
static opd_status read_output(const struct batch *batch, const struct run *run, size_t index,
                              opd_tensor *output, opd_error *error)
{
    *output = run_output(run, index);
    if (batch->samples <= 1 || run->model->interface.batchable ||
        (output->rank > 0 && output->shape[0] == 1)) {
        return OPD_OK;
    }
    if (output->rank == OPD_MAX_RANK) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "outputs of rank %d cannot be stacked",
                        OPD_MAX_RANK);
    }
    memmove(output->shape + 1, output->shape, (size_t)output->rank * sizeof *output->shape);
    memmove(output->strides + 1, output->strides, (size_t)output->rank * sizeof *output->strides);
    output->shape[0] = 1;
    output->rank++;
    output->format = OPD_CONTIGUOUS;
    return OPD_OK;
}

static size_t count_outputs(const struct run *run)
{
    return run->stages[run->stage_count - 1]->plan.graph.output_count;
}

static opd_status open_reply(const struct batch *batch, const struct run *run, struct item *item,
                             opd_error *error)
{
    const struct graph *graph = &run->stages[run->stage_count - 1]->plan.graph;

    item->outputs = pool_allocate(&batch->job->pool, graph->output_count, sizeof *item->outputs);
    if (!item->outputs) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < graph->output_count; i++) {
        opd_tensor output;

        if (read_output(batch, run, i, &output, error)) {
            return error->status;
        }
        output.dtype = graph->outputs[i]->base.dtype;
        if (batch->samples > 1) {
            output.shape[0] = output.shape[0] / batch->length * item->samples;
        }
        if (reply_check_output(item, graph->outputs[i]->base.name, &output, error)) {
            return error->status;
        }
        opd_format format = item->query.formats[output.rank];
        if (opd_tensor_init(&item->outputs[i], NULL, output.dtype, output.rank, output.shape,
                            format == OPD_FORMAT_ANY ? output.format : format, error)) {
            return error->status;
        }
    }
    reply_open(batch->job, item, graph->output_count);
    return OPD_OK;
}

/* Batching was proved at trial sizes only, so the shapes are checked at these too. */
static opd_status cut_output(const struct batch *batch, const struct item *item,
                             const struct share *share, opd_tensor *to, opd_tensor *from,
                             opd_error *error)
{
    int64_t rows = to->shape[0] / item->samples;

    if (from->rank != to->rank || from->rank == 0 || from->shape[0] != rows * batch->length ||
        memcmp(from->shape + 1, to->shape + 1, (size_t)(to->rank - 1) * sizeof *to->shape) != 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "an output of shape %s does not divide among %lld samples",
                        list_text(from->rank, from->shape).text, (long long)batch->length);
    }
    *to = slice_rows(*to, share->in_item * rows, share->length * rows);
    *from = slice_rows(*from, share->in_run * rows, share->length * rows);
    return OPD_OK;
}

static opd_status scatter_share(const struct batch *batch, struct run *run, struct item *item,
                                const struct share *share, opd_error *error)
{
    if (share->in_item == 0 && open_reply(batch, run, item, error)) {
        return error->status;
    }
    for (size_t i = 0; !item->reply.failed && i < count_outputs(run); i++) {
        opd_tensor to = item->outputs[i];
        opd_tensor from;

        if (read_output(batch, run, i, &from, error) ||
            (batch->samples > 1 && cut_output(batch, item, share, &to, &from, error))) {
            return error->status;
        }
        run_scatter(run, i, &to, &from);
    }
    return OPD_OK;
}

/* Later stages are planned only as they run, and never share a run with another request. */
static void note_run(const struct batch *batch, const struct run *run, struct item *item,
                     bool first)
{
    for (size_t i = 1; i < run->stage_count; i++) {
        item->conversions += run->stages[i]->plan.conversions;
        item->conversion_bytes += run->stages[i]->plan.conversion_bytes;
    }
    for (size_t i = 0; i < run->stage_count; i++) {
        const struct plan *plan = &run->stages[i]->plan;

        item->used_device |= plan->uses_device;
        item->rounded |= plan->precision != OPD_FLOAT32;
    }
    if (item->request.profile && first) {
        pack_fini(&item->steps);
        pack_init(&item->steps);
        pack_array(&item->steps, NULL);
    }
    for (size_t i = 0; item->request.profile && i < run->stage_count; i++) {
        explain_run(&run->stages[i]->plan, batch->job->start_ns, &item->steps);
    }
}

static opd_status scatter(const struct batch *batch, struct run *run, opd_error *error)
{
    int64_t position = 0;
    struct share share;

    for (struct item *item = batch->items; item < batch->items + batch->count; item++) {
        if (find_share(batch, item, &position, &share)) {
            if (scatter_share(batch, run, item, &share, error)) {
                return error->status;
            }
            note_run(batch, run, item, share.in_item == 0);
        }
    }
    return OPD_OK;
}

/* One run, from its launch until it has landed. */
struct flight {
    struct batch batch;
    struct run run;
};

static opd_status land(struct flight *flight, opd_error *error)
{
    opd_status status = OPD_OK;

    if (flight->run.model) {
        status = run_finish(&flight->run, error);
        status = status ? status : scatter(&flight->batch, &flight->run, error);
    }
    run_end(&flight->run);
    return status;
}

static struct run_options options_of(const struct batch *batch)
{
    struct run_options options = {
        .strict = batch->job->model->stage_count > 1 && batch->leader->request.strict,
        .samples = batch->padded > batch->length ? batch->length : 0,
    };

    for (size_t i = 0; i < batch->count; i++) {
        options.timed |= !batch->items[i].finished && batch->items[i].request.profile;
    }
    return options;
}

/* The run before lands as late as it may, so that a device computes it while this one is gathered
 * and uploaded. */
static opd_status launch(struct flight *flight, struct flight *before, opd_error *error)
{
    const struct batch *batch = &flight->batch;
    opd_status status = OPD_OK;

    if (before->run.model && !run_can_overlap(&before->run)) {
        status = land(before, error);
    }
    if (!status) {
        status =
            run_begin(&flight->run, batch->job->model, &batch->query, options_of(batch), error);
    }
    if (!status && !run_can_overlap(&flight->run)) {
        status = land(before, error);
    }
    if (!status) {
        gather(batch, &flight->run);
        status = run_start(&flight->run, error);
    }
    return status ? status : land(before, error);
}

static opd_status run_all(struct batch batch, int64_t length, opd_error *error)
{
    struct flight flights[2] = {0};
    opd_status status = OPD_OK;
    size_t turn = 0;

    do {
        int64_t next = length < batch.samples - batch.first ? length : batch.samples - batch.first;

        if (batch.first > 0) {
            job_tell_progress(batch.job);
        }
        if (batch.first == 0 || next != batch.length) {
            batch.length = next;
            batch.padded = padded_length(batch.job, batch.leader, next);
            status = resize_query(batch.job, batch.leader, batch.padded, &batch.query, error);
        }
        turn = !turn;
        flights[turn].batch = batch;
        status = status ? status : launch(&flights[turn], &flights[!turn], error);
        batch.first += batch.length;
    } while (!status && batch.first < batch.samples);
    status = status ? status : land(&flights[turn], error);
    run_end(&flights[0].run);
    run_end(&flights[1].run);
    return status;
}

/* The others are converted, if at all, by the copy that gathers them. */
static const struct item *find_leader(const struct item *items, size_t count)
{
    const struct item *leader = NULL;

    for (const struct item *item = items; item < items + count; item++) {
        if (!item->finished && (!leader || item->conversions < leader->conversions)) {
            leader = item;
        }
    }
    return leader;
}

opd_status batch_run(struct job *job, struct item *items, size_t count, opd_error *error)
{
    struct batch batch = {job, items, count, .leader = find_leader(items, count)};
    int64_t length;

    if (!batch.leader) {
        return OPD_OK;
    }
    for (size_t i = 0; i < count; i++) {
        batch.samples += items[i].finished ? 0 : items[i].samples;
    }
    opd_status status = find_run_length(job, batch.leader, batch.samples, &length, error);
    status = status ? status : run_all(batch, length, error);
    if (status) {
        return status;
    }

    /* Runs that were cut only for the caches' sake are one batch to the client. */
    int64_t most = job->model->interface.batchable && job->max_batch > 1 ? job->max_batch : 1;
    job->runs += batch.samples ? (batch.samples + most - 1) / most : 1;
    for (size_t i = 0; i < count; i++) {
        if (!items[i].finished) {
            reply_close(job, &items[i], batch.samples < most ? batch.samples : most);
        }
    }
    return OPD_OK;
}
