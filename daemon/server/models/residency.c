#include "daemon/server/models/residency.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"

enum {
    TURN_LOADS = 4,  /* a turn is as long as so many loads */
    PAUSE_SHARE = 8, /* it ends early after a pause of this part of a load */
    MUCH_SMALLER = 4,
};

/* ---- Bytes ---- */

static size_t bytes_on(const struct served_model *model, uint64_t workers)
{
    size_t copies = (size_t)__builtin_popcountll(workers);

    return size_add(copies > 0 ? model->residency.shared_bytes : 0,
                    size_multiply(copies, model->residency.private_bytes));
}

static uint64_t local_holders(const struct residency *residency, const struct served_model *model)
{
    return (model->placement.holders | model->placement.loaders) & residency->local;
}

/* What it takes once all its workers have it. */
static size_t full_bytes(const struct served_model *model)
{
    return bytes_on(model, model->residency.hosts);
}

static size_t admitted_bytes(const struct residency *residency)
{
    size_t bytes = 0;

    FOR_EACH_IN_TAILQ (model, &residency->models->alive, alive_link) {
        bytes = size_add(bytes, model->residency.admitted ? full_bytes(model) : 0);
    }
    return bytes;
}

static void count_held_bytes(struct residency *residency)
{
    struct models *models = residency->models;

    models->held_bytes = 0;
    residency->has_evictions = false;
    FOR_EACH_IN_TAILQ (model, &models->alive, alive_link) {
        uint64_t holders = local_holders(residency, model);

        model->residency.held_bytes = bytes_on(model, holders);
        models->held_bytes = size_add(models->held_bytes, model->residency.held_bytes);
        residency->has_evictions |= holders && !model->residency.admitted;
    }
}

/* With Winograd's weights, a typical network takes 2.5 times its file. */
static size_t with_large_weights(size_t file_bytes)
{
    return size_multiply(file_bytes / 2, 5);
}

/* The kind of weights is chosen once, so that a model gives the same bits each time it wakes. */
static void estimate(const struct models *models, struct served_model *model)
{
    size_t all_files = 0;

    FOR_EACH_IN_TAILQ (listed, &models->all, link) {
        all_files = size_add(all_files, model_newest(listed)->file_bytes);
    }
    bool small = with_large_weights(all_files) > models->config->max_model_bytes;

    model->residency.has_estimate = true;
    model->residency.small_weights = small;
    model->residency.shared_bytes =
        small ? model->file_bytes : with_large_weights(model->file_bytes);
}

/* ---- Evicting ---- */

static bool could_leave(const struct served_model *model)
{
    return model->residency.admitted && !model->settings.pinned && !model->residency.loads_slowly &&
           full_bytes(model) > 0;
}

static size_t count_unpinned(const struct residency *residency)
{
    size_t count = 0;

    FOR_EACH_IN_TAILQ (model, &residency->models->alive, alive_link) {
        count += could_leave(model);
    }
    return count;
}

static int64_t oldest_request_ns(const struct served_model *model)
{
    int64_t oldest_ns = INT64_MAX;

    FOR_EACH_IN_TAILQ (entry, &model->queue.entries, link) {
        oldest_ns = time_min(oldest_ns, entry->arrived_ns);
    }
    return oldest_ns;
}

/* INT64_MAX until it has done what it was admitted for. */
static int64_t turn_end_ns(const struct served_model *model)
{
    const struct model_residency *own = &model->residency;
    int64_t load_ns = own->loaded_ns - own->since_ns;

    if (model->state == MODEL_LOADING || oldest_request_ns(model) <= own->since_ns) {
        return INT64_MAX;
    }
    if (own->loaded_ns == 0) {
        return own->in_use ? INT64_MAX : 0;
    }
    return time_min(own->loaded_ns + TURN_LOADS * load_ns,
                    own->in_use ? INT64_MAX : own->used_ns + load_ns / PAUSE_SHARE);
}

/* The least recently used of those whose turn ends by `latest_ns`, or NULL. */
static struct served_model *find_victim(const struct residency *residency,
                                        const struct served_model *spared, int64_t latest_ns,
                                        int64_t *review_ns)
{
    struct served_model *victim = NULL;

    FOR_EACH_IN_TAILQ (model, &residency->models->alive, alive_link) {
        int64_t end_ns = model != spared && could_leave(model) ? turn_end_ns(model) : INT64_MAX;

        if (end_ns == INT64_MAX || end_ns > latest_ns) {
            *review_ns = time_min(*review_ns, end_ns);
        } else if (!victim || model->residency.used_ns < victim->residency.used_ns) {
            victim = model;
        }
    }
    return victim;
}

static void evict(struct served_model *model, int64_t now_ns)
{
    log_debug("model \"%s\" version %" PRId64 " goes idle to make room", model->name,
              model->version);
    model->residency.admitted = false;
    model->residency.since_ns = now_ns;
    model->queue.counters->evictions++;
}

/* Triton would serve only the latest version of such a model, so the others take no memory until a
 * request names them. */
static void evict_superseded(struct residency *residency, int64_t now_ns)
{
    const char *served = "";

    FOR_EACH_IN_TAILQ (model, &residency->models->all, link) {
        const struct triton_config *triton = model->settings.triton;
        struct model_residency *own = &model->residency;

        if (model->state != MODEL_READY) {
            continue;
        }
        if (strcmp(model->name, served) == 0 && !own->superseded && !own->in_use && triton &&
            !textproto_find(triton->fields, "version_policy")) {
            own->superseded = true;
            if (own->admitted && !model->settings.pinned) {
                evict(model, now_ns);
            }
        }
        served = model->name;
    }
}

/* Models outgrow their estimates, and a rollout adds a worker. That memory is
 * taken already, so nobody finishes a turn. */
static void evict_excess(struct residency *residency, int64_t now_ns)
{
    size_t budget = residency->models->config->max_model_bytes;

    while (admitted_bytes(residency) > budget && count_unpinned(residency) > 1) {
        struct served_model *victim = find_victim(residency, NULL, INT64_MAX, &(int64_t){0});

        if (!victim) {
            residency->awaits_job = true;
            return;
        }
        evict(victim, now_ns);
    }
}

bool residency_make_room(struct residency *residency, struct served_model *model, int64_t now_ns)
{
    struct served_model *victim = find_victim(residency, model, INT64_MAX, &(int64_t){0});
    size_t alive = 0;

    FOR_EACH_IN_TAILQ (other, &residency->models->alive, alive_link) {
        alive++;
    }
    /* One that may never fit does not empty the workers again at each retry, nor go on evicting
     * busy models that keep coming back. */
    if (!victim || model->placement.retries > 0 || ++model->residency.displaced > alive) {
        model->residency.displaced = 0;
        return false;
    }
    evict(victim, now_ns);
    model->residency.lacks_memory = true;
    return true;
}

/* ---- Admitting ---- */

/* INT64_MAX if it does not wait. New models queue up one at a time, so that a start with many does
 * not hold up requests. */
static int64_t waiting_since_ns(const struct residency *residency, const struct served_model *model)
{
    const struct model_residency *own = &model->residency;

    if (own->admitted || !own->hosts) {
        return INT64_MAX;
    }
    if (model->settings.pinned) {
        return 0;
    }
    if (model->state == MODEL_LOADING) {
        return residency->last_new_ns;
    }
    int64_t oldest_ns = oldest_request_ns(model);
    return oldest_ns > own->since_ns ? oldest_ns : own->since_ns;
}

/* Slow loads may take the workers past the budget, so new models must not pile up behind them. One
 * waits for them unless it fits beside them or is much smaller, and holds no place in the line. */
static bool awaits_slow_loads(const struct residency *residency, const struct served_model *model)
{
    size_t slow_bytes = 0;

    if (model->state != MODEL_LOADING || model->settings.pinned) {
        return false;
    }
    FOR_EACH_IN_TAILQ (other, &residency->models->alive, alive_link) {
        slow_bytes = size_add(slow_bytes, other->residency.loads_slowly ? full_bytes(other) : 0);
    }
    return slow_bytes > 0 && model->file_bytes > slow_bytes / MUCH_SMALLER &&
           size_add(slow_bytes, model->file_bytes) > residency->models->config->max_model_bytes;
}

/* An evicted model first has to leave, since its unloads may be on their way. */
static struct served_model *first_in_line(const struct residency *residency)
{
    struct served_model *first = NULL;
    int64_t first_ns = INT64_MAX;

    FOR_EACH_IN_TAILQ (model, &residency->models->alive, alive_link) {
        int64_t since_ns = waiting_since_ns(residency, model);

        if (since_ns < first_ns && !local_holders(residency, model) &&
            !awaits_slow_loads(residency, model)) {
            first = model;
            first_ns = since_ns;
        }
    }
    return first;
}

static void admit(struct residency *residency, struct served_model *model, int64_t now_ns)
{
    model->residency.admitted = true;
    model->residency.since_ns = now_ns;
    model->residency.used_ns = now_ns;
    model->residency.loaded_ns = 0;
    if (model->state == MODEL_LOADING) {
        residency->last_new_ns = now_ns;
    }
}

static int64_t admit_waiting(struct residency *residency, int64_t now_ns)
{
    size_t budget = residency->models->config->max_model_bytes;

    for (struct served_model *model; (model = first_in_line(residency));) {
        int64_t review_ns = INT64_MAX;

        if (!model->residency.has_estimate) {
            estimate(residency->models, model);
        }
        if (size_add(admitted_bytes(residency), full_bytes(model)) <= budget ||
            full_bytes(model) == 0 || count_unpinned(residency) == 0) {
            admit(residency, model, now_ns);
            continue;
        }
        struct served_model *victim = find_victim(residency, NULL, now_ns, &review_ns);
        if (!victim) {
            residency->awaits_job = true;
            return review_ns;
        }
        evict(victim, now_ns);
    }
    return INT64_MAX;
}

int64_t residency_review(struct residency *residency, int64_t now_ns)
{
    FOR_EACH_IN_TAILQ (model, &residency->models->alive, alive_link) {
        struct model_residency *own = &model->residency;

        own->admitted &= own->hosts != 0;
        own->loads_slowly = own->admitted && model->state == MODEL_LOADING &&
                            (model->placement.loaders & residency->local) &&
                            now_ns - own->since_ns >= RESIDENCY_SLOW_LOAD_NS;
        /* Only while a job's end is awaited is this the time at which it ended. */
        if (own->in_use || (own->was_in_use && residency->awaits_job)) {
            own->used_ns = now_ns;
        }
        own->was_in_use = own->in_use;
    }
    residency->awaits_job = false;
    evict_superseded(residency, now_ns);
    evict_excess(residency, now_ns);
    int64_t review_ns = admit_waiting(residency, now_ns);
    count_held_bytes(residency);
    residency->awaits_job |= residency->has_evictions;
    return review_ns;
}

/* ---- Loads ---- */

bool residency_has_room(struct residency *residency, const struct served_model *model)
{
    const struct model_residency *own = &model->residency;

    count_held_bytes(residency);
    size_t more = size_add(own->private_bytes, own->held_bytes > 0 ? 0 : own->shared_bytes);
    return !residency->has_evictions ||
           (!own->lacks_memory && size_add(residency->models->held_bytes, more) <=
                                      residency->models->config->max_model_bytes);
}

/* Workers differ in their devices and plans, and the largest counts. */
bool residency_grow(struct served_model *model, size_t private_bytes, size_t shared_bytes)
{
    struct model_residency *own = &model->residency;
    bool grown = private_bytes > own->private_bytes || shared_bytes > own->shared_bytes;

    own->private_bytes = size_max(private_bytes, own->private_bytes);
    own->shared_bytes = size_max(shared_bytes, own->shared_bytes);
    return grown;
}

void residency_end_load(struct served_model *model, size_t private_bytes, size_t shared_bytes,
                        int64_t now_ns)
{
    struct model_residency *own = &model->residency;

    if (own->loaded_ns == 0) {
        own->loaded_ns = now_ns;
        own->private_bytes = 0;
        own->shared_bytes = 0;
    }
    own->lacks_memory = false;
    own->displaced = 0;
    (void)residency_grow(model, private_bytes, shared_bytes);
}
