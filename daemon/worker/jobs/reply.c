/* Writes clients' replies, straight into the memory that opd sends them from. */
#include <opd/tensor.h>

#include "daemon/base/clock.h"
#include "daemon/base/memory.h"
#include "daemon/engine/plan/explain.h"
#include "daemon/engine/tune/tune.h"
#include "daemon/worker/classes.h"
#include "daemon/worker/job.h"
#include "daemon/worker/ports.h"
#include "proto/fit.h"
#include "proto/text.h"

static void start(struct item *item)
{
    pack_init_fixed(&item->reply, item->room.data, item->room.size);
}

opd_status reply_check_output(const struct item *item, const char *name, const opd_tensor *output,
                              opd_error *error)
{
    if (item->request.top_k && !shape_has_classes(output->rank, output->shape)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "top_k needs an output of shape [N,C], and \"%.200s\" has shape %s", name,
                        list_text(output->rank, output->shape).text);
    }
    return OPD_OK;
}

void reply_open(const struct job *job, struct item *item, size_t output_count)
{
    const struct interface *interface = &job->model->interface;
    bool named = item->request.method != METHOD_RUN_OP;
    size_t port = 0;

    start(item);
    pack_success(&item->reply);
    (named ? pack_map : pack_array)(&item->reply, "outputs");
    for (size_t i = 0; i < output_count; i++, port++) {
        while (item->query.wanted && !item->query.wanted[port]) {
            port++;
        }
        item->outputs[i].data = pack_dense_tensor(
            &item->reply, named ? interface->outputs[port].name : NULL, &item->outputs[i]);
    }
    pack_end(&item->reply);
}

/* For a request that runs whole, the first axis of its first input is the best word there is. */
static int64_t whole_batch(const struct item *item)
{
    const struct request *request = &item->request;
    bool has_axis = request->input_count > 0 && request->inputs[0].tensor.rank > 0;

    return has_axis ? request->inputs[0].tensor.shape[0] : 1;
}

static void pack_info(const struct job *job, struct item *item, int64_t batch)
{
    struct pack *reply = &item->reply;

    pack_map(reply, "info");
    pack_int(reply, "batch", batch ? batch : whole_batch(item));
    pack_int(reply, "conversions", (int64_t)item->conversions);
    pack_int(reply, "queue_us", item->queue_us);
    pack_int(reply, "compute_us", (clock_ns() - job->start_ns) / 1000);
    pack_int(reply, "worker", job->worker->id);
    pack_string(reply, "device", item->used_device ? job->model->policy.device->name : "cpu");
    pack_string(reply, "precision",
                opd_dtype_name(item->rounded ? job->model->policy.narrow : OPD_FLOAT32));
    if (job->version) {
        pack_int(reply, "version", job->version);
    } else {
        pack_nil(reply, "version");
    }
    pictures_pack_transforms(item, reply);
    if (item->request.profile) {
        pack_raw(reply, "steps", item->steps.data, item->steps.size);
    }
    pack_end(reply);
}

static opd_status pack_ranking(const struct job *job, struct item *item, const struct port *port,
                               opd_tensor scores, int64_t top_k, const char *key, opd_error *error)
{
    /* An output without a batch axis is one sample. */
    if (scores.rank == 0 || (scores.rank == 1 && !job->model->interface.batchable)) {
        scores.shape[1] = scores.shape[0];
        scores.strides[1] = scores.strides[0];
        scores.shape[0] = 1;
        scores.rank++;
    }
    if (port_check_labels(port, classes_count(&scores), error)) {
        return error_prefix(error, "output \"%s\": ", port->name);
    }
    if (!classes_pack(&scores, top_k, port->label_count ? port->labels : NULL, &item->reply, key)) {
        return FAIL_NO_MEMORY(error);
    }
    return OPD_OK;
}

static opd_status pack_classes(const struct job *job, struct item *item, opd_error *error)
{
    const struct interface *interface = &job->model->interface;
    const struct request *request = &item->request;
    const opd_tensor *output = item->outputs;
    opd_status status = OPD_OK;

    if (request->ranked) {
        pack_map(&item->reply, "classes");
    }
    for (size_t i = 0; !status && i < interface->output_count; i++) {
        const struct port *port = &interface->outputs[i];
        int64_t top_k = request->ranked ? request_top_k_of(request, port->name) : request->top_k;

        if (item->query.wanted && !item->query.wanted[i]) {
            continue;
        }
        if (top_k > 0) {
            status = pack_ranking(job, item, port, *output, top_k,
                                  request->ranked ? port->name : "classes", error);
        }
        output++;
    }
    if (request->ranked) {
        pack_end(&item->reply);
    }
    return status;
}

void reply_close(const struct job *job, struct item *item, int64_t batch)
{
    const struct request *request = &item->request;
    opd_error error;

    if (request->profile) {
        pack_end(&item->steps);
    }
    if (item->steps.failed
            ? FAIL_NO_MEMORY(&error)
            : (request->top_k || request->ranked) && pack_classes(job, item, &error)) {
        reply_fail(item, &error);
        return;
    }
    pack_info(job, item, batch);
    pack_end(&item->reply);
    item->finished = true;
}

void reply_explain(const struct job *job, struct item *item, const struct plan *plan, int64_t runs)
{
    start(item);
    pack_success(&item->reply);
    explain_plan(plan, &item->reply);
    pack_bool(&item->reply, "complete", job->model->stage_count == 1);
    pack_int(&item->reply, "runs", runs);
    pack_end(&item->reply);
    item->finished = true;
}

opd_status reply_tune(struct job *job, struct item *item, opd_error *error)
{
    size_t round = item->request.round ? (size_t)item->request.round - 1 : 0;
    struct query query;
    opd_status status = batch_typical_query(job, item, &query, error);

    if (status) {
        return status;
    }
    query_for_stage(&query, job->model, 0);
    start(item);
    pack_success(&item->reply);
    status = tune_round(job->model, &query, round, &item->reply, error);
    pack_end(&item->reply);
    item->finished = !status;
    return status;
}

void reply_fail(struct item *item, const opd_error *error)
{
    start(item);
    pack_failure(&item->reply, error);
    item->status = error->status;
    item->finished = true;
}
