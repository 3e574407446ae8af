#include "daemon/server/models/pipeline_review.h"

#include <assert.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/server/models/pipeline_interface.h"

/* The versions that a pipeline's steps would run now. */
struct members {
    const struct interface *interfaces[PIPELINE_MAX_STEPS];
    const struct triton_ports *declared[PIPELINE_MAX_STEPS];
    uint64_t stamp;
    bool loading;
    bool resident;
};

static opd_status check_nesting(const struct models *models, const struct served_model *model,
                                opd_error *error)
{
    struct named_pipeline first = {model->name, model->version, model->settings.pipeline, false};
    struct named_pipeline *all = NULL;
    struct pool pool = {0};
    size_t count = 0;
    bool listed = POOL_APPEND(&pool, all, count, first);

    FOR_EACH_IN_TAILQ (other, &models->all, link) {
        struct named_pipeline one = {other->name, other->version, other->settings.pipeline, false};

        listed = listed && (!one.pipeline || POOL_APPEND(&pool, all, count, one));
    }
    opd_status status = listed ? pipeline_check_nesting(all, count, error) : FAIL_NO_MEMORY(error);
    pool_fini(&pool);
    return status;
}

/* The version that a request would be told about, or NULL. */
static const struct served_model *find_member(const struct models *models,
                                              const struct pipeline_step *step)
{
    const struct served_model *highest = models_get(models, step->model, step->version);
    const struct served_model *loading = NULL;

    FOR_EACH_VERSION (model, step->version == 0 ? highest : NULL) {
        if (model->state == MODEL_READY) {
            return model;
        }
        loading = !loading && model->state == MODEL_LOADING ? model : loading;
    }
    return loading ? loading : highest;
}

/* A member that only cools down fails each request, and not the pipeline. */
static opd_status add_member(const struct models *models, struct served_model *model, size_t index,
                             struct members *members, opd_error *error)
{
    const struct pipeline_step *step = &model->settings.pipeline->steps[index];
    const struct served_model *member = find_member(models, step);

    if (!member || (member->state == MODEL_FAILED && !member->placement.cool_until_ns)) {
        /* Readiness is then for the member to decide, unless its name was wrong from the start. */
        model->at_start &= !member && !unloaded_has(&models->unloaded, step->model, step->version);
        opd_status refusal =
            models_find(models, step->model, step->version, &(struct served_model *){0}, error);
        assert(refusal); /* no version is ready */
        return refusal;
    }
    const struct pipeline *inner = member->settings.pipeline;
    if (inner && !(inner->is_ensemble && model->settings.pipeline->is_ensemble)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "\"%s\" is a pipeline, and only ensembles can contain each other",
                        step->model);
    }
    members->interfaces[index] = &member->interface;
    members->declared[index] = settings_declared_ports(&member->settings);
    members->stamp = (members->stamp ^ (uint64_t)member->queue.model_id ^ member->members.stamp) *
                     UINT64_C(0x9e3779b97f4a7c15);
    members->loading |= member->state == MODEL_LOADING;
    members->resident &= model_is_resident(member);
    return OPD_OK;
}

static opd_status find_members(const struct models *models, struct served_model *model,
                               struct members *members, opd_error *error)
{
    const struct pipeline *pipeline = model->settings.pipeline;

    *members = (struct members){.resident = true};
    opd_status status = check_nesting(models, model, error);
    for (size_t i = 0; !status && i < pipeline->step_count; i++) {
        status = add_member(models, model, i, members, error);
        if (status) {
            (void)pipeline_blame(pipeline, &pipeline->steps[i], error);
        }
    }
    return status;
}

/* An ensemble sees its members as their config.pbtxt reshapes them. */
static opd_status declare_members(struct served_model *model, struct members *members,
                                  struct pool *pool, opd_error *error)
{
    const struct pipeline *pipeline = model->settings.pipeline;

    for (size_t i = 0; pipeline->is_ensemble && i < pipeline->step_count; i++) {
        if (!members->declared[i]->has_reshape) {
            continue;
        }
        model->members.reshapes = true;
        members->interfaces[i] =
            triton_ports_interface(members->declared[i], members->interfaces[i], pool);
        if (!members->interfaces[i]) {
            return FAIL_NO_MEMORY(error);
        }
    }
    return OPD_OK;
}

static opd_status fit(struct served_model *model, struct members *members, opd_error *error)
{
    struct interface interface;

    if (model->state == MODEL_READY && model->members.stamp == members->stamp) {
        return OPD_OK;
    }
    msgpack_zone *zone = msgpack_zone_new(1024);
    if (!zone) {
        return FAIL_NO_MEMORY(error);
    }
    struct pool pool = {0};
    bool failed =
        declare_members(model, members, &pool, error) ||
        pipeline_interface(&model->settings, members->interfaces, zone, &interface, error);
    pool_fini(&pool);
    if (failed) {
        msgpack_zone_free(zone);
        return error->status;
    }
    msgpack_zone_free(model->zone);
    model->zone = zone;
    model->interface = interface;
    model->members.stamp = members->stamp;
    return OPD_OK;
}

/* Returns whether it has changed in a way that a pipeline around it would see. */
static bool review(struct models *models, struct served_model *model)
{
    enum model_state state = model->state;
    struct model_members before = model->members;
    struct members members;
    opd_error error;

    if (find_members(models, model, &members, &error) ||
        (!members.loading && fit(model, &members, &error))) {
        if (state != MODEL_FAILED) {
            model_fail(model, &error);
        }
        model->error = error;
        model->at_start &= !model->has_served; /* it is a member that has changed */
    } else if (members.loading) {
        model->state = MODEL_LOADING;
    } else if (state != MODEL_READY) {
        models_publish(models, model);
    }
    model->members.resident = model->state == MODEL_READY && members.resident;
    return model->state != state || model->members.stamp != before.stamp ||
           model->members.resident != before.resident;
}

static void verify(struct served_model *model, struct folder_watch *watch)
{
    opd_error error;

    model->members.verified = true;
    if (reconcile_verify(model, watch, &error)) {
        model->has_bad_files = true;
        model->read_again = true;
        model_fail(model, &error);
        watch_wake(watch);
    }
}

/* Each round settles one more level of pipelines within pipelines. */
void pipelines_review(struct models *models, struct folder_watch *watch)
{
    for (bool changed = true; changed;) {
        changed = false;
        FOR_EACH_IN_TAILQ (model, &models->alive, alive_link) {
            if (!model->settings.pipeline || model->retired) {
                continue;
            }
            if (!model->members.verified && !model->has_bad_files) {
                verify(model, watch);
            }
            changed |= !model->has_bad_files && review(models, model);
        }
    }
}
