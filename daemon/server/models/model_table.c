#include "daemon/server/models/models.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "proto/text.h"

void models_init(struct models *models, const struct config *config, struct batcher *batcher)
{
    *models = (struct models){.config = config, .batcher = batcher};
    TAILQ_INIT(&models->all);
    TAILQ_INIT(&models->alive);
    ledger_init(&models->ledger);
}

static void model_free(struct model *model)
{
    ledger_close(model->lane.counters);
    settings_fini(&model->settings);
    msgpack_zone_free(model->zone);
    free(model->name);
    free(model->path);
    free(model->root);
    free(model);
}

void models_fini(struct models *models)
{
    for (struct model *model = TAILQ_FIRST(&models->alive), *next; model; model = next) {
        next = TAILQ_NEXT(model, alive_link);
        model_free(model);
    }
    ledger_fini(&models->ledger);
    holds_fini(&models->holds);
    models_init(models, models->config, models->batcher);
}

static const char *model_state_name(enum model_state state)
{
    static const char *const names[] = {"loading", "ready", "failed"};

    return names[state];
}

void model_fail(struct model *model, const opd_error *cause)
{
    log_error("model \"%s\" version %" PRId64 " failed: %s", model->name, model->version,
              cause->message);
    model->state = MODEL_FAILED;
    model->error = *cause;
}

struct model *model_next_version(const struct model *model)
{
    struct model *next = TAILQ_NEXT(model, link);

    return next && strcmp(next->name, model->name) == 0 ? next : NULL;
}

struct model *models_get(const struct models *models, const char *name, int64_t version)
{
    struct model *model = TAILQ_FIRST(&models->all);

    while (model && strcmp(model->name, name) != 0) {
        model = TAILQ_NEXT(model, link);
    }
    while (model && version != 0 && model->version != version) {
        model = model_next_version(model);
    }
    return model;
}

static struct model *model_new(struct models *models, const char *root, const struct entry *entry)
{
    struct model *model = calloc(1, sizeof *model);
    opd_error fault;

    if (!model) {
        return NULL;
    }
    model->name = strdup(entry->name);
    model->path = strdup(entry->path);
    model->root = strdup(root);
    model->zone = msgpack_zone_new(1024);
    model->lane.counters = ledger_open(&models->ledger, entry->name, entry->version);
    if (!model->name || !model->path || !model->root || !model->zone || !model->lane.counters) {
        model_free(model);
        return NULL;
    }
    model->version = entry->version;
    model->stamp = entry->stamp;
    model->created_ns = clock_ns();
    model->lane.model = model;
    model->lane.model_id = ++models->last_id;
    queue_init(&model->lane.queue, models->batcher);

    opd_status status =
        entry->fault ? OPD_FAIL(&fault, OPD_INVALID_ARGUMENT, "%s", entry->fault)
                     : settings_read(&model->settings, models->config, root, model->name, &fault);
    for (size_t i = 0; i < model->settings.ports.label_file_count; i++) {
        model->labels_stamp += file_stamp(model->settings.ports.label_files[i]);
    }
    if (status != OPD_OK) {
        model->standing.refusers = UINT64_MAX;
        model_fail(model, &fault);
    }
    return model;
}

static void enlist(struct models *models, struct model *model)
{
    for (struct model *next = TAILQ_FIRST(&models->all); next; next = TAILQ_NEXT(next, link)) {
        int order = strcmp(model->name, next->name);

        if (order < 0 || (order == 0 && model->version > next->version)) {
            TAILQ_INSERT_BEFORE(next, model, link);
            return;
        }
    }
    TAILQ_INSERT_TAIL(&models->all, model, link);
}

static void drop_successor(struct model *model)
{
    if (model->successor) {
        model->successor->retired = true;
        model->successor = NULL;
    }
}

void models_retire(struct models *models, struct model *model)
{
    drop_successor(model);
    TAILQ_REMOVE(&models->all, model, link);
    model->retired = true;
    model->lane.queue.max_delay_ns = 0; /* no more requests will join its batches */
    models->changed = true;
}

/* One that is cooling down, or whose workers are away, still has the files that worked. */
static bool is_worth_keeping(const struct model *model)
{
    return model->state == MODEL_READY || (model->has_served && model->standing.has_snapshot);
}

struct model *models_add(struct models *models, const char *root, const struct entry *entry)
{
    const struct model *namesake = models_get(models, entry->name, 0);
    struct model *listed = models_get(models, entry->name, entry->version);
    struct model *model = model_new(models, root, entry);

    if (!model) {
        return NULL;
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

void models_publish(struct models *models, struct model *model)
{
    struct model *listed = models_get(models, model->name, model->version);

    if (listed != model) {
        model->gone = listed->gone;
        listed->successor = NULL;
        models_retire(models, listed);
        enlist(models, model);
    }
    model->state = MODEL_READY;
    model->has_served = true;
    models->changed = true;
    log_info("model \"%s\" version %" PRId64 " is ready after %" PRId64 " ms", model->name,
             model->version, (clock_ns() - model->created_ns) / NS_PER_MS);
}

void models_remove(struct models *models, struct model *model)
{
    TAILQ_REMOVE(&models->alive, model, alive_link);
    model_free(model);
}

struct model *model_next_name(const struct model *model)
{
    while (model_next_version(model)) {
        model = TAILQ_NEXT(model, link);
    }
    return TAILQ_NEXT(model, link);
}

static struct model *first_in_state(struct model *highest, enum model_state state)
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

opd_status model_refusal(const struct model *model, opd_error *error)
{
    opd_error_set(error, OPD_UNAVAILABLE, "model \"%s\" version %" PRId64 " ", model->name,
                  model->version);
    if (model->state == MODEL_FAILED) {
        error_append(error, "%s: %s", model->standing.cool_until_ns ? "failed" : "failed to load",
                     model->error.message);
    } else {
        error_append(error, "is still loading");
    }
    return OPD_UNAVAILABLE;
}

static opd_status no_such_name(const struct models *models, const char *name, opd_error *error)
{
    const struct model *first = TAILQ_FIRST(&models->all);

    opd_error_set(error, OPD_NOT_FOUND, "no model \"%s\"; %s", name,
                  first                    ? "the models are:"
                  : models->config->models ? "none is loaded"
                                           : "opd was started without --models");
    for (const struct model *model = first; model; model = model_next_name(model)) {
        error_append(error, "%s \"%s\"", model == first ? "" : ",", model->name);
    }
    return OPD_NOT_FOUND;
}

static opd_status no_such_version(const struct model *highest, int64_t version, opd_error *error)
{
    opd_error_set(error, OPD_NOT_FOUND,
                  "model \"%s\" has no version %" PRId64 "; its versions are:", highest->name,
                  version);
    for (const struct model *model = highest; model; model = model_next_version(model)) {
        error_append(error, "%s %" PRId64, model == highest ? "" : ",", model->version);
    }
    return OPD_NOT_FOUND;
}

static opd_status no_such_model(const struct models *models, const char *name, int64_t version,
                                opd_error *error)
{
    const struct model *highest = models_get(models, name, 0);

    if (!holds_has(&models->holds, name, version)) {
        return highest ? no_such_version(highest, version, error)
                       : no_such_name(models, name, error);
    }
    opd_error_set(error, OPD_NOT_FOUND, "model \"%s\" ", name);
    if (version != 0) {
        error_append(error, "version %" PRId64 " ", version);
    }
    error_append(error, "is unloaded until the next load");
    return OPD_NOT_FOUND;
}

opd_status models_find(const struct models *models, const char *name, int64_t version,
                       struct model **model, opd_error *error)
{
    struct model *found = models_get(models, name, version);

    if (!found) {
        return no_such_model(models, name, version, error);
    }
    if (version == 0) {
        struct model *best = first_in_state(found, MODEL_READY);

        best = best ? best : first_in_state(found, MODEL_LOADING);
        found = best ? best : found;
    }
    if (found->state != MODEL_READY) {
        return model_refusal(found, error);
    }
    *model = found;
    return OPD_OK;
}

struct census models_census(const struct models *models)
{
    struct census census = {.all_ready = true, .all_warm = true};

    for (struct model *model = TAILQ_FIRST(&models->all); model; model = model_next_name(model)) {
        bool ready = first_in_state(model, MODEL_READY);
        bool loading = false;
        bool cooling = false;

        for (struct model *one = model; one; one = model_next_version(one)) {
            loading |= one->state == MODEL_LOADING || model_newest(one)->state == MODEL_LOADING;
            cooling |= one->standing.cool_until_ns != 0;
        }
        census.loading += loading;
        census.failed += !ready && !loading;
        census.all_ready &= ready || !model->at_start;
        census.all_warm &= ready || cooling || !model->at_start;
    }
    return census;
}

void model_pack(const struct model *model, struct pack *pack)
{
    const struct model *successor = model->successor;
    const char *error = model->state == MODEL_FAILED ? model->error.message : NULL;
    opd_error stale;

    if (!error && successor && successor->state == MODEL_FAILED) {
        opd_error_set(&stale, OPD_UNAVAILABLE, "the new files failed, so the old ones serve: %s",
                      successor->error.message);
        error = stale.message;
    }
    pack_string(pack, "name", model->name);
    pack_int(pack, "version", model->version);
    pack_string(pack, "state", model_state_name(model->state));
    pack_string(pack, "error", error);
    pack_bool(pack, "reloading", successor && successor->state == MODEL_LOADING);
}
