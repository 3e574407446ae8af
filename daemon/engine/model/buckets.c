#include "daemon/engine/model/buckets.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/engine/model/run.h"
#include "daemon/registry/thread_pool.h"

enum {
    /* Past this much working memory, more samples only push each other out of the host's caches. */
    GROUP_BYTES = 64 << 20,
    /* Past this much on its way to and from a device, a second run gains more by overlapping than
     * a longer one would. */
    STAGING_BYTES = 64 << 20,
    DEVICE_SHARE = 4, /* the rest of its memory is for weights and workspaces */
};

static size_t fitting(size_t budget, size_t per_sample)
{
    return budget / size_max(per_sample, 1);
}

int64_t longest_run(const struct engine *engine, const struct plan *single, int64_t max_batch)
{
    const struct footprint *bytes = &single->bytes;
    size_t most = fitting(size_min(GROUP_BYTES, engine->max_bytes / 2), bytes->host);

    if (single->uses_device) {
        size_t staged = size_add(bytes->inputs, bytes->outputs);

        most = size_min(fitting(engine->max_bytes / 2, size_add(bytes->host, staged)),
                        fitting(STAGING_BYTES, staged));
        most =
            size_min(most, fitting(engine->device_state.device->facts.memory_bytes / DEVICE_SHARE,
                                   bytes->device));
    }
    return (int64_t)size_max(size_min(most, (size_t)max_batch), 1);
}

/* 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, so that less than a third of a large run is padding. */
int64_t bucket_of(int64_t samples, int64_t longest)
{
    int64_t power = 1;

    while (power < samples) {
        power *= 2;
    }
    int64_t bucket = power > 8 && power / 4 * 3 >= samples ? power / 4 * 3 : power;
    return bucket < longest ? bucket : longest;
}

/* ---- At load ---- */

typedef opd_status visitor(struct model *model, const struct query *query, opd_error *error);

/* All plans are bound before any runs, so that the arena has its final size and place. */
static opd_status make_room(struct model *model, const struct query *query, opd_error *error)
{
    struct engine *engine = model->engine;
    const struct plan *plan;
    const struct program *program;
    opd_status status = model_plan(model, 0, query, &plan, error);

    status = status ? status : engine_check_size(engine, &plan->bytes, error);
    status = status ? status : plan_bind(plan, &program, error);
    status = status ? status : engine_check_size(engine, &program->bytes, error);
    status = status ? status : device_state_reserve(&engine->device_state, &program->bytes, error);
    plan_release(plan);
    return device_state_check(&engine->device_state, status, error);
}

/* A kernel may well refuse zeros, so only a failure before that counts, or the loss of the device.
 */
opd_status model_run_zeros(struct model *model, const struct query *query, opd_error *error)
{
    struct run run;
    struct run_options options = {.explores = true,
                                  .loop_deadline_ns = thread_pool_clock_ns() + TRIAL_LOOP_NS};
    opd_status status = run_begin(&run, model, query, options, error);

    if (!status && (!model->waking || model->policy.device || model->stage_count > 1)) {
        executor_fill_zeros(run.context);
        status = run_steps(&run, error);
        status = status ? status : run_finish(&run, error);
        status = model->engine->device_state.lost ? status : OPD_OK;
    }
    model->rounds |=
        run.log.rounded || (run.context && run.context->plan->precision != OPD_FLOAT32);
    run_end(&run);
    return status;
}

/* A bucket that fails here is left to fail the requests that need it. */
static opd_status visit_buckets(struct model *model, opd_tensor *inputs, bool preserves,
                                visitor *visit, opd_error *error)
{
    size_t count = model->graph.input_count;
    struct query query = {.inputs = inputs};
    const struct plan *single;

    query_preserve(&query, preserves ? count : 0);
    opd_status status = model_plan(model, 0, &query, &single, error);
    status = status ? status : visit(model, &query, error);
    if (status || !single->uses_device || !model->interface.batchable) {
        plan_release(single);
        return status;
    }
    int64_t longest = longest_run(model->engine, single, model->max_batch);
    for (int64_t samples = 1; !status && samples < longest;) {
        const struct plan *batch;

        samples = bucket_of(samples + 1, longest);
        model_resize_batch(model, inputs, samples);
        if (!model_plan(model, 0, &query, &batch, error) &&
            !plan_check_separable(batch, single, samples, error)) {
            status = visit(model, &query, error);
        }
        plan_release(batch);
        if (status && visit == make_room) {
            log_warning("a batch of %lld cannot be prepared: %s", (long long)samples,
                        error->message);
        }
    }
    plan_release(single);
    return model->engine->device_state.lost ? status : OPD_OK;
}

/* The ways in which clients mostly ask, each of which has its own plans. */
enum usage {
    USAGE_PREFERRED,
    USAGE_CONTIGUOUS,
    USAGE_PICTURE, /* inputs as preferred, but outputs contiguous: a file has no format to keep */
    USAGE_COUNT,
};

static bool needs_warming(const struct model *model, const opd_tensor *sample, enum usage usage)
{
    bool differs = false;
    bool pictures = false;

    for (size_t i = 0; i < model->graph.input_count; i++) {
        differs |= sample[i].format != OPD_CONTIGUOUS;
        pictures |= model->interface.inputs[i].preprocess != NULL;
    }
    return usage == USAGE_PREFERRED ||
           (model->policy.device && differs && (usage == USAGE_CONTIGUOUS || pictures));
}

static opd_status visit_formats(struct model *model, const opd_tensor *sample, visitor *visit,
                                opd_error *error)
{
    size_t count = model->graph.input_count;
    opd_tensor *inputs = calloc(count + 1, sizeof *inputs);
    opd_status status = inputs ? OPD_OK : FAIL_NO_MEMORY(error);

    for (enum usage usage = 0; !status && usage < USAGE_COUNT; usage++) {
        if (!needs_warming(model, sample, usage)) {
            continue;
        }
        for (size_t i = 0; i < count; i++) {
            inputs[i] = sample[i];
            if (usage == USAGE_CONTIGUOUS) {
                tensor_set_format(&inputs[i], OPD_CONTIGUOUS);
            }
        }
        if (model->interface.batchable) {
            model_resize_batch(model, inputs, 1);
        }
        status = visit_buckets(model, inputs, usage != USAGE_PICTURE, visit, error);
    }
    free(inputs);
    return status;
}

opd_status model_warm(struct model *model, const opd_tensor *sample, opd_error *error)
{
    opd_status status =
        model->policy.device ? visit_formats(model, sample, make_room, error) : OPD_OK;

    return status ? status : visit_formats(model, sample, model_run_zeros, error);
}
