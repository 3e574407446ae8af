#include "daemon/worker/jobs/batch.h"

#include <opd/tensor.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/engine/model/buckets.h"
#include "daemon/engine/plan/explain.h"
#include "daemon/worker/jobs/pictures.h"
#include "daemon/worker/jobs/reply.h"
#include "daemon/worker/jobs/task_results.h"
#include "proto/messages/request_check.h"
#include "proto/messages/task_request.h"
#include "proto/util/text.h"

struct batch {
    struct worker_job *job;
    struct job_item *items;
    size_t count;
    const struct job_item *leader; /* its layouts are the runs' */
    int64_t samples;               /* of all unfinished items; 0 for one that runs whole */
    int64_t first;                 /* the current run's first sample, and how many it has */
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
static opd_status resize_query(struct worker_job *job, const struct job_item *item, int64_t samples,
                               struct query *query, opd_error *error)
{
    *query = item->query;
    if (samples == item->samples) {
        return OPD_OK;
    }
    opd_tensor *inputs =
        pool_copy(&job->pool, query->inputs, job->model->graph.input_count, sizeof *inputs);
    if (!inputs) {
        return FAIL_NO_MEMORY(error);
    }
    model_resize_batch(job->model, inputs, samples);
    query->inputs = inputs;
    return OPD_OK;
}

static opd_status plan_at(struct worker_job *job, const struct job_item *item, int64_t samples,
                          const struct plan **plan, opd_error *error)
{
    struct query query;
    opd_status status = resize_query(job, item, samples, &query, error);

    status = status ? status : model_plan(job->model, 0, &query, plan, error);
    if (!status && !POOL_APPEND(&job->pool, job->plans, job->plan_count, *plan)) {
        plan_release(*plan);
        return FAIL_NO_MEMORY(error);
    }
    return status;
}

void batch_release_plans(struct worker_job *job)
{
    while (job->plan_count > 0) {
        plan_release(job->plans[--job->plan_count]);
    }
}

static opd_status check_separable(struct worker_job *job, const struct job_item *item,
                                  int64_t samples, opd_error *error)
{
    const struct plan *single;
    const struct plan *batch;

    if (samples <= 1) {
        return OPD_OK;
    }
    opd_status status = plan_at(job, item, samples, &batch, error);
    status = status ? status : plan_at(job, item, 1, &single, error);
    return status ? status : plan_check_separable(batch, single, samples, error);
}

/* Runs are of about equal length. They are single samples if longer ones would mix them. */
static opd_status find_run_length(struct worker_job *job, const struct job_item *item,
                                  int64_t samples, int64_t *length, opd_error *error)
{
    const struct plan *single;

    *length = samples > 0;
    if (samples <= 1 || !job->model->interface.batchable) {
        return OPD_OK;
    }
    opd_status status = plan_at(job, item, 1, &single, error);
    if (status) {
        return status;
    }
    int64_t most = longest_run(job->model->engine, single, job->max_batch);
    int64_t runs = (samples + most - 1) / most;
    int64_t even = (samples + runs - 1) / runs;
    if (!check_separable(job, item, even, error) &&
        !check_separable(job, item, samples % even, error)) {
        *length = even;
    }
    return OPD_OK;
}

/* The size of the plan that a run of this length uses. */
static int64_t padded_length(struct worker_job *job, const struct job_item *item, int64_t length)
{
    const struct plan *single;
    opd_error ignored;

    if (length <= 1 || !job->model->policy.device || plan_at(job, item, 1, &single, &ignored) ||
        !single->uses_device) {
        return length;
    }
    int64_t bucket = bucket_of(length, longest_run(job->model->engine, single, job->max_batch));
    return check_separable(job, item, bucket, &ignored) ? length : bucket;
}

opd_status batch_plan_alone(struct worker_job *job, const struct job_item *item,
                            const struct plan **plan, int64_t *runs, opd_error *error)
{
    int64_t length;
    opd_status status = find_run_length(job, item, item->samples, &length, error);

    /* Unless the file fixes the batch at 1, the answer is that of the request run whole. */
    if (!status && !job->model->interface.any_batch) {
        status = check_separable(job, item, item->samples, error);
    }
    *runs = length ? (item->samples + length - 1) / length : 1;
    return status ? status : plan_at(job, item, padded_length(job, item, length), plan, error);
}

opd_status batch_typical_query(struct worker_job *job, const struct job_item *item,
                               struct query *query, opd_error *error)
{
    int64_t length;
    opd_status status = find_run_length(job, item, item->samples, &length, error);

    return status ? status : resize_query(job, item, batch_class(length), query, error);
}

/* `position` is where the item starts among all samples, and moves past it. */
static bool find_share(const struct batch *batch, const struct job_item *item, int64_t *position,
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

static void gather(const struct batch *batch, struct run *run)
{
    int64_t position = 0;
    struct share share;

    for (const struct job_item *item = batch->items; item < batch->items + batch->count; item++) {
        if (!find_share(batch, item, &position, &share)) {
            continue;
        }
        for (size_t i = 0; i < run->model->graph.input_count; i++) {
            opd_tensor part = item->query.inputs[i];
            bool cut = batch->samples > 0 && input_has_samples(&run->model->interface, i);

            if (cut) {
                part = tensor_rows(part, share.in_item, share.length);
            }
            if (item->request.inputs[i].picture && item->request.task.serial) {
                pictures_gather_turn(run, item, i);
            } else if (item->request.inputs[i].picture) {
                pictures_gather(run, item, i, cut ? share.in_item : 0, cut ? share.in_run : 0,
                                part.shape[0]);
            } else {
                run_gather(run, i, &part, share.in_run);
            }
        }
    }
}

/* Where a model that runs sample by sample has no axis 0 to join its outputs on, it gains one. */
static opd_status make_joinable(const struct model *model, opd_tensor *output, opd_error *error)
{
    if (model->interface.batchable || (output->rank > 0 && output->shape[0] == 1)) {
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

static opd_status read_output(const struct batch *batch, const struct run *run, size_t index,
                              opd_tensor *output, opd_error *error)
{
    *output = run_output(run, index);
    return batch->samples > 1 ? make_joinable(run->model, output, error) : OPD_OK;
}

/* Sets up one of item->outputs, in the format that the request wants. */
static opd_status shape_output(struct job_item *item, size_t index, const char *name,
                               const opd_tensor *output, opd_error *error)
{
    opd_format format = item->query.formats[output->rank];

    if (reply_check_output(item, name, output, error)) {
        return error->status;
    }
    return opd_tensor_init(&item->outputs[index], NULL, output->dtype, output->rank, output->shape,
                           format == OPD_FORMAT_ANY ? output->format : format, error);
}

static opd_status open_reply(const struct batch *batch, const struct run *run,
                             struct job_item *item, opd_error *error)
{
    size_t count = run_output_count(run);

    item->outputs = pool_allocate(&batch->job->pool, count, sizeof *item->outputs);
    if (!item->outputs) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        opd_value value = run_output_value(run, i);
        opd_tensor output;

        if (read_output(batch, run, i, &output, error)) {
            return error->status;
        }
        output.dtype = value.dtype;
        if (batch->samples > 1) {
            output.shape[0] = output.shape[0] / batch->length * item->samples;
        }
        if (shape_output(item, i, value.name, &output, error)) {
            return error->status;
        }
    }
    reply_open(batch->job, item, count);
    if (!item->refusal.status && !memory_commit(item->writer.data, item->writer.size)) {
        return FAIL_NO_MEMORY(error);
    }
    return OPD_OK;
}

/* Batching was proved at a few sizes only, so the shapes are checked at these too. */
static opd_status cut_output(const struct batch *batch, const struct job_item *item,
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
    *to = tensor_rows(*to, share->in_item * rows, share->length * rows);
    *from = tensor_rows(*from, share->in_run * rows, share->length * rows);
    return OPD_OK;
}

static void decode_share(const struct batch *batch, const struct run *run, struct job_item *item,
                         const struct share *share)
{
    if (batch->samples > 0) {
        task_results_add(batch->job, item, run, share->in_item, share->length, share->in_run,
                         batch->length);
        return;
    }
    int64_t rows = task_results_rows(item);
    task_results_add(batch->job, item, run, item->turn,
                     item->request.task.serial ? item->turn_samples : rows, 0, rows);
}

static opd_status scatter_share(const struct batch *batch, struct run *run, struct job_item *item,
                                const struct share *share, opd_error *error)
{
    if (share->in_item == 0 && open_reply(batch, run, item, error)) {
        return error->status;
    }
    for (size_t i = 0; !item->refusal.status && i < run_output_count(run); i++) {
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
static void note_run(const struct batch *batch, const struct run *run, struct job_item *item,
                     bool first)
{
    const struct plan *plan = run->context->plan;

    item->conversions += run->log.conversions;
    item->conversion_bytes += run->log.conversion_bytes;
    item->used_device |= plan->uses_device || run->log.used_device;
    item->rounded |= plan->precision != OPD_FLOAT32 || run->log.rounded;
    if (item->request.profile && first) {
        pack_fini(&item->steps);
        pack_init(&item->steps);
        pack_array(&item->steps, NULL);
    }
    if (item->request.profile) {
        run_pack_steps(run, batch->job->start_ns, &item->steps);
    }
}

static opd_status scatter(const struct batch *batch, struct run *run, opd_error *error)
{
    int64_t position = 0;
    struct share share;

    for (struct job_item *item = batch->items; item < batch->items + batch->count; item++) {
        if (find_share(batch, item, &position, &share) && !item->refusal.status) {
            if (item->task) {
                decode_share(batch, run, item, &share);
            } else if (scatter_share(batch, run, item, &share, error)) {
                return error->status;
            }
            note_run(batch, run, item, share.in_item + item->turn == 0);
        }
    }
    return OPD_OK;
}

/* One run, from its start until its outputs are scattered. */
struct pending_run {
    struct batch batch;
    struct run run;
};

static opd_status finish_pending(struct pending_run *pending, opd_error *error)
{
    opd_status status = OPD_OK;

    if (pending->run.model) {
        status = run_finish(&pending->run, error);
        status = status ? status : scatter(&pending->batch, &pending->run, error);
    }
    run_end(&pending->run);
    return status;
}

static struct run_options options_of(const struct batch *batch)
{
    struct run_options options = {
        .strict = batch->job->model->stage_count > 1 && batch->leader->request.strict,
        .samples = batch->padded > batch->length ? batch->length : 0,
        .loop_deadline_ns = job_loop_deadline_ns(batch->job),
    };

    for (size_t i = 0; i < batch->count; i++) {
        options.timed |= !batch->items[i].finished && batch->items[i].request.profile;
    }
    return options;
}

static opd_status fail_cancelled(opd_error *error)
{
    return OPD_FAIL(error, OPD_UNAVAILABLE, "the job was cancelled");
}

/* The run before is finished as late as it may, so that a device computes it while this one is
 * gathered and uploaded. */
static opd_status start_pending(struct pending_run *pending, struct pending_run *before,
                                opd_error *error)
{
    const struct batch *batch = &pending->batch;
    opd_status status = OPD_OK;

    if (before->run.model && !run_can_overlap(&before->run)) {
        status = finish_pending(before, error);
    }
    if (!status) {
        status =
            run_begin(&pending->run, batch->job->model, &batch->query, options_of(batch), error);
    }
    if (!status && !run_can_overlap(&pending->run)) {
        status = finish_pending(before, error);
    }
    if (!status) {

        gather(batch, &pending->run);
        status = run_steps(&pending->run, error);
        status = !status && pending->run.context->outcome == RUN_CANCELLED ? fail_cancelled(error)
                                                                           : status;
    }
    return status ? status : finish_pending(before, error);
}

/* Drops the outputs of cancelled items, and tells whether the current run serves any other. */
static bool is_awaited(const struct batch *batch)
{
    int64_t position = 0;
    bool awaited = false;
    struct share share;

    for (struct job_item *item = batch->items; item < batch->items + batch->count; item++) {
        if (item->cancelled) {
            (void)fail_cancelled(&item->refusal);
        }
        awaited |= find_share(batch, item, &position, &share) && !item->refusal.status;
    }
    return awaited;
}

static opd_status run_all(struct batch batch, int64_t length, opd_error *error)
{
    struct pending_run runs[2] = {0};
    opd_status status = OPD_OK;
    size_t turn = 0;

    do {
        int64_t next = length < batch.samples - batch.first ? length : batch.samples - batch.first;

        if (batch.first > 0) {
            job_tell_progress(batch.job);
        }
        if (batch.job->control.cancel) {
            status = fail_cancelled(error);
            break;
        }
        if (batch.first == 0 || next != batch.length) {
            batch.length = next;
            batch.padded = padded_length(batch.job, batch.leader, next);
            status = resize_query(batch.job, batch.leader, batch.padded, &batch.query, error);
        }
        if (!status && is_awaited(&batch)) {
            turn = !turn;
            runs[turn].batch = batch;
            status = start_pending(&runs[turn], &runs[!turn], error);
        }
        batch.first += batch.length;
    } while (!status && batch.first < batch.samples);
    status = status ? status : finish_pending(&runs[turn], error);
    run_end(&runs[0].run);
    run_end(&runs[1].run);
    return status;
}

/* Each turn of a serial request is a whole run, with shapes of its own. */
static opd_status run_turns(struct batch batch, opd_error *error)
{
    struct job_item *item = batch.items;
    struct request *request = &item->request;
    opd_tensor *inputs = (opd_tensor *)item->query.inputs;

    for (; item->turn < request_samples(request) && !item->refusal.status;
         item->turn += item->turn_samples) {
        if (task_describe_turn(&batch.job->model->interface, request, item->turn,
                               &item->turn_samples, error)) {
            return error->status;
        }
        for (size_t i = 0; i < request->input_count; i++) {
            inputs[i] = request->inputs[i].tensor;
        }
        if (run_all(batch, 0, error)) {
            return error->status;
        }
        batch.job->runs += item->turn > 0;
        job_tell_progress(batch.job);
    }
    return OPD_OK;
}

/* The others are converted, if at all, by the copy that gathers them. */
static const struct job_item *find_leader(const struct job_item *items, size_t count)
{
    const struct job_item *leader = NULL;

    for (const struct job_item *item = items; item < items + count; item++) {
        if (!item->finished && (!leader || item->conversions < leader->conversions)) {
            leader = item;
        }
    }
    return leader;
}

opd_status batch_run(struct worker_job *job, struct job_item *items, size_t count, opd_error *error)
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
    if (status) {
        return status;
    }
    status =
        batch.leader->request.task.serial ? run_turns(batch, error) : run_all(batch, length, error);
    if (status == OPD_TOO_LARGE && length > 1) {
        status = run_all(batch, 1, error);
    }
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

bool batch_is_empty(const struct worker_job *job, const struct job_item *item)
{
    const struct interface *interface = &job->model->interface;

    for (size_t i = 0; i < item->request.input_count; i++) {
        const struct picture *picture = item->request.inputs[i].picture;

        if (picture && picture->samples == 0) {
            return !interface->batchable || request_samples(&item->request) == 0;
        }
    }
    return false;
}

/* For a model that runs only whole, the file's word must do, with 0 for what it leaves open. */
static opd_tensor declared_output(const struct job_item *item, const struct port *port)
{
    opd_tensor output = {.dtype = port->dtype ? port->dtype : OPD_FLOAT32};

    output.rank = port->rank > 0 ? port->rank : item->request.top_k ? 2 : 1;
    for (int axis = 0; axis < port->rank; axis++) {
        output.shape[axis] = port->shape[axis] == PORT_FREE ? 0 : port->shape[axis];
    }
    return output;
}

/* The shapes are those of one sample, since few graphs have a plan for none. */
static opd_status open_empty_outputs(struct worker_job *job, struct job_item *item,
                                     opd_error *error)
{
    const struct model *model = job->model;
    const struct interface *interface = &model->interface;
    const struct plan *single = NULL;
    size_t count = 0;

    if (model->stage_count == 1 && (interface->batchable || interface->any_batch) &&
        plan_at(job, item, 1, &single, error)) {
        return error->status;
    }
    item->outputs = pool_allocate(&job->pool, interface->output_count, sizeof *item->outputs);
    if (!item->outputs) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < interface->output_count; i++) {
        if (item->query.wanted && !item->query.wanted[i]) {
            continue;
        }
        opd_tensor output = single ? value_tensor(single->graph.outputs[count], NULL)
                                   : declared_output(item, &interface->outputs[i]);

        if (single && make_joinable(model, &output, error)) {
            return error->status;
        }
        output.shape[0] = 0;
        output.format = OPD_CONTIGUOUS;
        if (shape_output(item, count++, interface->outputs[i].name, &output, error)) {
            return error->status;
        }
    }
    reply_open(job, item, count);
    return OPD_OK;
}

opd_status batch_reply_empty(struct worker_job *job, struct job_item *item, opd_error *error)
{
    if (!item->task && open_empty_outputs(job, item, error)) {
        return error->status;
    }
    if (item->request.profile) {
        pack_init(&item->steps);
        pack_array(&item->steps, NULL);
    }
    reply_close(job, item, 0);
    item->outputs = NULL; /* so that it counts as no sample */
    return OPD_OK;
}
