#include "daemon/server/models/folder_warnings.h"

#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/server/core/list.h"

static bool depends_on(const struct served_model *model, const char *path)
{
    return map_find(&model->dependencies.by_path, path, strlen(path)) != NULL;
}

static bool is_used(const struct models *models, const struct listing_warning *warning)
{
    FOR_EACH_IN_TAILQ (model, &models->alive, alive_link) {
        if (depends_on(model, warning->path) || depends_on(model, warning->real_path)) {
            return true;
        }
    }
    return false;
}

static void log_once(const struct reconciler *reconciler, struct listing_warning *warning)
{
    const struct models *models = reconciler->models;

    warning->logged = true;
    if (!warning->real_path ||
        !(is_used(models, warning) || unloaded_has_name(&models->unloaded, warning->name))) {
        log_warning("%s", warning->text);
    }
}

void warnings_log(const struct reconciler *reconciler, struct listing *listing, const char *name)
{
    for (size_t i = 0; i < listing->warning_count; i++) {
        if (!name || strcmp(name, listing->warnings[i].name) == 0) {
            log_once(reconciler, &listing->warnings[i]);
        }
    }
}

/* A folder keeps its order, so the search starts behind the last one found. */
static const struct listing_warning *find(const struct listing *listing, const char *text,
                                          size_t *start)
{
    for (size_t i = 0; i < listing->warning_count; i++) {
        size_t index = (*start + i) % listing->warning_count;

        if (strcmp(listing->warnings[index].text, text) == 0) {
            *start = index + 1;
            return &listing->warnings[index];
        }
    }
    return NULL;
}

bool warnings_log_news(const struct reconciler *reconciler, const struct folder_scan *scan)
{
    const struct listing *listing = scan->listing;
    int64_t settle_ns = (int64_t)reconciler->models->config->settle_ms * NS_PER_MS;
    int64_t now_ns = clock_ns();
    size_t start = 0;
    bool done = true;

    if (listing->error.status != OPD_OK && scan->before->root) {
        log_warning("%s; the models stay as they are", listing->error.message);
    }
    for (size_t i = 0; i < listing->warning_count; i++) {
        struct listing_warning *warning = &listing->warnings[i];
        const struct listing_warning *earlier = find(scan->before, warning->text, &start);
        bool waits = !earlier || reconciler_is_waiting(reconciler, warning->name);

        warning->since_ns = waits ? now_ns : earlier->since_ns;
        warning->logged |= earlier && earlier->logged;
        if (!warning->logged && !waits && now_ns - warning->since_ns >= settle_ns) {
            log_once(reconciler, warning);
        }
        done &= warning->logged;
    }
    return done;
}
