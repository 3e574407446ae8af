#include "daemon/worker/job.h"

#include <opd/tensor.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/engine/buckets.h"
#include "daemon/engine/plan/explain.h"
#include "proto/channel.h"
#include "proto/fit.h"
#include "proto/unpack.h"

/* What a reply takes beyond its tensors' data, roughly. If that is short, opd only asks again. */
enum {
    ROOM_PER_REPLY = 4096,
    ROOM_PER_OUTPUT = 512
};

static bool locate(const struct memory *whole, const msgpack_object *numbers, struct memory *part)
{
    int64_t offset;
    int64_t size;

    if (!unpack_int(&numbers[0], &offset) || !unpack_int(&numbers[1], &size) ||
        (uint64_t)offset > whole->size || (uint64_t)size > whole->size - (size_t)offset) {
        return false;
    }
    *part = (struct memory){whole->data + offset, (size_t)size};
    return true;
}

static opd_status select_outputs(struct job *job, struct item *item, opd_error *error)
{
    const struct interface *interface = &job->model->interface;
    const struct request *request = &item->request;

    if (!request->outputs) {
        return OPD_OK;
    }
    bool *wanted = pool_allocate(&job->pool, interface->output_count, sizeof *wanted);
    if (!wanted) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < request->output_count; i++) {
        for (size_t j = 0; j < interface->output_count; j++) {
            wanted[j] |= strcmp(request->outputs[i], interface->outputs[j].name) == 0;
        }
    }
    item->query.wanted = wanted;
    return OPD_OK;
}

static opd_status make_query(struct job *job, struct item *item, opd_error *error)
{
    const struct interface *interface = &job->model->interface;
    const struct request *request = &item->request;
    opd_tensor *inputs = pool_allocate(&job->pool, request->input_count, sizeof *inputs);

    if (!inputs) {
        return FAIL_NO_MEMORY(error);
    }
    item->query.inputs = inputs;
    for (size_t i = 0; i < request->input_count; i++) {
        if (request->inputs[i].tensor.dtype != OPD_DTYPE_NONE) {
            *inputs++ = request->inputs[i].tensor;
        }
    }
    for (int rank = 0; rank <= OPD_MAX_RANK; rank++) {
        item->query.formats[rank] = request_output_format(request, rank);
    }
    int64_t samples = interface->batchable ? request_samples(request) : 0;
    for (size_t i = 0; interface->any_batch && i < request->input_count; i++) {
        samples = input_has_samples(interface, i) ? request->inputs[i].tensor.shape[0] : samples;
    }
    item->samples = samples > 0 ? samples : 0;
    return select_outputs(job, item, error);
}

static void log_conversions(const struct item *item, const struct plan *plan)
{
    const struct request *request = &item->request;
    opd_error text;

    for (size_t i = 0; log_enabled(OPD_LOG_DEBUG) && i < plan->step_count; i++) {
        if (plan->steps[i]->conversion) {
            explain_conversion(plan, plan->steps[i], &text);
            log_debug("conversion in %s: %s", request->model ? request->model : "run_op",
                      text.message);
        }
    }
}

/* Finishes an item whose reply is known not to fit, so that it does not run twice. */
static opd_status check_outputs(const struct job *job, struct item *item, const struct plan *plan,
                                opd_error *error)
{
    const struct graph *graph = &plan->graph;
    size_t samples_run = item->samples && job->model->interface.batchable
                             ? (size_t)graph->inputs[0]->base.shape[0]
                             : 1;
    size_t bytes = 0;

    for (size_t i = 0; i < graph->output_count; i++) {
        opd_tensor output = value_tensor(graph->outputs[i], NULL);

        if (reply_check_output(item, graph->outputs[i]->base.name, &output, error)) {
            return error->status;
        }
        bytes = size_add(bytes, size_multiply(value_bytes(graph->outputs[i]) / samples_run,
                                              size_max((size_t)item->samples, 1)));
    }
    if (bytes > item->room.size) {
        item->least_room = size_add(bytes, ROOM_PER_REPLY + ROOM_PER_OUTPUT * graph->output_count);
        item->finished = true;
    }
    return OPD_OK;
}

/* Batching was proved at trial sizes. At others the samples may mix, or a single one may have no
 * plan although the request has one; it then runs whole. A fault is thus also told in the request's
 * own shapes. */
static opd_status plan_item(struct job *job, struct item *item, struct entry **entry, int64_t *runs,
                            opd_error *error)
{
    opd_status status = batch_plan_alone(job, item, entry, runs, error);

    if (!status || item->samples <= 1 || job->model->interface.any_batch) {
        return status;
    }
    item->samples = 0;
    return batch_plan_alone(job, item, entry, runs, error);
}

opd_status job_rehearse(struct job *job, struct item *item, opd_error *error)
{
    struct model *model = job->model;
    struct entry *entry;
    int64_t runs;

    if (make_query(job, item, error) || plan_item(job, item, &entry, &runs, error)) {
        return error->status;
    }
    opd_tensor *inputs = (opd_tensor *)item->query.inputs;
    for (size_t i = 0; item->samples > 0 && i < item->request.input_count; i++) {
        if (input_has_samples(&model->interface, i)) {
            tensor_resize_batch(&inputs[i], (item->samples + runs - 1) / runs);
        }
    }
    /* A device pads runs to its buckets, and so needs them all. */
    return entry->plan.uses_device && item->samples > 0
               ? model_warm(model, inputs, error)
               : model_run_zeros(model, &item->query, error);
}

/* All that can be settled for a request on its own. */
static opd_status admit(struct job *job, struct item *item, const struct memory *message,
                        opd_error *error)
{
    struct worker *worker = job->worker;
    struct request *request = &item->request;
    struct entry *entry;
    int64_t runs;

    if (request_parse(request, message->data, message->size, worker->engine.max_bytes, error)) {
        return error->status;
    }
    bool single = request->method == METHOD_RUN_OP;
    if (single == (job->model != NULL)) {
        return OPD_FAIL(error, OPD_INTERNAL, "the request does not belong to its job");
    }
    opd_status status =
        single ? operators_find(&worker->operators, &worker->engine, request, &job->model, error)
               : interface_check(&job->model->interface, request, error);
    status = status ? status : make_query(job, item, error);
    if (!status && request->method == METHOD_TUNE) {
        return reply_tune(job, item, error);
    }
    status = status ? status : plan_item(job, item, &entry, &runs, error);
    if (status) {
        return status;
    }
    if (request->strict && plan_check_strict(&entry->plan, error)) {
        return error->status;
    }
    if (request->method == METHOD_EXPLAIN) {
        reply_explain(job, item, &entry->plan, runs);
        return OPD_OK;
    }
    item->conversions = entry->plan.conversions;
    item->conversion_bytes = size_multiply(entry->plan.conversion_bytes, (size_t)runs);
    log_conversions(item, &entry->plan);
    return job->model->stage_count == 1 ? check_outputs(job, item, &entry->plan, error) : OPD_OK;
}

static opd_status read_items(struct job *job, const msgpack_object *list, opd_error *error)
{
    if (!list || list->type != MSGPACK_OBJECT_ARRAY) {
        return OPD_FAIL(error, OPD_INTERNAL, "a job has no items");
    }
    job->items = pool_allocate(&job->pool, list->via.array.size, sizeof *job->items);
    if (!job->items) {
        return FAIL_NO_MEMORY(error);
    }
    while (job->item_count < list->via.array.size) {
        const msgpack_object *entry = &list->via.array.ptr[job->item_count];
        struct item *item = &job->items[job->item_count];
        struct memory message;

        if (entry->type != MSGPACK_OBJECT_ARRAY || entry->via.array.size != 5 ||
            !locate(&job->worker->requests, &entry->via.array.ptr[0], &message) ||
            !locate(&job->worker->replies, &entry->via.array.ptr[2], &item->room) ||
            !unpack_int(&entry->via.array.ptr[4], &item->queue_us) ||
            item->room.size < CHANNEL_MIN_REPLY_CAPACITY) {
            return OPD_FAIL(error, OPD_INTERNAL, "a job's item lies outside the shared memory");
        }
        job->item_count++;
        if (admit(job, item, &message, error)) {
            reply_fail(item, error);
        }
    }
    return OPD_OK;
}

void job_tell_progress(struct job *job)
{
    int64_t now_ns = clock_ns();

    if (job->progress_ns > 0 && now_ns - job->told_ns >= job->progress_ns) {
        job->told_ns = now_ns;
        job->worker->tell_progress(job->worker->channel, job->id);
    }
}

static bool can_share(const struct job *job)
{
    bool can = job->item_count > 1;

    for (size_t i = 0; can && i < job->item_count; i++) {
        can = job->items[i].finished || job->items[i].samples > 0;
    }
    return can;
}

/* If a shared run fails, each request gets its own, so that a bad one fails alone. */
static void run_items(struct job *job)
{
    opd_error error;

    if (can_share(job) && !batch_run(job, job->items, job->item_count, &error)) {
        return;
    }
    for (size_t i = 0; i < job->item_count; i++) {
        if (job->item_count > 1) {
            job_tell_progress(job);
        }
        if (batch_run(job, &job->items[i], 1, &error)) {
            reply_fail(&job->items[i], &error);
        }
    }
}

static int64_t clamp_size(size_t size)
{
    return (int64_t)size_min(size, INT64_MAX);
}

static void pack_results(const struct job *job, struct pack *answer)
{
    pack_int(answer, "compute_us", (clock_ns() - job->start_ns) / 1000);
    pack_int(answer, "runs", job->runs);
    pack_array(answer, "items");
    for (size_t i = 0; i < job->item_count; i++) {
        const struct item *item = &job->items[i];
        bool served = !item->status && item->outputs;
        /* The times in a reply differ from run to run, and with them its size. */
        size_t margin = item->reply.size > item->room.size ? ROOM_PER_REPLY : 0;
        int64_t numbers[] = {
            item->status,
            clamp_size(item->least_room ? item->least_room : size_add(item->reply.size, margin)),
            served ? (item->samples ? item->samples : 1) : 0,
            served ? clamp_size(item->conversions) : 0,
            served ? clamp_size(item->conversion_bytes) : 0,
        };

        pack_ints(answer, NULL, COUNT_OF(numbers), numbers);
    }
    pack_end(answer);
}

opd_status job_run(struct job *job, const msgpack_object *items, struct pack *answer,
                   opd_error *error)
{
    job->start_ns = job->told_ns = clock_ns();
    opd_status status = read_items(job, items, error);
    if (!status) {
        pictures_prepare(job);
        run_items(job);
        pack_results(job, answer);
    }
    for (size_t i = 0; i < job->item_count; i++) {
        pictures_fini(&job->items[i]);
        request_fini(&job->items[i].request);
        pack_fini(&job->items[i].steps);
    }
    pool_fini(&job->pool);
    return status;
}
