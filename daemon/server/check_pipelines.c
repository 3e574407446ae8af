#include "daemon/server/check_pipelines.h"

#include <inttypes.h>

#include "daemon/base/log.h"
#include "daemon/base/memory.h"
#include "daemon/server/config/settings.h"
#include "proto/util/text.h"

/* Sets *pipeline, which the caller frees. */
static opd_status read_entry(const struct config *config, const struct listing *listing,
                             const struct listing_entry *entry, struct pipeline **pipeline,
                             opd_error *error)
{
    struct dependencies dependencies = {0};
    struct settings_file place = {
        .root = listing->root, .model = entry->path, .dependencies = &dependencies};
    struct settings settings;
    opd_status status = settings_read(&settings, config, entry->name, place, error);

    if (!status && entry->fault) {
        *error = *entry->fault;
        status = error->status;
    }
    *pipeline = settings.pipeline;
    settings.pipeline = NULL;
    settings_fini(&settings);
    dependencies_fini(&dependencies);
    return status;
}

static opd_status check_member(const struct listing *listing, const struct pipeline_step *step,
                               opd_error *error)
{
    struct listing_versions found = listing_find(listing, step->model);

    if (found.count == 0) {
        return OPD_FAIL(error, OPD_NOT_FOUND, "the models folder has no model \"%s\"", step->model);
    }
    if (step->version != 0 && !versions_find(found, step->version)) {
        return OPD_FAIL(error, OPD_NOT_FOUND, "model \"%s\" has no version %" PRId64, step->model,
                        step->version);
    }
    return found.entries->is_foreign ? OPD_FAIL(error, OPD_UNSUPPORTED,
                                                "model \"%s\" is of another back end", step->model)
                                     : OPD_OK;
}

/* Checks the first of them. */
static opd_status check_first(const struct listing *listing, struct named_pipeline *all,
                              size_t count, opd_error *error)
{
    const struct pipeline *pipeline = all->pipeline;

    for (size_t i = 0; i < pipeline->step_count; i++) {
        if (check_member(listing, &pipeline->steps[i], error)) {
            return pipeline_blame(pipeline, &pipeline->steps[i], error);
        }
    }
    for (size_t i = 0; i < count; i++) {
        all[i].visited = false;
    }
    return pipeline_check_nesting(all, count, error);
}

/* What needs another back end is no fault: it fails alone, and the daemon is ready without it. */
static size_t report(const opd_error *error)
{
    bool is_fault = error->status != OPD_UNSUPPORTED;

    log_write(is_fault ? OPD_LOG_ERROR : OPD_LOG_WARNING, "%s", error->message);
    return is_fault;
}

size_t check_pipelines(const struct config *config, const struct listing *listing)
{
    struct named_pipeline *all = NULL;
    struct pool pool = {0};
    size_t faults = 0;
    size_t count = 0;
    opd_error error;

    for (size_t i = 0; i < listing->count; i++) {
        const struct listing_entry *entry = &listing->entries[i];
        struct pipeline *pipeline = NULL;

        if (!entry->is_pipeline) {
            continue;
        }
        opd_status status = read_entry(config, listing, entry, &pipeline, &error);
        struct named_pipeline one = {entry->name, entry->version, pipeline, false};
        if (!status && pipeline && !POOL_APPEND(&pool, all, count, one)) {
            status = FAIL_NO_MEMORY(&error);
        }
        if (status) {
            faults += report(&error);
            pipeline_free(pipeline);
        }
    }
    for (size_t i = 0; i < count; i++) {
        struct named_pipeline first = all[i];

        all[i] = all[0];
        all[0] = first;
        faults += check_first(listing, all, count, &error) ? report(&error) : 0;
    }
    for (size_t i = 0; i < count; i++) {
        pipeline_free((struct pipeline *)all[i].pipeline);
    }
    pool_fini(&pool);
    return faults;
}
