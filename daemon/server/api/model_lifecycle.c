#include "daemon/server/api/model_lifecycle.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/server/core/list.h"
#include "daemon/server/models/folder_warnings.h"
#include "daemon/server/models/pipeline_review.h"
#include "proto/util/text.h"

static bool is_meant(const struct request *request, int64_t version)
{
    return version > 0 && (request->version == 0 || request->version == version);
}

static bool is_found(const struct request *request, struct listing_versions found)
{
    bool any = false;

    for (size_t i = 0; i < found.count; i++) {
        any |= is_meant(request, found.entries[i].version);
    }
    return any;
}

/* A request's name is only ever compared with those in a listing, and never becomes a path. */
static opd_status not_in_folder(const struct request *request, opd_error *error)
{
    opd_error_set(error, OPD_NOT_FOUND, "the models folder has no ");
    if (request->version != 0) {
        error_append(error, "version %" PRId64 " of ", request->version);
    }
    error_append(error,
                 "model \"%s\"; a model is NAME.onnx or NAME/VERSION/model.onnx, if no "
                 "version_policy rules it out",
                 request->model);
    return OPD_NOT_FOUND;
}

static opd_status read_versions(struct models *models, const struct request *request,
                                const struct listing *listing, opd_error *error)
{
    struct listing_versions found = listing_find(listing, request->model);
    bool was_unloaded = unloaded_has_name(&models->unloaded, request->model);

    if (!is_found(request, found)) {
        return not_in_folder(request, error);
    }
    if (unloaded_remove(&models->unloaded, request->model, request->version, error)) {
        return error->status;
    }
    reconcile_removed(models, request->model, found);
    for (size_t i = 0; i < found.count; i++) {
        if (is_meant(request, found.entries[i].version) &&
            reconcile_load(models, listing, &found.entries[i], error)) {
            return error->status;
        }
    }
    return was_unloaded ? unloaded_save(&models->unloaded, error) : OPD_OK;
}

/* Loads those members of a pipeline that are in the folder, and of which nothing is loaded. The
 * pipeline itself tells of any that fail. */
/* NOLINTNEXTLINE(misc-no-recursion): each call lists one more model */
static void read_members(struct models *models, const struct request *request,
                         const struct listing *listing)
{
    FOR_EACH_VERSION (model, models_get(models, request->model, 0)) {
        const struct pipeline *pipeline = model_newest(model)->settings.pipeline;
        size_t count = pipeline && is_meant(request, model->version) ? pipeline->step_count : 0;

        for (size_t i = 0; i < count; i++) {
            struct request member = {.model = pipeline->steps[i].model,
                                     .version = pipeline->steps[i].version};
            opd_error ignored;

            if (!models_get(models, member.model, member.version) &&
                strcmp(member.model, request->model) != 0 &&
                read_versions(models, &member, listing, &ignored) == OPD_OK) {
                read_members(models, &member, listing);
            }
        }
    }
}

static opd_status begin_load(struct reconciler *reconciler, const struct request *request,
                             struct listing *listing, opd_error *error)
{
    if (listing->error.status != OPD_OK) {
        *error = listing->error;
        return error->status;
    }
    opd_status status = read_versions(reconciler->models, request, listing, error);
    if (status == OPD_OK) {
        read_members(reconciler->models, request, listing);
    }
    warnings_log(reconciler, listing, request->model);
    return status;
}

static opd_status begin_unload(struct models *models, const struct request *request,
                               const struct listing *listing, opd_error *error)
{
    const char *name = request->model;
    struct listing_versions found = listing_find(listing, name);

    if (!models_get(models, name, request->version) && !is_found(request, found)) {
        return not_in_folder(request, error);
    }
    if (unloaded_add(&models->unloaded, name, request->version, found, error)) {
        return error->status;
    }
    for (struct served_model *model = models_get(models, name, request->version); model;
         model = models_get(models, name, request->version)) {
        log_info("unloading model \"%s\" version %" PRId64, name, model->version);
        models_retire(models, model);
    }
    return unloaded_save(&models->unloaded, error);
}

static void begin_calls(struct lifecycle *lifecycle, const struct folder_scan *scan)
{
    struct models *models = lifecycle->models;
    opd_error error;

    FOR_EACH_IN_TAILQ (entry, &lifecycle->awaiting_scan.entries, link) {
        const struct request *request = entry->request;

        if (entry->arrived_ns > scan->started_ns) {
            continue;
        }
        opd_status status = request->method == METHOD_LOAD
                                ? begin_load(&lifecycle->reconciler, request, scan->listing, &error)
                                : begin_unload(models, request, scan->listing, &error);
        if (status == OPD_OK) {
            queue_remove(entry);
            queue_add(&lifecycle->underway, entry);
            models->changed = true;
        } else {
            call_fail(call_of(entry), &error);
        }
    }
}

/* For --explicit-load. A name that the folder lacks is passed over. */
static void load_unless_in(struct models *models, const struct listing *listing, const char *name,
                           int64_t version)
{
    struct request request = {.model = name, .version = version};
    opd_error error;

    if (!models_get(models, name, version) && read_versions(models, &request, listing, &error) &&
        error.status != OPD_NOT_FOUND) {
        log_error("%s", error.message);
    }
}

/* A new pipeline brings the models of its steps. Those join the list's end, and bring theirs. */
static void load_members(struct models *models, const struct listing *listing)
{
    for (struct served_model *model = TAILQ_FIRST(&models->alive); model;
         model = TAILQ_NEXT(model, alive_link)) {
        const struct pipeline *pipeline = model->members.verified ? NULL : model->settings.pipeline;

        for (size_t i = 0; pipeline && i < pipeline->step_count; i++) {
            load_unless_in(models, listing, pipeline->steps[i].model, pipeline->steps[i].version);
        }
    }
}

static opd_status load_listed(struct models *models, const struct listing *listing,
                              opd_error *error)
{
    const struct strings *names = &models->config->load_models;

    for (size_t i = 0; i < names->count; i++) {
        bool is_all = strcmp(names->items[i], "*") == 0;

        for (size_t entry = 0; is_all && entry < listing->count; entry++) {
            load_unless_in(models, listing, listing->entries[entry].name, 0);
        }
        if (!is_all &&
            read_versions(models, &(struct request){.model = names->items[i]}, listing, error)) {
            return config_error_at(models->config, &names->items[i], "load-model", error);
        }
    }
    load_members(models, listing);
    return OPD_OK;
}

/* Has the listing look at every file that a model was read from. */
static void track_files(struct folder_watch *watch, struct listing *listing)
{
    FOR_EACH_IN_TAILQ (model, &((struct lifecycle *)watch)->models->all, link) {
        for (const struct dependency *file = model_newest(model)->dependencies.first; file;
             file = file->next) {
            listing_track(listing, file->path);
        }
    }
}

/* Whether a request for a scan that was made at `*made_ns` is met by this scan, which ends it. */
static bool meets(const struct folder_scan *scan, int64_t *made_ns)
{
    bool met = *made_ns != 0 && *made_ns <= scan->started_ns;

    *made_ns = met ? 0 : *made_ns;
    return met;
}

static bool on_scan(struct folder_watch *watch, const struct folder_scan *scan)
{
    struct lifecycle *lifecycle = (struct lifecycle *)watch;
    struct reconciler *reconciler = &lifecycle->reconciler;
    bool rescan = meets(scan, &lifecycle->rescan_ns);
    bool retry = meets(scan, &lifecycle->retry_ns);

    if (rescan && scan->listing->error.status != OPD_OK && scan->before->error.status != OPD_OK) {
        log_error("%s; the models stay as they are", scan->listing->error.message);
    }
    begin_calls(lifecycle, scan);
    bool settled = reconcile(reconciler, scan,
                             retry    ? RECONCILE_RETRY
                             : rescan ? RECONCILE_NOW
                                      : RECONCILE_SETTLED);
    if (lifecycle->models->unloaded.by_default) {
        load_members(lifecycle->models, scan->listing);
    }
    if (rescan) {
        warnings_log(reconciler, scan->listing, NULL);
    }
    bool told = warnings_log_news(reconciler, scan);
    /* A model that was just added has files that this scan did not know of. */
    return settled && (told || !watch->follows) && !reconciler->models->changed;
}

void lifecycle_check_files(struct lifecycle *lifecycle, struct served_model *model)
{
    const struct state_folder *state = lifecycle->state;
    bool is_new =
        !model->placement.has_snapshot && state_has_snapshot(state, model->queue.model_id);
    const struct dependency *known = model->dependencies.first;
    char snapshot[PATH_MAX];
    opd_error error;

    model->placement.has_snapshot |= is_new;
    state_snapshot_path(state, model->queue.model_id, snapshot);
    opd_status status = depfile_take(snapshot, &model->dependencies, &error);
    if (is_new && (status || reconcile_verify(model, &lifecycle->watch, &error))) {
        model->has_bad_files = true;
        model->read_again = true;
        model->error = error;
    }
    if (model->read_again || model->dependencies.first != known) {
        watch_wake(&lifecycle->watch);
    }
}

/* A version whose file has gone serves on until the versions that are there can take over. */
static bool is_still_needed(const struct models *models, const struct served_model *gone)
{
    bool others = false;
    bool ready = false;

    FOR_EACH_VERSION (model, models_get(models, gone->name, 0)) {
        if (!model->gone && model->state == MODEL_LOADING) {
            return gone->state == MODEL_READY;
        }
        others |= !model->gone;
        ready |= !model->gone && model->state == MODEL_READY;
    }
    return others && !ready && gone->state == MODEL_READY;
}

static void retire_gone(struct models *models)
{
    FOR_EACH_IN_TAILQ (model, &models->all, link) {
        if (model->gone && !is_still_needed(models, model)) {
            log_info("unloading model \"%s\" version %" PRId64 ", whose file is gone", model->name,
                     model->version);
            models_retire(models, model);
        }
    }
}

static void succeed(struct rpc_call *call, const struct models *models)
{
    struct pack pack;

    pack_init(&pack);
    pack_success(&pack);
    pack_array(&pack, "models");
    FOR_EACH_VERSION (model, models_get(models, call->request.model, 0)) {
        pack_map(&pack, NULL);
        model_pack(model, &pack);
        pack_end(&pack);
    }
    pack_end(&pack);
    pack_end(&pack);
    call_succeed(call, &pack);
}

/* The highest version that was asked for decides, since it is the one that would take traffic. */
static void finish_load(struct rpc_call *call, const struct models *models)
{
    const struct served_model *highest = NULL;
    opd_error error;

    FOR_EACH_VERSION (model, models_get(models, call->request.model, 0)) {
        if (model->gone || !is_meant(&call->request, model->version)) {
            continue;
        }
        if (model_newest(model)->state == MODEL_LOADING) {
            return;
        }
        highest = highest ? highest : model_newest(model);
    }
    if (highest && highest->state == MODEL_READY) {
        succeed(call, models);
        return;
    }
    if (highest) {
        (void)model_refusal(highest, &error);
    } else {
        opd_error_set(&error, OPD_UNAVAILABLE,
                      "model \"%s\" was unloaded or removed while it loaded", call->request.model);
    }
    call_fail(call, &error);
}

static void finish_unload(struct rpc_call *call, const struct models *models)
{
    FOR_EACH_IN_TAILQ (model, &models->alive, alive_link) {
        if (model->retired && is_meant(&call->request, model->version) &&
            strcmp(model->name, call->request.model) == 0) {
            return;
        }
    }
    succeed(call, models);
}

void lifecycle_tend(struct lifecycle *lifecycle)
{
    struct models *models = lifecycle->models;

    pipelines_review(models, &lifecycle->watch);
    retire_gone(models);
    FOR_EACH_IN_TAILQ (entry, &lifecycle->underway.entries, link) {
        if (entry->request->method == METHOD_LOAD) {
            finish_load(call_of(entry), models);
        } else {
            finish_unload(call_of(entry), models);
        }
    }
}

static opd_status admit(const struct lifecycle *lifecycle, opd_error *error)
{
    const struct scheduler *scheduler = lifecycle->models->scheduler;
    size_t waiting = lifecycle->awaiting_scan.length + lifecycle->underway.length;

    if (scheduler->phase >= PHASE_DRAINING) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the daemon is stopping");
    }
    if (!scheduler->config->models) {
        return OPD_FAIL(error, OPD_NOT_FOUND, "opd was started without --models");
    }
    if (waiting >= scheduler->config->max_queue) {
        return OPD_FAIL(error, OPD_OVERLOADED,
                        "%zu loads and unloads are under way (--max-queue); retry later", waiting);
    }
    return OPD_OK;
}

void lifecycle_serve(struct lifecycle *lifecycle, struct rpc_call *call)
{
    opd_error error;

    if (admit(lifecycle, &error) != OPD_OK) {
        call_fail(call, &error);
        return;
    }
    queue_add(&lifecycle->awaiting_scan, &call->entry);
    watch_demand(&lifecycle->watch);
}

void lifecycle_rescan(struct lifecycle *lifecycle, bool retry)
{
    if (lifecycle->models->config->models) {
        *(retry ? &lifecycle->retry_ns : &lifecycle->rescan_ns) = clock_ns();
        watch_demand(&lifecycle->watch);
    }
}

static void log_unloaded(void *unused, const char *name, int64_t version)
{
    (void)unused;
    if (version == 0) {
        log_info("model \"%s\" was unloaded, and stays out until the next load", name);
    } else {
        log_info("model \"%s\" version %" PRId64 " was unloaded, and stays out until the next load",
                 name, version);
    }
}

opd_status lifecycle_start(struct lifecycle *lifecycle, struct models *models,
                           const struct state_folder *state, opd_error *error)
{
    const struct config *config = models->config;
    const struct listing *listing = &lifecycle->watch.last;

    *lifecycle = (struct lifecycle){.models = models,
                                    .state = state,
                                    .reconciler.models = models,
                                    .rescan_ns = config->models ? 1 : 0};
    batcher_init(&lifecycle->batcher);
    queue_init(&lifecycle->awaiting_scan, &lifecycle->batcher);
    queue_init(&lifecycle->underway, &lifecycle->batcher);
    if (!config->models) {
        return OPD_OK;
    }
    models->unloaded.by_default = config->explicit_load || config->load_models.count > 0;
    if (!models->unloaded.by_default &&
        unloaded_read(&models->unloaded, state->folder, config->models, error)) {
        return error->status;
    }
    unloaded_each(&models->unloaded, log_unloaded, NULL);
    lifecycle->watch = (struct folder_watch){.folder = config->models,
                                             .follows = config->watch,
                                             .prepare = track_files,
                                             .report = on_scan};
    watch_start(&lifecycle->watch, models->scheduler->loop);
    if (listing->error.status == OPD_OK && load_listed(models, listing, error)) {
        return error->status;
    }
    FOR_EACH_IN_TAILQ (model, &models->all, link) {
        const struct listing_entry *entry =
            versions_find(listing_find(listing, model->name), model->version);

        model->at_start =
            !entry->is_foreign && !(entry->is_pipeline && model->error.status == OPD_UNSUPPORTED);
    }
    *error = listing->error;
    if (error->status == OPD_OK && listing->count == 0) {
        log_warning("%s holds no NAME.onnx and no NAME/VERSION/model.onnx", config->models);
    }
    return error->status;
}

void lifecycle_fini(struct lifecycle *lifecycle)
{
    watch_fini(&lifecycle->watch);
    reconciler_fini(&lifecycle->reconciler);
}
