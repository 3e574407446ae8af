#include "daemon/server/workers/candidates.h"

#include <inttypes.h>
#include <string.h>

#include "proto/util/text.h"

uint64_t placement_failed_workers(const struct served_model *model)
{
    return model->has_bad_files ? UINT64_MAX : model->placement.refused | model->placement.crashed;
}

bool placement_may_hold(const struct worker *worker, const struct served_model *model)
{
    return !model->settings.pipeline && worker_has_device(worker, model->settings.device) &&
           !(placement_failed_workers(model) & worker_bit(worker));
}

struct placement_candidates placement_candidates(const struct worker_pool *pool,
                                                 const struct served_model *model)
{
    struct placement_candidates candidates = {0};

    FOR_EACH_WORKER (worker, pool) {
        bool local = worker->kind != WORKER_REMOTE;
        uint64_t bit = worker_bit(worker);

        candidates.fit |= worker_has_device(worker, model->settings.device) ? bit : 0;
        candidates.possible |=
            worker_is_expected(worker) && placement_may_hold(worker, model) ? bit : 0;
        candidates.local |= local ? bit : 0;
        candidates.accelerated |= worker_has_accelerator(worker) ? bit : 0;
        candidates.near |= local && (worker->phase == WORKER_UP || worker_is_new(worker)) ? bit : 0;
    }
    return candidates;
}

bool placement_is_active(const struct served_model *model)
{
    return model->state != MODEL_FAILED || model->placement.cool_until_ns != 0;
}

/* Why nobody is left for a request. `absent` is a worker that would do if it could start. */
static opd_status explain(const struct served_model *model, const char *device,
                          const struct worker *absent, bool exists, opd_error *error)
{
    if (absent) {
        opd_error_set(error, OPD_UNAVAILABLE, "no worker ");
        if (device) {
            error_append(error, "with the device \"%s\" ", device);
        }
        error_append(error, "is able to start: %s", absent->start_error.message);
        return OPD_UNAVAILABLE;
    }
    if (!exists || !model) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "no worker has the device \"%s\"", device);
    }
    if (device && model->settings.device[0] && strcmp(device, model->settings.device) != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE,
                        "the settings of model \"%s\" put it on the device \"%s\", not \"%s\"",
                        model->name, model->settings.device, device);
    }
    opd_error_set(error, OPD_UNAVAILABLE, "model \"%s\" version %" PRId64 " failed to load",
                  model->name, model->version);
    if (device) {
        error_append(error, " on the device \"%s\"", device);
    }
    error_append(error, ": %s", model->error.message);
    return OPD_UNAVAILABLE;
}

opd_status placement_check(const struct worker_pool *pool, const struct served_model *model,
                           const char *device, opd_error *error)
{
    const struct worker *absent = NULL;
    bool exists = false;

    FOR_EACH_WORKER (worker, pool) {
        if (!worker_has_device(worker, device)) {
            continue;
        }
        exists = true;
        if (model && !placement_may_hold(worker, model)) {
            continue;
        }
        if (worker_is_expected(worker)) {
            return OPD_OK;
        }
        absent = absent ? absent : worker;
    }
    return explain(model, device, absent, exists, error);
}
