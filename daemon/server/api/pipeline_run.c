/* A run lasts as long as its call is open, and that call stays in the pipeline's queue meanwhile.
 * Replies only mark their run as due, since they arrive while the scheduler walks its lists. All
 * else happens in advance(), which ends by answering the call, by leaving a request open, or by
 * leaving the reply to be filled. */
#include "daemon/server/api/pipeline_run.h"

#include <stdlib.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/server/api/admission.h"
#include "daemon/server/api/crop_steps.h"
#include "daemon/server/api/pipeline_reply.h"
#include "daemon/server/api/tensor_steps.h"
#include "proto/messages/request_check.h"
#include "proto/util/text.h"

enum {
    MOST_OPEN = 8,              /* requests of one step, so that a run cannot fill a queue */
    MOST_REPLY_ITEMS = 8 << 20, /* msgpack items in a step's reply */
};

static void release(struct step_requests *requests)
{
    FOR_EACH_LINKED(request, STAILQ_FIRST(requests), STAILQ_NEXT(request, link))
    {
        msgpack_unpacked_destroy(&request->unpacked);
        reply_release(&request->reply);
    }
    STAILQ_INIT(requests);
}

static opd_status blame(const struct pipeline_run *run, size_t step, opd_error *error)
{
    /* The pipeline exists, although its member has just gone. */
    error->status = error->status == OPD_NOT_FOUND ? OPD_UNAVAILABLE : error->status;
    return error_prefix(error, "step \"%.100s\": ", run->pipeline->steps[step].name);
}

/* Replies. */

/* No true figure comes near the bound, which keeps false ones from overflowing the sums. */
static int64_t read_figure(const msgpack_object *info, const char *key)
{
    int64_t value = 0;

    return unpack_int(unpack_find(info, key), &value) && value > 0 && value < INT64_C(1) << 36
               ? value
               : 0;
}

static opd_status read_reply(struct pipeline_run *run, struct step_request *request,
                             opd_error *error)
{
    struct step_state *state = &run->steps[request->step];
    const msgpack_object *reply = &request->unpacked.data;

    state->open--;
    STAILQ_INSERT_TAIL(&state->read, request, link);
    if (unpack_message(&request->unpacked, request->reply.data, request->reply.size,
                       MOST_REPLY_ITEMS, error) ||
        unpack_failure(unpack_find(reply, "error"), error)) {
        return error->status;
    }
    state->info = unpack_find(reply, "info");
    int64_t batch = read_figure(state->info, "batch");
    state->batch = batch > state->batch ? batch : state->batch;
    state->conversions += read_figure(state->info, "conversions");
    state->queue_us += read_figure(state->info, "queue_us");
    state->compute_us += read_figure(state->info, "compute_us");
    return run->kind->read_reply(run, request, error);
}

static opd_status read_replies(struct pipeline_run *run, opd_error *error)
{
    for (struct step_request *request; (request = STAILQ_FIRST(&run->arrived));) {
        STAILQ_REMOVE_HEAD(&run->arrived, link);
        if (read_reply(run, request, error)) {
            return blame(run, request->step, error);
        }
    }
    return OPD_OK;
}

/* Requests. */

static void write_request(struct pipeline_run *run, struct step_request *request,
                          const struct served_model *member, struct step_message *message)
{
    const struct request *parent = &run->call->request;
    struct pack *pack = &message->pack;

    pack_map(pack, NULL);
    pack_int(pack, "v", PROTOCOL_VERSION);
    pack_string(pack, "model", member->name);
    pack_int(pack, "version", member->version);
    pack_string(pack, "device", parent->device);
    pack_int(pack, "priority", parent->priority);
    pack_int_or_nil(pack, "timeout_ms", parent->timeout_ms > 0, parent->timeout_ms);
    run->kind->write_request(run, request, &member->interface, message);
    pack_end(pack);
}

/* NOLINTNEXTLINE(misc-no-recursion): no pipeline contains itself */
static opd_status issue(struct pipeline_run *run, size_t index, const struct served_model *member,
                        opd_error *error)
{
    struct step_state *state = &run->steps[index];
    struct step_request *request = pool_allocate(&run->pool, 1, sizeof *request);
    struct step_message message = {.run = run};

    if (!request) {
        return FAIL_NO_MEMORY(error);
    }
    *request = (struct step_request){.step = index, .first = state->issued, .count = 1};
    if (!state->triton && settings_declared_ports(&member->settings)->has_reshape) {
        state->triton = triton_hold(member->settings.triton);
    }
    write_request(run, request, member, &message);
    if (message.fault.status) {
        pack_fini(&message.pack);
        *error = message.fault;
        return error->status;
    }
    struct rpc_call *child = call_open_child(run->call, &message.pack, message.blocks,
                                             message.block_count, request, error);
    pack_fini(&message.pack);
    if (!child) {
        return error->status;
    }
    child->child->keeps_pixels = request->keeps_pixels;
    state->version = member->version;
    state->issued += request->count;
    state->requests++;
    state->open++;
    run_submit(run->api, child);
    return OPD_OK;
}

/* NOLINTNEXTLINE(misc-no-recursion): as issue() */
static opd_status tend_step(struct pipeline_run *run, size_t index, opd_error *error)
{
    const struct pipeline_step *step = &run->pipeline->steps[index];
    struct step_state *state = &run->steps[index];
    struct served_model *member = NULL;

    /* A step keeps to the version that it began with. */
    while (state->issued < state->items && state->open < MOST_OPEN) {
        if (models_find(run->api->models, step->model,
                        state->version ? state->version : step->version, &member, error)) {
            return error->status;
        }
        if (state->open > 0 && member->queue.length >= member->queue.max_length) {
            break;
        }
        if (issue(run, index, member, error)) {
            return error->status;
        }
    }
    run->done |= state->open == 0 ? step_bit(index) : 0;
    return OPD_OK;
}

/* The requests that refer to a reply hold its memory themselves. */
static void release_used_replies(struct pipeline_run *run)
{
    uint64_t needed = run->final;

    for (size_t i = 0; i < run->pipeline->step_count; i++) {
        bool has_issued = run->steps[i].issued > 0 && run->steps[i].issued == run->steps[i].items;

        needed |= run->wanted & step_bit(i) && !has_issued ? run->pipeline->steps[i].needs : 0;
    }
    for (size_t i = 0; i < run->pipeline->step_count; i++) {
        if (run->done & ~needed & step_bit(i)) {
            release(&run->steps[i].read);
            run->steps[i].info = NULL;
        }
    }
}

/* NOLINTNEXTLINE(misc-no-recursion): as issue() */
static opd_status tend_steps(struct pipeline_run *run, opd_error *error)
{
    uint64_t done;

    do {
        done = run->done;
        for (size_t i = 0; i < run->pipeline->step_count; i++) {
            if (run->wanted & ~run->done & step_bit(i) &&
                !(run->pipeline->steps[i].needs & ~run->done) && tend_step(run, i, error)) {
                return blame(run, i, error);
            }
        }
    } while (done != run->done);
    release_used_replies(run);
    return OPD_OK;
}

/* The answer. */

static struct step_state sum_steps(const struct pipeline_run *run)
{
    struct step_state sum = {.batch = request_samples(&run->call->request)};

    sum.batch = sum.batch >= 0 && (!run->pipeline->is_ensemble || run->pipeline->max_batch_size > 0)
                    ? sum.batch
                    : 1;
    for (size_t i = 0; i < run->pipeline->step_count; i++) {
        sum.info = sum.info ? sum.info : run->steps[i].info;
        sum.conversions += run->steps[i].conversions;
        sum.queue_us += run->steps[i].queue_us;
        sum.compute_us += run->steps[i].compute_us;
    }
    return sum;
}

static void pack_figures(const struct step_state *state, struct pack *pack)
{
    pack_int(pack, "batch", state->batch);
    pack_int(pack, "conversions", state->conversions);
    pack_int(pack, "queue_us", state->queue_us);
    pack_int(pack, "compute_us", state->compute_us);
    pack_int_or_nil(pack, "version", state->version != 0, state->version);
}

static void write_reply(const struct pipeline_run *run, struct pack *pack)
{
    static const char *const inherited[] = {"worker", "device", "precision"};
    struct step_state sum = sum_steps(run);

    sum.version = run->model->version;
    pack_success(pack);
    run->kind->write_results(run, pack);
    pack_map(pack, "info");
    pack_figures(&sum, pack);
    for (size_t i = 0; i < COUNT_OF(inherited); i++) {
        if (unpack_find(sum.info, inherited[i])) {
            pack_keyed_object(pack, inherited[i], unpack_find(sum.info, inherited[i]));
        }
    }
    if (!run->pipeline->is_ensemble && unpack_find(sum.info, "transforms")) {
        pack_keyed_object(pack, "transforms", unpack_find(sum.info, "transforms"));
    }
    pack_array(pack, "pipeline");
    for (size_t i = 0; i < run->pipeline->step_count; i++) {
        pack_map(pack, NULL);
        pack_string(pack, "step", run->pipeline->steps[i].name);
        pack_int(pack, "requests", run->steps[i].requests);
        if (!run->pipeline->is_ensemble) {
            pack_int(pack, "decodings", run->steps[i].decodings);
        }
        pack_figures(&run->steps[i], pack);
        pack_end(pack);
    }
    pack_end(pack);
    pack_end(pack);
    pack_end(pack);
}

static opd_status make_reply(struct pipeline_run *run, opd_error *error)
{
    struct pack pack;

    pack_init_fixed(&pack, NULL, 0);
    write_reply(run, &pack);
    if (pipeline_reply_new(run, pack.size, &pack, error)) {
        return error->status;
    }
    write_reply(run, &pack);
    return pack.failed ? FAIL_NO_MEMORY(error) : OPD_OK;
}

static void count_run(const struct pipeline_run *run)
{
    struct counters *counters = run->call->queue->counters;
    struct step_state sum = sum_steps(run);

    counters->samples += sum.batch;
    counters->conversions += sum.conversions;
    counters->request_compute_us += sum.compute_us;
    histogram_add(&counters->queue, sum.queue_us);
    count_runs(counters, 1, sum.batch, sum.compute_us);
}

static void answer(struct pipeline_run *run, struct rpc_reply reply, const opd_error *error)
{
    if (error->status) {
        call_fail(run->call, error);
    } else {
        count_run(run);
        call_answer(run->call, OPD_OK, reply);
    }
}

/* The run may be gone afterwards. */
/* NOLINTNEXTLINE(misc-no-recursion): as issue() */
static void advance(struct pipeline_run *run)
{
    opd_error error;

    if (read_replies(run, &error) || tend_steps(run, &error) ||
        (run->done == run->wanted && make_reply(run, &error))) {
        call_fail(run->call, &error);
    } else if (run->done == run->wanted) {
        pipeline_reply_fill(run, answer);
    }
}

/* A run's life. */

static void set_due(struct pipeline_run *run, bool is_due)
{
    if (is_due && !run->is_due) {
        TAILQ_INSERT_TAIL(&run->api->due_runs, run, link);
    } else if (!is_due && run->is_due) {
        TAILQ_REMOVE(&run->api->due_runs, run, link);
    }
    run->is_due = is_due;
}

/* It comes before the loop dispatches jobs, so a step's requests start in the same turn. */
static void on_idle(uv_idle_t *idle)
{
    struct api *api = idle->data;

    for (struct pipeline_run *run; (run = TAILQ_FIRST(&api->due_runs));) {
        set_due(run, false);
        advance(run);
    }
    (void)uv_idle_stop(idle);
}

static void on_reply(struct call_group *group, void *tag, struct rpc_reply reply)
{
    struct pipeline_run *run = (struct pipeline_run *)group;
    struct step_request *request = tag;

    request->reply = reply;
    STAILQ_INSERT_TAIL(&run->arrived, request, link);
    set_due(run, true);
    (void)uv_idle_start(&run->api->run_turn, on_idle);
}

static void on_end(struct call_group *group)
{
    struct pipeline_run *run = (struct pipeline_run *)group;

    set_due(run, false);
    pipeline_reply_drop(run);
    release(&run->arrived);
    for (size_t i = 0; i < run->pipeline->step_count; i++) {
        release(&run->steps[i].read);
        triton_release(run->steps[i].triton);
    }
    pool_fini(&run->pool);
    free(run);
}

static opd_status begin(struct api *api, struct rpc_call *call, const struct served_model *model,
                        opd_error *error)
{
    const struct pipeline *pipeline = model->settings.pipeline;
    struct pipeline_run *run = calloc(1, sizeof *run + pipeline->step_count * sizeof *run->steps);

    if (!run) {
        return FAIL_NO_MEMORY(error);
    }
    *run = (struct pipeline_run){
        .group = {.deliver = on_reply, .end = on_end},
        .api = api,
        .call = call,
        .model = model,
        .pipeline = pipeline,
        .kind = pipeline->is_ensemble ? &tensor_steps : &crop_steps,
    };
    TAILQ_INIT(&run->group.calls);
    STAILQ_INIT(&run->arrived);
    for (size_t i = 0; i < pipeline->step_count; i++) {
        STAILQ_INIT(&run->steps[i].read);
    }
    call->group = &run->group;
    return run->kind->begin(run, error);
}

/* NOLINTNEXTLINE(misc-no-recursion): as issue() */
void run_submit(struct api *api, struct rpc_call *call)
{
    opd_error error;

    if (admission_route(api, call, &error)) {
        call_fail(call, &error);
        return;
    }
    const struct served_model *model = model_of(call->queue);
    if (!model || !model->settings.pipeline) {
        (void)admission_enqueue(api, call, call->queue);
    } else if (begin(api, call, model, &error)) {
        call_fail(call, &error);
    } else if (admission_enqueue(api, call, call->queue)) {
        advance((struct pipeline_run *)call->group);
    }
}
