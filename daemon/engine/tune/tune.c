#include "daemon/engine/tune/tune.h"

#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/memory.h"
#include "daemon/engine/model/alternatives.h"
#include "daemon/engine/runtime/executor.h"

enum {
    LEAST_RUNS = 5,
    MOST_RUNS = 200,
    ENOUGH_NS = 1000000000,
    MAX_THOUSANDTHS = 960, /* a smaller gain may be noise */
};

/* The planner's own plan and the one with alternatives have the same steps. They take turns, so
 * that a machine whose speed drifts treats both alike. */
struct side {
    const struct plan *plan;
    int64_t *least_ns; /* by step */
};

/* The steps that have one label. */
struct kind {
    struct label label;
    const struct step *own;
    const struct step *alternative;
    int64_t steps;
    int64_t ns[2];
    struct kind *next;
};

static opd_status side_init(struct side *side, struct model *model, const struct query *query,
                            struct plan_hook hook, struct pool *pool, opd_error *error)
{
    opd_status status = model_plan_uncached(model, query, hook, &side->plan, error);

    if (status) {
        return status;
    }
    side->least_ns = pool_allocate(pool, side->plan->step_count, sizeof *side->least_ns);
    return side->least_ns ? OPD_OK : FAIL_NO_MEMORY(error);
}

static opd_status side_run(struct side *side, struct engine *engine, bool first, opd_error *error)
{
    const struct run_options options = {.timed = true};
    struct context *context;
    opd_status status = executor_begin(engine, side->plan, &options, &context, error);

    if (status) {
        return status;
    }
    executor_fill_zeros(context);
    status = executor_run(context, error);
    if (!status && context->outcome == RUN_CANCELLED) {
        status = OPD_FAIL(error, OPD_UNAVAILABLE, "the job was cancelled");
    }
    status = status ? status : executor_finish(context, error);
    for (size_t i = 0; !status && i < side->plan->step_count; i++) {
        int64_t time = context->times[i].time_ns;

        side->least_ns[i] = first || time < side->least_ns[i] ? time : side->least_ns[i];
    }
    executor_end(engine, context);
    return status;
}

static opd_status time_both(struct engine *engine, struct side sides[2], opd_error *error)
{
    int64_t start = clock_ns();
    opd_status status = OPD_OK;

    for (int run = 0;
         !status && run < MOST_RUNS && (run < LEAST_RUNS || clock_ns() - start < ENOUGH_NS);
         run++) {
        status = side_run(&sides[0], engine, run == 0, error);
        status = status ? status : side_run(&sides[1], engine, run == 0, error);
    }
    return status;
}

static bool group_steps(const struct side sides[2], struct pool *pool, struct kind **kinds)
{
    struct map by_label = {0};
    bool fine = true;

    for (size_t i = 0; fine && i < sides[0].plan->step_count; i++) {
        struct kind fresh = {.own = sides[0].plan->steps[i],
                             .alternative = sides[1].plan->steps[i]};

        if (fresh.own->action != ACTION_KERNEL) {
            continue;
        }
        fresh.label = step_label(fresh.own);
        struct kind *kind = map_find(&by_label, fresh.label.text, strlen(fresh.label.text));
        if (!kind) {
            kind = *kinds = pool_copy(pool, &fresh, 1, sizeof fresh);
            fine = kind && map_put(&by_label, kind->label.text, strlen(kind->label.text), kind);
            kinds = fine ? &kind->next : kinds;
        }
        if (fine && kind->alternative->candidate.kernel == fresh.alternative->candidate.kernel) {
            kind->steps++;
            kind->ns[0] += sides[0].least_ns[i];
            kind->ns[1] += sides[1].least_ns[i];
        }
    }
    map_fini(&by_label);
    return fine;
}

static opd_status record_faster(struct tuning *tuning, const struct kind *kind, size_t round,
                                opd_error *error)
{
    const char *label = kind->label.text;
    const struct kernel *own = kind->own->candidate.kernel;
    const struct kernel *other = kind->alternative->candidate.kernel;
    int64_t thousandths = kind->ns[0] > 0 ? kind->ns[1] * 1000 / kind->ns[0] : 1000;

    if ((round == 0 || !tuning_find(tuning, label)) &&
        tuning_set(tuning, label, kernel_label(own).text, 1000, error)) {
        return error->status;
    }
    bool faster = other != own && thousandths <= MAX_THOUSANDTHS &&
                  thousandths < tuning_find(tuning, label)->thousandths;
    return faster ? tuning_set(tuning, label, kernel_label(other).text, (int)thousandths, error)
                  : OPD_OK;
}

static void pack_kind(const struct tuning *tuning, const struct kind *kind, struct pack *pack)
{
    const struct tuning_record *record = tuning_find(tuning, kind->label.text);
    const opd_value *output = &kind->own->outputs->slot->value->base;

    pack_map(pack, NULL);
    pack_string(pack, "op", kind->own->node->base.op);
    pack_string(pack, "node", kind->own->node->base.name);
    pack_ints(pack, "shape", (size_t)output->rank, output->shape);
    pack_int(pack, "count", kind->steps);
    pack_string(pack, "planned", kernel_label(kind->own->candidate.kernel).text);
    pack_double(pack, "planned_us", (double)kind->ns[0] / 1e3);
    pack_string(pack, "tuned", record->kernel);
    pack_double(pack, "tuned_us", (double)kind->ns[0] * record->thousandths / 1e6);
    pack_end(pack);
}

static opd_status conclude(struct model *model, const struct kind *kinds,
                           const struct kernel_choice *round, struct pack *pack, opd_error *error)
{
    for (const struct kind *kind = kinds; kind; kind = kind->next) {
        if (record_faster(&model->tuning, kind, round->index, error)) {
            return error->status;
        }
    }
    pack_int(pack, "rounds", (int64_t)round->count);
    pack_string(pack, "file", model->tuning.path);
    pack_array(pack, "steps");
    for (const struct kind *kind = kinds; kind; kind = kind->next) {
        pack_kind(&model->tuning, kind, pack);
    }
    pack_end(pack);
    return tuning_save(&model->tuning, model->engine->registry, error);
}

opd_status tune_round(struct model *model, const struct query *query, size_t index,
                      struct pack *pack, opd_error *error)
{
    struct kernel_choice round = {.index = index, .count = 1};
    struct plan_hook hooks[2] = {{0}, {use_alternatives, &round}};
    struct side sides[2] = {0};
    struct pool pool = {0};
    struct kind *kinds = NULL;
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < 2; i++) {
        status = side_init(&sides[i], model, query, hooks[i], &pool, error);
    }
    if (!status && index >= round.count) {
        status = OPD_FAIL(error, OPD_INVALID_ARGUMENT, "round: expected 1 to %zu, got %zu",
                          round.count, index + 1);
    }
    status = status ? status : time_both(model->engine, sides, error);
    if (!status && !group_steps(sides, &pool, &kinds)) {
        status = FAIL_NO_MEMORY(error);
    }
    if (!status) {
        (void)pthread_mutex_lock(&model->plans.lock);
        status = conclude(model, kinds, &round, pack, error);
        model_reload_tuning(model);
        (void)pthread_mutex_unlock(&model->plans.lock);
    }
    plan_release(sides[0].plan);
    plan_release(sides[1].plan);
    pool_fini(&pool);
    return device_state_check(&model->engine->device_state, status, error);
}
