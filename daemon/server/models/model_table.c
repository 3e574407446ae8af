#include "daemon/server/models/model_table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/core/list.h"
#include "proto/util/text.h"

void models_init(struct models *models, struct scheduler *scheduler)
{
    *models = (struct models){.config = scheduler->config, .scheduler = scheduler};
    TAILQ_INIT(&models->all);
    TAILQ_INIT(&models->alive);
    batcher_init(&models->pipelines);
}

static void model_free(struct served_model *model)
{
    counters_close(model->queue.counters);
    settings_fini(&model->settings);
    dependencies_fini(&model->dependencies);
    msgpack_zone_free(model->zone);
    free(model->name);
    free(model->path);
    free(model->root);
    free(model);
}

void models_fini(struct models *models)
{
    FOR_EACH_IN_TAILQ (model, &models->alive, alive_link) {
        model_free(model);
    }
    unloaded_fini(&models->unloaded);
}

void model_note_request(struct models *models, struct served_model *model, int64_t now_ns)
{
    model->residency.used_ns = now_ns;
    models->changed |= !model->residency.admitted && model->residency.hosts;
}

void model_fail(struct served_model *model, const opd_error *cause)
{
    log_error("model \"%s\" version %" PRId64 " failed: %s", model->name, model->version,
              cause->message);
    model->queue.counters->failed_loads += model->placement.cool_until_ns == 0;
    model->state = MODEL_FAILED;
    model->error = *cause;
}

struct served_model *model_next_version(const struct served_model *model)
{
    struct served_model *next = TAILQ_NEXT(model, link);

    return next && strcmp(next->name, model->name) == 0 ? next : NULL;
}

struct served_model *models_get(const struct models *models, const char *name, int64_t version)
{
    struct served_model *model = TAILQ_FIRST(&models->all);

    while (model && strcmp(model->name, name) != 0) {
        model = TAILQ_NEXT(model, link);
    }
    while (model && version != 0 && model->version != version) {
        model = model_next_version(model);
    }
    return model;
}

/* The listing's own stamps count, since it decided which file is the model. */
static opd_status read_files(struct served_model *model, const struct config *config,
                             const struct listing_entry *entry, opd_error *error)
{
    struct settings_file place = {
        .root = model->root, .model = model->path, .dependencies = &model->dependencies};

    for (size_t i = 0; i < entry->certain_files; i++) {
        const struct file_state *file = entry->files.items[i];

        if (dependencies_add(&model->dependencies, file->path, file->stamp, error)) {
            return error->status;
        }
    }
    if (entry->fault) {
        *error = *entry->fault;
        return error->status;
    }
    return settings_read(&model->settings, config, model->name, place, error);
}

static struct served_model *model_new(struct models *models, const char *root,
                                      const struct listing_entry *entry)
{
    struct served_model *model = calloc(1, sizeof *model);
    opd_error fault;

    if (!model) {
        return NULL;
    }
    queue_init(&model->queue, &models->scheduler->batcher);
    model->name = strdup(entry->name);
    model->path = strdup(entry->path);
    model->root = strdup(root);
    model->zone = msgpack_zone_new(1024);
    model->queue.counters =
        counters_open(&models->scheduler->counters, entry->name, entry->version);
    if (!model->name || !model->path || !model->root || !model->zone || !model->queue.counters) {
        model_free(model);
        return NULL;
    }
    model->version = entry->version;
    model->stamp = entry->stamp;
    model->file_bytes = (size_t)entry->fingerprint.bytes;
    model->created_ns = clock_ns();
    model->queue.model_id = ++models->last_id;

    if (read_files(model, models->config, entry, &fault)) {
        model->has_bad_files = true;
        model->read_again = fault_may_pass(fault.status);
        model_fail(model, &fault);
    }
    if (model->settings.pipeline) {
        model->queue.batcher = &models->pipelines;
    }
    return model;
}

static void enlist(struct models *models, struct served_model *model)
{
    FOR_EACH_IN_TAILQ (next, &models->all, link) {
        int order = strcmp(model->name, next->name);

        if (order < 0 || (order == 0 && model->version > next->version)) {
            TAILQ_INSERT_BEFORE(next, model, link);
            return;
        }
    }
    TAILQ_INSERT_TAIL(&models->all, model, link);
}

static void drop_successor(struct served_model *model)
{
    if (model->successor) {
        model->successor->retired = true;
        model->successor = NULL;
    }
}

void models_retire(struct models *models, struct served_model *model)
{
    drop_successor(model);
    TAILQ_REMOVE(&models->all, model, link);
    model->retired = true;
    model->queue.max_delay_ns = 0; /* no more requests will join its batches */
    models->changed = true;
}

/* One that is cooling down, or whose workers are away, still has the files that worked. */
static bool is_worth_keeping(const struct served_model *model)
{
    return model->state == MODEL_READY ||
           (model->has_served && model->placement.has_snapshot && !model->has_bad_files);
}

struct served_model *models_add(struct models *models, const struct listing *listing,
                                const struct listing_entry *entry)
{
    const struct served_model *namesake = models_get(models, entry->name, 0);
    struct served_model *listed = models_get(models, entry->name, entry->version);
    struct served_model *model = model_new(models, listing->root, entry);

    if (!model) {
        return NULL;
    }
    if (!namesake || model->version >= namesake->version) {
        settings_log_passed_over(&model->settings, model->name);
    }
    model->at_start = namesake && namesake->at_start;
    TAILQ_INSERT_TAIL(&models->alive, model, alive_link);
    models->changed = true;
    if (listed && is_worth_keeping(listed)) {
        drop_successor(listed);
        listed->successor = model;
        return model;
    }
    if (listed) {
        models_retire(models, listed);
    }
    enlist(models, model);
    return model;
}

void models_publish(struct models *models, struct served_model *model)
{
    struct served_model *listed = models_get(models, model->name, model->version);

    if (listed != model) {
        model->gone = listed->gone;
        listed->successor = NULL;
        models_retire(models, listed);
        enlist(models, model);
    }
    model->queue.max_batch = model->interface.batchable ? model->settings.max_batch : 1;
    model->queue.max_length = model->settings.max_queue;
    model->queue.max_delay_ns = (int64_t)model->settings.max_delay_us * 1000;
    model->state = MODEL_READY;
    model->has_served = true;
    models->changed = true;
    log_info("model \"%s\" version %" PRId64 " is ready after %" PRId64 " ms", model->name,
             model->version, (clock_ns() - model->created_ns) / NS_PER_MS);
}

void models_remove(struct models *models, struct served_model *model)
{
    TAILQ_REMOVE(&models->alive, model, alive_link);
    model_free(model);
}

struct served_model *model_next_name(const struct served_model *model)
{
    while (model_next_version(model)) {
        model = TAILQ_NEXT(model, link);
    }
    return TAILQ_NEXT(model, link);
}

static struct served_model *first_in_state(struct served_model *highest, enum model_state state)
{
    while (highest && highest->state != state) {
        highest = model_next_version(highest);
    }
    return highest;
}

bool models_serve(const struct models *models, const char *name)
{
    return first_in_state(models_get(models, name, 0), MODEL_READY) != NULL;
}

opd_status model_refusal(const struct served_model *model, opd_error *error)
{
    opd_error_set(error, OPD_UNAVAILABLE, "model \"%s\" version %" PRId64 " ", model->name,
                  model->version);
    if (model->state == MODEL_FAILED) {
        error_append(error, "%s: %s", model->placement.cool_until_ns ? "failed" : "failed to load",
                     model->error.message);
    } else {
        error_append(error, "is still loading");
    }
    return OPD_UNAVAILABLE;
}

static opd_status no_such_name(const struct models *models, const char *name, opd_error *error)
{
    const struct served_model *first = TAILQ_FIRST(&models->all);

    opd_error_set(error, OPD_NOT_FOUND, "no model \"%s\"; %s", name,
                  first                    ? "the models are:"
                  : models->config->models ? "none is loaded"
                                           : "opd was started without --models");
    for (const struct served_model *model = first; model; model = model_next_name(model)) {
        error_append(error, "%s \"%s\"", model == first ? "" : ",", model->name);
    }
    return OPD_NOT_FOUND;
}

static opd_status no_such_version(const struct served_model *highest, int64_t version,
                                  opd_error *error)
{
    opd_error_set(error, OPD_NOT_FOUND,
                  "model \"%s\" has no version %" PRId64 "; its versions are:", highest->name,
                  version);
    FOR_EACH_VERSION (model, highest) {
        error_append(error, "%s %" PRId64, model == highest ? "" : ",", model->version);
    }
    return OPD_NOT_FOUND;
}

static opd_status no_such_model(const struct models *models, const char *name, int64_t version,
                                opd_error *error)
{
    const struct served_model *highest = models_get(models, name, 0);

    if (!unloaded_has(&models->unloaded, name, version)) {
        return highest ? no_such_version(highest, version, error)
                       : no_such_name(models, name, error);
    }
    opd_error_set(error, OPD_NOT_FOUND, "model \"%s\" ", name);
    if (version != 0) {
        error_append(error, "version %" PRId64 " ", version);
    }
    error_append(error, models->unloaded.by_default ? "is not loaded (--explicit-load)"
                                                    : "is unloaded until the next load");
    return OPD_NOT_FOUND;
}

opd_status models_find(const struct models *models, const char *name, int64_t version,
                       struct served_model **model, opd_error *error)
{
    struct served_model *found = models_get(models, name, version);

    if (!found) {
        return no_such_model(models, name, version, error);
    }
    if (version == 0) {
        struct served_model *best = first_in_state(found, MODEL_READY);

        best = best ? best : first_in_state(found, MODEL_LOADING);
        found = best ? best : found;
    }
    if (found->state != MODEL_READY) {
        return model_refusal(found, error);
    }
    *model = found;
    return OPD_OK;
}

struct model_summary models_summary(const struct models *models)
{
    struct model_summary summary = {.all_ready = true, .all_warm = true};

    for (struct served_model *model = TAILQ_FIRST(&models->all); model;
         model = model_next_name(model)) {
        bool ready = first_in_state(model, MODEL_READY);
        bool loading = false;
        bool cooling = false;

        FOR_EACH_VERSION (one, model) {
            loading |= one->state == MODEL_LOADING || model_newest(one)->state == MODEL_LOADING;
            cooling |= one->placement.cool_until_ns != 0;
        }
        summary.loading += loading;
        summary.failed += !ready && !loading;
        summary.all_ready &= ready || !model->at_start;
        summary.all_warm &= ready || cooling || !model->at_start;
    }
    return summary;
}

void model_pack(const struct served_model *model, struct pack *pack)
{
    static const char *const states[] = {"loading", "ready", "failed"};
    const struct served_model *successor = model->successor;
    const char *error = model->state == MODEL_FAILED ? model->error.message : NULL;
    opd_error stale;

    if (!error && successor && successor->state == MODEL_FAILED) {
        opd_error_set(&stale, OPD_UNAVAILABLE, "the new files failed, so the old ones serve: %s",
                      successor->error.message);
        error = stale.message;
    }
    pack_string(pack, "name", model->name);
    pack_int(pack, "version", model->version);
    pack_string(pack, "state", states[model->state]);
    pack_string(pack, "error", error);
    pack_bool(pack, "reloading", successor && successor->state == MODEL_LOADING);
    pack_bool(pack, "resident", model_is_resident(model));
    pack_bool(pack, "pinned", model->settings.pinned);
    pack_int(pack, "bytes", (int64_t)size_min(model->residency.held_bytes, INT64_MAX));
    pack_int(pack, "loads", model->queue.counters->loads);
    pack_int(pack, "evictions", model->queue.counters->evictions);
}
