#include "daemon/server/models/reconcile.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/server/core/list.h"

enum {
    /* A minute by default. An NFS client may hold back writes, and another its view of them, for
     * half of that each. */
    UNKNOWN_WRITER_FACTOR = 12
};

/* What is going on among some files. */
struct activity {
    uint64_t stamp;
    enum file_writer writer;
    const char *open_file;
};

struct change {
    uint64_t stamp;
    int64_t since_ns;
    bool logged;
    bool asked_for; /* by SIGHUP, so it is taken up even without the watch */
};

/* One name, in the table and in the folder. */
struct model_name {
    const char *name;
    struct served_model *highest; /* or NULL */
    struct listing_versions found;
};

struct pass {
    struct models *models;
    const struct folder_scan *scan;
    enum reconcile_mode mode;
    const struct map *earlier; /* changes */
    struct map changes;
    struct pool pool;
    bool waits;
};

void reconciler_fini(struct reconciler *reconciler)
{
    map_fini(&reconciler->changes);
    pool_fini(&reconciler->pool);
}

bool reconciler_is_waiting(const struct reconciler *reconciler, const char *name)
{
    return map_find(&reconciler->changes, name, strlen(name)) != NULL;
}

static int64_t settle_ns(size_t settle_ms, enum file_writer writer)
{
    return (int64_t)settle_ms * NS_PER_MS * (writer == WRITER_NONE ? 1 : UNKNOWN_WRITER_FACTOR);
}

/* What differs. */

/* A file that the listing lacks was found after the scan began, and the next one has it. */
static bool has_new_files(const struct served_model *model, const struct listing *listing,
                          const struct listing_entry *entry)
{
    for (const struct dependency *read = model->dependencies.first; read; read = read->next) {
        const struct file_state *file = file_set_find(&listing->files, read->path);

        if (file && file->stamp != read->stamp) {
            return true;
        }
    }
    return entry->stamp != model->stamp;
}

static bool is_gone(const struct served_model *model, struct listing_versions found)
{
    return !versions_find(found, model->version) && !versions_find(found, 0);
}

static bool follows_changes(const struct pass *pass, const struct model_name *current)
{
    const struct change *earlier = map_find(pass->earlier, current->name, strlen(current->name));

    return pass->mode != RECONCILE_SETTLED || pass->models->config->watch ||
           (earlier && earlier->asked_for);
}

static bool should_read(const struct pass *pass, const struct model_name *current,
                        const struct listing_entry *entry)
{
    struct served_model *listed = current->highest;

    if (entry->version == 0 || unloaded_keeps_out(&pass->models->unloaded, entry)) {
        return false;
    }
    while (listed && listed->version != entry->version) {
        listed = model_next_version(listed);
    }
    const struct served_model *model = listed ? model_newest(listed) : NULL;
    if (model && model->state == MODEL_FAILED &&
        (model->read_again || pass->mode == RECONCILE_RETRY)) {
        return true;
    }
    return follows_changes(pass, current) &&
           (!model || has_new_files(model, pass->scan->listing, entry));
}

static bool differs(const struct pass *pass, const struct model_name *current)
{
    bool any = false;

    FOR_EACH_VERSION (model, current->highest) {
        any |= follows_changes(pass, current) && model->gone != is_gone(model, current->found);
    }
    for (size_t i = 0; !any && i < current->found.count; i++) {
        any = should_read(pass, current, &current->found.entries[i]);
    }
    return any;
}

/* Whether it has settled. */

/* NOLINTNEXTLINE(misc-no-recursion): a temporary's name is longer than its original's */
static void observe(struct activity *activity, const struct file_state *file,
                    const struct fs_events *events)
{
    enum file_writer writer = file_writer(file, events);

    activity->stamp += file->stamp;
    if (writer > activity->writer) {
        activity->writer = writer;
        activity->open_file = file->path;
    }
    for (const struct file_state *one = file->temporaries; one; one = one->next_temporary) {
        observe(activity, one, events);
    }
}

static struct activity observe_models(const struct folder_scan *scan, struct served_model *highest)
{
    struct activity activity = {0};

    FOR_EACH_VERSION (model, highest) {
        for (const struct dependency *read = model_newest(model)->dependencies.first; read;
             read = read->next) {
            const struct file_state *file = file_set_find(&scan->listing->files, read->path);

            if (file) {
                observe(&activity, file, scan->events);
            }
        }
    }
    return activity;
}

static bool has_settled(struct pass *pass, const struct model_name *current)
{
    const struct folder_scan *scan = pass->scan;
    struct activity activity = observe_models(scan, current->highest);
    size_t length = strlen(current->name);

    if (pass->mode != RECONCILE_SETTLED && activity.writer < WRITER_MAYBE) {
        return true;
    }
    for (size_t i = 0; i < current->found.count; i++) {
        const struct file_list *files = &current->found.entries[i].files;

        for (size_t j = 0; j < files->count; j++) {
            observe(&activity, files->items[j], scan->events);
        }
    }
    const struct change *earlier = map_find(pass->earlier, current->name, length);
    struct change change = {activity.stamp, clock_ns(), earlier && earlier->logged,
                            follows_changes(pass, current)};
    bool is_same = earlier && earlier->stamp == activity.stamp;

    if (is_same && activity.writer == WRITER_OPEN && !change.logged) {
        log_info("model \"%s\" has new files, which wait until the writer of %s closes it",
                 current->name, activity.open_file);
        change.logged = true;
    }
    if (is_same && activity.writer != WRITER_OPEN) {
        change.since_ns = earlier->since_ns;
        if (scan->started_ns - change.since_ns >=
            settle_ns(pass->models->config->settle_ms, activity.writer)) {
            return true;
        }
    }
    /* Without memory for this, it starts to settle anew at the next scan. */
    const char *name = pool_string(&pass->pool, current->name);
    struct change *kept = pool_copy(&pass->pool, &change, 1, sizeof change);
    (void)(name && kept && map_put(&pass->changes, name, length, kept));
    pass->waits = true;
    return false;
}

/* Acting. */

static bool add(struct models *models, const struct listing *listing,
                const struct listing_entry *entry, size_t settle_ms)
{
    struct served_model *model = models_add(models, listing, entry);

    if (!model) {
        log_error("out of memory for model \"%s\"", entry->name);
        return false;
    }
    model->settle_ms = settle_ms;
    return true;
}

void reconcile_removed(struct models *models, const char *name, struct listing_versions found)
{
    FOR_EACH_VERSION (model, models_get(models, name, 0)) {
        bool gone = is_gone(model, found);

        models->changed |= gone != model->gone;
        model->gone = gone;
    }
}

/* It has new files, so the version is no longer the one that was unloaded. */
static void end_unload(struct models *models, const struct listing_entry *entry)
{
    opd_error error;

    if (!unloaded_has(&models->unloaded, entry->name, entry->version)) {
        return;
    }
    log_info("model \"%s\" version %" PRId64 " was unloaded, but its files have changed",
             entry->name, entry->version);
    if (unloaded_remove(&models->unloaded, entry->name, entry->version, &error) ||
        unloaded_save(&models->unloaded, &error)) {
        log_warning("%s", error.message);
    }
}

static void reconcile_name(struct pass *pass, struct model_name *current)
{
    struct models *models = pass->models;
    size_t settle_ms = pass->mode == RECONCILE_SETTLED ? models->config->settle_ms : 0;

    if (!differs(pass, current) || !has_settled(pass, current)) {
        return;
    }
    if (follows_changes(pass, current)) {
        reconcile_removed(models, current->name, current->found);
    }
    for (size_t i = 0; i < current->found.count; i++) {
        const struct listing_entry *entry = &current->found.entries[i];

        if (should_read(pass, current, entry)) {
            end_unload(models, entry);
            pass->waits |= !add(models, pass->scan->listing, entry, settle_ms);
            current->highest = models_get(models, entry->name, 0);
        }
    }
}

/* Both the listing and the table are sorted. */
bool reconcile(struct reconciler *reconciler, const struct folder_scan *scan,
               enum reconcile_mode mode)
{
    const struct listing *listing = scan->listing;
    struct pass pass = {
        .models = reconciler->models, .scan = scan, .mode = mode, .earlier = &reconciler->changes};
    struct served_model *model = TAILQ_FIRST(&pass.models->all);
    size_t index = 0;

    while (listing->error.status == OPD_OK && (model || index < listing->count)) {
        struct model_name current = {.name = index < listing->count ? listing->entries[index].name
                                                                    : NULL};

        if (model && (!current.name || strcmp(model->name, current.name) <= 0)) {
            current = (struct model_name){.name = model->name, .highest = model};
            model = model_next_name(model);
        }
        current.found = listing_find(listing, current.name);
        index += current.found.count;
        reconcile_name(&pass, &current);
    }
    reconciler_fini(reconciler);
    reconciler->changes = pass.changes;
    reconciler->pool = pass.pool;
    return !pass.waits;
}

opd_status reconcile_load(struct models *models, const struct listing *listing,
                          const struct listing_entry *entry, opd_error *error)
{
    struct served_model *listed = models_get(models, entry->name, entry->version);
    struct served_model *model = listed ? model_newest(listed) : NULL;

    if (model && model->state == MODEL_LOADING && !has_new_files(model, listing, entry)) {
        model->settle_ms = 0;
        return OPD_OK;
    }
    return add(models, listing, entry, 0) ? OPD_OK
                                          : OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
}

/* A time in the future comes from another machine's clock, and tells nothing. */
static bool is_younger(const struct file_state *file, int64_t age_ns)
{
    struct timespec now = {0};

    (void)clock_gettime(CLOCK_REALTIME, &now);
    double own_ns = difftime(now.tv_sec, file->facts.st_ctim.tv_sec) * NS_PER_SECOND +
                    (double)(now.tv_nsec - file->facts.st_ctim.tv_nsec);
    return own_ns >= 0 && own_ns < (double)age_ns;
}

static opd_status refuse_open(const struct file_state *file, opd_error *error)
{
    return OPD_FAIL(error, OPD_UNAVAILABLE,
                    "%s is still open for writing; it is read again once it is closed", file->path);
}

/* While rsync fills one file's replacement, it may have replaced the others. Only hidden names
 * count, since a lock or a log that is named after a model must not keep it from starting. */
static opd_status verify_temporaries(struct file_set *files, const struct fs_events *events,
                                     opd_error *error)
{
    file_set_add_temporaries(files);
    for (const struct file_state *file = files->first; file; file = file->next) {
        for (const struct file_state *one = file->temporaries; one; one = one->next_temporary) {
            if (strrchr(one->path, '/')[1] == '.' && file_writer(one, events) >= WRITER_MAYBE) {
                return refuse_open(one, error);
            }
        }
    }
    return files->failed ? OPD_FAIL(error, OPD_OVERLOADED, "out of memory") : OPD_OK;
}

opd_status reconcile_verify(const struct served_model *model, struct folder_watch *watch,
                            opd_error *error)
{
    opd_status status = OPD_OK;
    struct file_set files;

    file_set_init(&files, watch->events.fd);
    files.root = model->root;
    watch_read_events(watch);
    for (const struct dependency *read = model->dependencies.first; !status && read;
         read = read->next) {
        const struct file_state *file = file_set_add(&files, read->path);
        enum file_writer writer = file ? file_writer(file, &watch->events) : WRITER_NONE;

        if (!file) {
            status = OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
        } else if (writer == WRITER_OPEN) {
            status = refuse_open(file, error);
        } else if (file->stamp != read->stamp ||
                   is_younger(file, settle_ns(model->settle_ms, writer))) {
            status = OPD_FAIL(error, OPD_UNAVAILABLE,
                              "%s has just changed; it is read again once it stays the same",
                              file->path);
        }
    }
    status = status ? status : verify_temporaries(&files, &watch->events, error);
    file_set_fini(&files, NULL);
    return status;
}
