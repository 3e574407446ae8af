#include "daemon/engine/model/run.h"

#include <opd/tensor.h>
#include <stdlib.h>

#include "daemon/base/memory.h"
#include "daemon/engine/graph/move.h"
#include "daemon/engine/plan/explain.h"
#include "proto/util/text.h"

opd_status plan_check_strict(const struct plan *plan, opd_error *error)
{
    for (size_t i = 0; plan->conversions > 0 && i < plan->step_count; i++) {
        if (plan->steps[i]->conversion) {
            explain_conversion(plan, plan->steps[i], error);
            error_append(error, "; `strict` forbids the conversion (the plan has %zu)",
                         plan->conversions);
            return OPD_FORMAT_MISMATCH;
        }
    }
    return OPD_OK;
}

static opd_status check_device(const struct run *run, opd_status status, opd_error *error)
{
    return device_state_check(&run->model->engine->device_state, status, error);
}

static opd_status begin_stage(struct run *run, const opd_tensor *inputs, opd_error *error)
{
    struct query query = run->query;
    struct context **link = run->last ? &run->last->next : &run->first;
    const struct plan *plan;

    query.inputs = inputs;
    opd_status status = model_plan(run->model, run->stage_count, &query, &plan, error);
    if (!status && run->options.strict) {
        status = plan_check_strict(plan, error);
    }
    status = status ? status : executor_begin(run->model->engine, plan, &run->options, link, error);
    if (!status) {
        run->last = *link;
        run->stage_count++;
    }
    plan_release(plan);
    return status;
}

opd_status run_begin(struct run *run, struct model *model, const struct query *query,
                     struct run_options options, opd_error *error)
{
    const struct device_state *state = &model->engine->device_state;

    *run = (struct run){.model = model, .query = *query, .options = options};
    if (state->lost) {
        return OPD_FAIL(error, OPD_WORKER_CRASHED, "the worker has lost its %s device",
                        state->device->name);
    }
    return check_device(run, begin_stage(run, query->inputs, error), error);
}

void run_end(struct run *run)
{
    for (struct context *stage = run->first, *next; stage; stage = next) {
        next = stage->next;
        executor_end(run->model->engine, stage);
    }
    *run = (struct run){0};
}

struct source {
    const opd_host *host;
    const opd_tensor *tensor;
};

static void copy_in(void *argument, const opd_tensor *to)
{
    const struct source *source = argument;

    move_tensor(source->host, to, source->tensor);
}

void run_gather(struct run *run, size_t input, const opd_tensor *from, int64_t first)
{
    executor_fill(run->last, input, first, from->shape[0], copy_in,
                  &(struct source){run->last->host, from});
}

void run_scatter(struct run *run, size_t output, const opd_tensor *to, const opd_tensor *from)
{
    struct context *context = run->last;
    int64_t start = context_clock(context);

    move_tensor(context->host, to, from);
    context->times[plan_scatter_index(context->plan, output)].time_ns +=
        context_clock(context) - start;
}

/* The next stage may get the same arena, so what it needs waits on the heap. */
static opd_status hand_over(struct run *run, opd_error *error)
{
    const struct graph *graph = &run->last->plan->graph;
    size_t count = graph->output_count;
    opd_tensor *carried = calloc(count + 1, sizeof *carried);
    opd_status status = carried ? OPD_OK : FAIL_NO_MEMORY(error);

    for (size_t i = 0; !status && i < count; i++) {
        opd_tensor output = executor_output(run->last, i);

        status = opd_tensor_init(&carried[i], NULL, graph->outputs[i]->base.dtype, output.rank,
                                 output.shape, output.format, error);
        carried[i].data = status ? NULL : memory_allocate(opd_tensor_bytes(&carried[i]));
        if (carried[i].data) {
            run_scatter(run, i, &carried[i], &output);
        } else if (!status) {
            status = FAIL_NO_MEMORY(error);
        }
    }
    engine_return_memory(run->model->engine, run->last);
    status = status ? status : begin_stage(run, carried, error);
    for (size_t i = 0; carried && i < count; i++) {
        if (!status) {
            run_gather(run, i, &carried[i], 0);
        }
        memory_free(carried[i].data);
    }
    free(carried);
    return status;
}

opd_status run_steps(struct run *run, opd_error *error)
{
    opd_status status = executor_run(run->last, error);

    while (!status && run->last->outcome == RUN_DONE &&
           run->stage_count < run->model->stage_count) {
        status = executor_finish(run->last, error);
        status = status ? status : hand_over(run, error);
        status = status ? status : executor_run(run->last, error);
    }
    return check_device(run, status, error);
}

opd_status run_finish(struct run *run, opd_error *error)
{
    return check_device(run, executor_finish(run->last, error), error);
}

bool run_can_overlap(const struct run *run)
{
    return run->model->stage_count == 1 && executor_can_overlap(run->last);
}
