#include "daemon/engine/run.h"

#include <opd/tensor.h>
#include <stdlib.h>

#include "daemon/base/clock.h"
#include "daemon/base/memory.h"
#include "daemon/engine/move.h"
#include "daemon/engine/plan/explain.h"
#include "proto/text.h"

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

static const struct plan *current(const struct run *run)
{
    return &run->stages[run->stage_count - 1]->plan;
}

static opd_status blame(const struct run *run, opd_status status, opd_error *error)
{
    return offload_blame(&run->model->engine->offload, status, error);
}

static opd_status enter_stage(struct run *run, const opd_tensor *inputs, opd_error *error)
{
    struct engine *engine = run->model->engine;
    struct query query = run->query;
    struct entry *entry;

    query.inputs = inputs;
    query_for_stage(&query, run->model, run->stage_count);
    execution_end(&run->execution);
    opd_status status = model_plan(run->model, run->stage_count, &query, &entry, error);
    if (!status && run->options.strict) {
        status = plan_check_strict(&entry->plan, error);
    }
    status = status ? status : engine_check_size(engine, &entry->plan.bytes, error);
    status = status ? status : entry_bind(entry, error);
    status = status ? status : execution_begin(&run->execution, &entry->program, error);
    if (!status) {
        run->stages[run->stage_count++] = entry;
    }
    return status;
}

opd_status run_begin(struct run *run, struct model *model, const struct query *query,
                     struct run_options options, opd_error *error)
{
    const struct offload *offload = &model->engine->offload;

    *run = (struct run){
        .model = model,
        .query = *query,
        .options = options,
        .execution = {.engine = model->engine,
                      .samples = options.samples,
                      .timed = options.timed,
                      .aside = options.aside},
    };
    if (offload->lost) {
        return OPD_FAIL(error, OPD_WORKER_CRASHED, "the worker has lost its %s device",
                        offload->device->name);
    }
    run->stages = calloc(model->stage_count, sizeof *run->stages);
    return run->stages ? blame(run, enter_stage(run, query->inputs, error), error)
                       : FAIL_NO_MEMORY(error);
}

void run_end(struct run *run)
{
    execution_end(&run->execution);
    free(run->stages);
    *run = (struct run){0};
}

struct source {
    const opd_host *host;
    const opd_tensor *tensor;
};

static void copy_in(void *context, const opd_tensor *to)
{
    const struct source *source = context;

    move_tensor(source->host, to, source->tensor);
}

void run_gather(struct run *run, size_t input, const opd_tensor *from, int64_t first)
{
    run_fill(run, input, first, from->shape[0], copy_in,
             &(struct source){run->model->engine->host, from});
}

void run_fill(struct run *run, size_t input, int64_t first, int64_t count, filler *fill,
              void *context)
{
    execution_fill(&run->execution, input, first, count, fill, context);
}

opd_tensor run_output(const struct run *run, size_t output)
{
    return execution_output(&run->execution, output);
}

void run_scatter(struct run *run, size_t output, const opd_tensor *to, const opd_tensor *from)
{
    int64_t start = clock_ns();

    move_tensor(run->model->engine->host, to, from);
    plan_scatter(current(run), output)->time_ns += clock_ns() - start;
}

/* The next stage uses the same arena, so what it needs waits on the heap. */
static opd_status hand_over(struct run *run, opd_error *error)
{
    const struct graph *graph = &current(run)->graph;
    size_t count = graph->output_count;
    opd_tensor *carried = calloc(count + 1, sizeof *carried);
    opd_status status = carried ? OPD_OK : FAIL_NO_MEMORY(error);

    for (size_t i = 0; !status && i < count; i++) {
        opd_tensor output = run_output(run, i);

        status = opd_tensor_init(&carried[i], NULL, graph->outputs[i]->base.dtype, output.rank,
                                 output.shape, output.format, error);
        carried[i].data = status ? NULL : memory_allocate(opd_tensor_bytes(&carried[i]));
        if (carried[i].data) {
            run_scatter(run, i, &carried[i], &output);
        } else if (!status) {
            status = FAIL_NO_MEMORY(error);
        }
    }
    status = status ? status : enter_stage(run, carried, error);
    for (size_t i = 0; carried && i < count; i++) {
        if (!status) {
            run_gather(run, i, &carried[i], 0);
        }
        memory_free(carried[i].data);
    }
    free(carried);
    return status;
}

opd_status run_start(struct run *run, opd_error *error)
{
    opd_status status = execution_start(&run->execution, error);

    while (!status && run->stage_count < run->model->stage_count) {
        status = execution_finish(&run->execution, error);
        status = status ? status : hand_over(run, error);
        status = status ? status : execution_start(&run->execution, error);
    }
    return blame(run, status, error);
}

opd_status run_finish(struct run *run, opd_error *error)
{
    return blame(run, execution_finish(&run->execution, error), error);
}

bool run_can_overlap(const struct run *run)
{
    return run->model->stage_count == 1 && execution_can_overlap(&run->execution);
}
