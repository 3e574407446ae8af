#include "daemon/server/models/lifecycle.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/server/server.h"
#include "daemon/server/workers/rollout.h"
#include "proto/text.h"

/* Whether it may have read, or missed, files that only its contents or its settings name. */
static bool depends_on_neighbours(const struct model *model)
{
    bool refused = model->state == MODEL_FAILED && model->error.status != OPD_WORKER_CRASHED;

    return refused || model->standing.has_external_data;
}

/* False if the listing is older than the model, and so knows nothing of them. */
static bool stamp_labels(const struct model *model, const struct listing *listing, uint64_t *stamp)
{
    const struct port_settings *ports = &model->settings.ports;
    bool known = true;

    *stamp = 0;
    for (size_t i = 0; known && i < ports->label_file_count; i++) {
        known = listing_add_stamp(listing, ports->label_files[i], stamp);
    }
    return known;
}

static bool has_new_labels(const struct model *model, const struct listing *listing,
                           const struct listing *before)
{
    uint64_t now;
    uint64_t earlier;

    return stamp_labels(model, listing, &now) && stamp_labels(model, before, &earlier) &&
           now == earlier && now != model->labels_stamp;
}

static bool has_new_files(const struct model *model, const struct entry *entry,
                          const struct entry *earlier)
{
    bool near = entry->stamp.near == earlier->stamp.near && entry->stamp.near != model->stamp.near;

    return entry->stamp.own != model->stamp.own || (near && depends_on_neighbours(model));
}

/* Files that changed since the last scan may still be on their way. */
static bool is_steady(struct versions now, struct versions before)
{
    bool same = now.count == before.count;

    for (size_t i = 0; same && i < now.count; i++) {
        same = now.entries[i].version == before.entries[i].version &&
               now.entries[i].stamp.own == before.entries[i].stamp.own;
    }
    return same;
}

static bool add(struct models *models, const struct listing *listing, const struct entry *entry)
{
    if (models_add(models, listing->root, entry)) {
        return true;
    }
    log_error("out of memory for model \"%s\"", entry->name);
    return false;
}

/* Notes which versions, from this one down, have lost their files. */
static void mark_gone(struct models *models, struct model *highest, struct versions found)
{
    for (struct model *model = highest; model; model = model_next_version(model)) {
        bool gone = !versions_find(found, model->version) && !versions_find(found, 0);

        models->changed |= gone != model->gone;
        model->gone = gone;
    }
}

/* Brings one name in line with the folder. `highest` is its first version in the table, or NULL. */
static void follow_name(struct models *models, struct model *highest, const char *name,
                        const struct listing *listing, const struct listing *before, bool retry)
{
    struct versions found = listing_find(listing, name);
    struct versions earlier = listing_find(before, name);

    if (!is_steady(found, earlier)) {
        return;
    }
    mark_gone(models, highest, found);
    for (size_t i = 0; i < found.count; i++) {
        const struct entry *entry = &found.entries[i];
        struct model *listed = highest;

        if (entry->version == 0 || holds_has(&models->holds, name, entry->version)) {
            continue;
        }
        while (listed && listed->version != entry->version) {
            listed = model_next_version(listed);
        }
        const struct model *model = listed ? model_newest(listed) : NULL;
        if (!model || has_new_files(model, entry, &earlier.entries[i]) ||
            has_new_labels(model, listing, before) || (retry && model->state == MODEL_FAILED)) {
            (void)add(models, listing, entry);
            highest = models_get(models, name, 0);
        }
    }
}

/* Acts on what is the same in both listings, which may be one. Both they and the table are sorted.
 */
static void follow(struct models *models, const struct listing *listing,
                   const struct listing *before, bool retry)
{
    struct model *model = TAILQ_FIRST(&models->all);
    size_t index = 0;

    if (listing->error.status != OPD_OK || before->error.status != OPD_OK) {
        return;
    }
    while (model || index < listing->count) {
        const char *name = index < listing->count ? listing->entries[index].name : NULL;
        struct model *highest = NULL;

        if (model && (!name || strcmp(model->name, name) <= 0)) {
            highest = model;
            name = model->name;
            model = model_next_name(model);
        }
        index += listing_find(listing, name).count;
        follow_name(models, highest, name, listing, before, retry);
    }
}

static bool is_meant(const struct request *request, int64_t version)
{
    return version > 0 && (request->version == 0 || request->version == version);
}

static bool is_found(const struct request *request, struct versions found)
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
    error_append(error, "model \"%s\"; a model is NAME.onnx or NAME/VERSION/model.onnx",
                 request->model);
    return OPD_NOT_FOUND;
}

static opd_status begin_load(struct models *models, const struct request *request,
                             const struct listing *listing, opd_error *error)
{
    struct versions found = listing_find(listing, request->model);

    if (listing->error.status != OPD_OK) {
        *error = listing->error;
        return error->status;
    }
    listing_warn(listing, request->model);
    if (!is_found(request, found)) {
        return not_in_folder(request, error);
    }
    bool done = holds_set(&models->holds, request->model, request->version, false);
    mark_gone(models, models_get(models, request->model, 0), found);
    for (size_t i = 0; done && i < found.count; i++) {
        const struct entry *entry = &found.entries[i];
        struct model *listed = models_get(models, entry->name, entry->version);
        const struct model *model = listed ? model_newest(listed) : NULL;
        bool joins = model && model->state == MODEL_LOADING &&
                     memcmp(&model->stamp, &entry->stamp, sizeof entry->stamp) == 0 &&
                     !has_new_labels(model, listing, listing);

        if (is_meant(request, entry->version) && !joins) {
            done = add(models, listing, entry);
        }
    }
    return done ? OPD_OK : OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
}

static opd_status begin_unload(struct models *models, const struct request *request,
                               const struct listing *listing, opd_error *error)
{
    const char *name = request->model;

    if (!models_get(models, name, request->version) &&
        !is_found(request, listing_find(listing, name))) {
        return not_in_folder(request, error);
    }
    if (!holds_set(&models->holds, name, request->version, true)) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    for (struct model *model = models_get(models, name, request->version); model;
         model = models_get(models, name, request->version)) {
        log_info("unloading model \"%s\" version %" PRId64, name, model->version);
        models_retire(models, model);
    }
    return OPD_OK;
}

static void begin_calls(struct lifecycle *lifecycle, const struct scan *scan)
{
    struct models *models = &lifecycle->server->models;
    opd_error error;

    for (struct ticket *ticket = TAILQ_FIRST(&lifecycle->awaiting_scan.tickets), *next; ticket;
         ticket = next) {
        const struct request *request = ticket->request;

        next = TAILQ_NEXT(ticket, link);
        if (ticket->arrived_ns > scan->started_ns) {
            continue;
        }
        opd_status status = request->method == METHOD_LOAD
                                ? begin_load(models, request, scan->listing, &error)
                                : begin_unload(models, request, scan->listing, &error);
        if (status == OPD_OK) {
            queue_remove(ticket);
            queue_add(&lifecycle->underway, ticket);
            models->changed = true;
        } else {
            call_fail(call_of(ticket), &error);
        }
    }
}

static void track_labels(struct folder_watch *watch, struct listing *listing)
{
    const struct models *models = &((struct lifecycle *)watch)->server->models;
    struct model *model;

    TAILQ_FOREACH(model, &models->all, link)
    {
        const struct port_settings *ports = &model_newest(model)->settings.ports;

        for (size_t i = 0; i < ports->label_file_count; i++) {
            listing_track(listing, ports->label_files[i]);
        }
    }
}

/* Whether a wish that was made at `*made_ns` is met by this scan, which ends it. */
static bool meets(const struct scan *scan, int64_t *made_ns)
{
    bool met = *made_ns != 0 && *made_ns <= scan->started_ns;

    *made_ns = met ? 0 : *made_ns;
    return met;
}

/* What a model makes of its files is known only once it has loaded. */
static bool is_any_loading(const struct models *models)
{
    for (struct model *model = TAILQ_FIRST(&models->all); model; model = TAILQ_NEXT(model, link)) {
        if (model_newest(model)->state == MODEL_LOADING) {
            return true;
        }
    }
    return false;
}

static bool on_scan(struct folder_watch *watch, const struct scan *scan)
{
    struct lifecycle *lifecycle = (struct lifecycle *)watch;
    struct models *models = &lifecycle->server->models;
    bool rescan = meets(scan, &lifecycle->rescan_ns);
    bool retry = meets(scan, &lifecycle->retry_ns);

    if (rescan && scan->listing->error.status != OPD_OK) {
        log_error("%s; the models stay as they are", scan->listing->error.message);
    } else if (rescan) {
        listing_warn(scan->listing, NULL);
    }
    begin_calls(lifecycle, scan);
    if (rescan || retry || scan->before) {
        follow(models, scan->listing, rescan || retry ? scan->listing : scan->before, retry);
    }
    return !models->changed && !is_any_loading(models);
}

/* A version whose file has gone serves on until the versions that are there can take over. */
static bool is_still_needed(const struct models *models, const struct model *gone)
{
    bool others = false;
    bool ready = false;

    for (const struct model *model = models_get(models, gone->name, 0); model;
         model = model_next_version(model)) {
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
    for (struct model *model = TAILQ_FIRST(&models->all), *next; model; model = next) {
        next = TAILQ_NEXT(model, link);
        if (model->gone && !is_still_needed(models, model)) {
            log_info("unloading model \"%s\" version %" PRId64 ", whose file is gone", model->name,
                     model->version);
            models_retire(models, model);
        }
    }
}

static void succeed(struct call *call, const struct models *models)
{
    struct pack pack;

    pack_init(&pack);
    pack_success(&pack);
    pack_array(&pack, "models");
    for (const struct model *model = models_get(models, call->request.model, 0); model;
         model = model_next_version(model)) {
        pack_map(&pack, NULL);
        model_pack(model, &pack);
        pack_end(&pack);
    }
    pack_end(&pack);
    pack_end(&pack);
    call_succeed(call, &pack);
}

/* The highest version that was asked for decides, since it is the one that would take traffic. */
static void finish_load(struct call *call, const struct models *models)
{
    const struct model *highest = NULL;
    opd_error error;

    for (struct model *model = models_get(models, call->request.model, 0); model;
         model = model_next_version(model)) {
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

static void finish_unload(struct call *call, const struct models *models)
{
    for (const struct model *model = TAILQ_FIRST(&models->alive); model;
         model = TAILQ_NEXT(model, alive_link)) {
        if (model->retired && is_meant(&call->request, model->version) &&
            strcmp(model->name, call->request.model) == 0) {
            return;
        }
    }
    succeed(call, models);
}

void lifecycle_tend(struct lifecycle *lifecycle)
{
    struct models *models = &lifecycle->server->models;

    retire_gone(models);
    for (struct ticket *ticket = TAILQ_FIRST(&lifecycle->underway.tickets), *next; ticket;
         ticket = next) {
        next = TAILQ_NEXT(ticket, link);
        if (ticket->request->method == METHOD_LOAD) {
            finish_load(call_of(ticket), models);
        } else {
            finish_unload(call_of(ticket), models);
        }
    }
}

static opd_status admit(const struct lifecycle *lifecycle, opd_error *error)
{
    const struct server *server = lifecycle->server;
    size_t waiting = lifecycle->awaiting_scan.length + lifecycle->underway.length;

    if (server->phase != SERVER_SERVING) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the daemon is stopping");
    }
    if (!server->config->models) {
        return OPD_FAIL(error, OPD_NOT_FOUND, "opd was started without --models");
    }
    if (waiting >= server->config->max_queue) {
        return OPD_FAIL(error, OPD_OVERLOADED,
                        "%zu loads and unloads are under way (--max-queue); retry later", waiting);
    }
    return OPD_OK;
}

void lifecycle_serve(struct lifecycle *lifecycle, struct call *call)
{
    opd_error error;

    if (admit(lifecycle, &error) != OPD_OK) {
        call_fail(call, &error);
        return;
    }
    queue_add(&lifecycle->awaiting_scan, &call->ticket);
    watch_demand(&lifecycle->watch);
}

static void wish(struct lifecycle *lifecycle, int64_t *made_ns)
{
    if (lifecycle->server->config->models) {
        *made_ns = clock_ns();
        watch_demand(&lifecycle->watch);
    }
}

void lifecycle_retry(struct lifecycle *lifecycle)
{
    wish(lifecycle, &lifecycle->retry_ns);
}

opd_status lifecycle_start(struct lifecycle *lifecycle, struct server *server, opd_error *error)
{
    const struct config *config = server->config;
    struct models *models = &server->models;
    struct listing listing = {0};

    *lifecycle = (struct lifecycle){
        .watch = {.folder = config->models, .prepare = track_labels, .report = on_scan},
        .server = server};
    batcher_init(&lifecycle->batcher);
    queue_init(&lifecycle->awaiting_scan, &lifecycle->batcher);
    queue_init(&lifecycle->underway, &lifecycle->batcher);
    if (!config->models) {
        return OPD_OK;
    }
    listing_read(&listing, config->models);
    follow(models, &listing, &listing, false);
    for (struct model *model = TAILQ_FIRST(&models->all); model; model = TAILQ_NEXT(model, link)) {
        model->at_start = true;
    }
    *error = listing.error;
    watch_start(&lifecycle->watch, &server->loop, &listing, config->watch);
    if (error->status == OPD_OK && TAILQ_EMPTY(&models->all)) {
        log_warning("%s holds no NAME.onnx and no NAME/VERSION/model.onnx", config->models);
    }
    return error->status;
}

void lifecycle_fini(struct lifecycle *lifecycle)
{
    watch_fini(&lifecycle->watch);
}

void server_reload(struct server *server)
{
    if (server->phase == SERVER_SERVING) {
        log_info("reloading");
        wish(&server->lifecycle, &server->lifecycle.rescan_ns);
        rollout_begin(&server->supervisor);
    }
}

bool server_is_reloading(const struct server *server)
{
    return server->supervisor.rollout.running || server->lifecycle.rescan_ns != 0 ||
           server->lifecycle.retry_ns != 0;
}

bool server_settled(const struct server *server)
{
    return supervisor_has_worker(&server->supervisor) && !server_is_reloading(server) &&
           models_census(&server->models).loading == 0;
}
