#include "daemon/engine/runtime/engine.h"

#include "daemon/base/clock.h"
#include "daemon/base/memory.h"
#include "daemon/base/memory_limit.h"
#include "daemon/base/size.h"

/* The working memory of one run on the host. */
struct arena {
    struct arena *next;
    size_t bytes;
    int64_t needed_ns; /* when a run that used half of it last ended */
    _Alignas(OPD_ALIGNMENT) char data[];
};

void engine_init(struct engine *engine, const struct registry *registry, size_t max_bytes)
{
    *engine = (struct engine){
        .registry = registry,
        .host = registry->host,
        .max_bytes = max_bytes,
        .memory_limit = memory_limit(),
        .arenas_lock = PTHREAD_MUTEX_INITIALIZER,
        .device_state.lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP,
    };
    plan_cache_init(&engine->plans, size_min(max_bytes, engine->memory_limit));
}

void engine_fini(struct engine *engine)
{
    engine_trim(engine, 0);
    device_state_fini(&engine->device_state);
}

opd_status engine_use_device(struct engine *engine, opd_error *error)
{
    return device_state_init(&engine->device_state, engine->registry->device, error);
}

static size_t largest_idle_arena(struct engine *engine)
{
    (void)pthread_mutex_lock(&engine->arenas_lock);
    size_t bytes = engine->arenas ? engine->arenas->bytes : 0;
    (void)pthread_mutex_unlock(&engine->arenas_lock);
    return bytes;
}

opd_status engine_check_size(struct engine *engine, const struct footprint *bytes, opd_error *error)
{
    const struct device *device = engine->device_state.device;
    size_t host = size_add(bytes->host, size_add(bytes->inputs, bytes->outputs));
    size_t limit = size_min(engine->max_bytes, engine->memory_limit);

    if (host > limit) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the run needs %zu bytes of working memory; the limit is %zu (%s)", host,
                        limit,
                        limit == engine->max_bytes ? "--max-request-bytes"
                                                   : "the machine's or the cgroup's memory");
    }
    if (!device && !memory_fits(size_subtract(host, largest_idle_arena(engine)))) {
        return FAIL_NO_MEMORY(error);
    }
    if (device && bytes->device > device->facts.memory_bytes) {
        return OPD_FAIL(
            error, OPD_TOO_LARGE, "the run needs %zu bytes of working memory on %s, which has %llu",
            bytes->device, device->name, (unsigned long long)device->facts.memory_bytes);
    }
    return OPD_OK;
}

/* The smallest idle arena that is large enough. If there is none, a new one replaces the largest,
 * so there are never more arenas than there were runs at once. */
static struct arena *take_arena(struct engine *engine, size_t bytes)
{
    struct arena **link = &engine->arenas;

    (void)pthread_mutex_lock(&engine->arenas_lock);
    while (*link && (*link)->next && (*link)->next->bytes >= bytes) {
        link = &(*link)->next;
    }
    struct arena *arena = *link;
    *link = arena ? arena->next : NULL;
    (void)pthread_mutex_unlock(&engine->arenas_lock);
    if (arena && arena->bytes >= bytes) {
        return arena;
    }
    memory_free(arena);
    arena = memory_allocate(size_add(sizeof *arena, bytes));
    if (arena) {
        arena->bytes = bytes;
    }
    return arena;
}

static opd_status lend_device(struct device_state *state, struct context *context, opd_error *error)
{
    struct recordings *recordings = context->program->recordings;

    if (device_state_enter(state, &context->program->bytes, &context->staging, error)) {
        return error->status;
    }
    context->device = state;
    context_set_arenas(context, state->host_arena.data, state->arena.data);

    /* Even at the same address: a driver's recording may hold on to more than that. */
    if (recordings && recordings->arena_serial != state->arena.serial) {
        program_drop_recordings(context->program);
        recordings->arena_serial = state->arena.serial;
    }
    return OPD_OK;
}

opd_status engine_lend_memory(struct engine *engine, struct context *context, opd_error *error)
{
    opd_status status = engine_check_size(engine, &context->program->bytes, error);

    if (status || engine->device_state.device) {
        return status ? status : lend_device(&engine->device_state, context, error);
    }
    context->arena = take_arena(engine, context->program->bytes.host);
    if (!context->arena) {
        return FAIL_NO_MEMORY(error);
    }
    context_set_arenas(context, context->arena->data, NULL);
    return OPD_OK;
}

void engine_return_memory(struct engine *engine, struct context *context)
{
    struct arena *arena = context->arena;
    struct arena **link = &engine->arenas;

    if (context->device) {
        device_state_leave(context->device, context->staging, context->unfinished);
    }
    if (arena) {
        if (context->program->bytes.host >= arena->bytes / 2) {
            arena->needed_ns = clock_ns();
        }
        (void)pthread_mutex_lock(&engine->arenas_lock);
        while (*link && (*link)->bytes > arena->bytes) {
            link = &(*link)->next;
        }
        arena->next = *link;
        *link = arena;
        (void)pthread_mutex_unlock(&engine->arenas_lock);
    }
    context->arena = NULL;
    context->device = NULL;
}

void engine_swap_spares(struct engine *engine, struct heap *heap)
{
    (void)pthread_mutex_lock(&engine->arenas_lock);
    heap_swap_spares(&engine->idle_heap, heap);
    engine->idle_heap_ns = clock_ns();
    (void)pthread_mutex_unlock(&engine->arenas_lock);
}

void engine_trim(struct engine *engine, size_t keep_bytes)
{
    int64_t stale_ns = clock_ns() - (int64_t)ENGINE_IDLE_SECONDS * NS_PER_SECOND;

    plan_cache_trim(&engine->plans);
    device_state_trim(&engine->device_state, keep_bytes);

    (void)pthread_mutex_lock(&engine->arenas_lock);
    for (struct arena **link = &engine->arenas; *link;) {
        struct arena *arena = *link;

        if (keep_bytes > 0 && arena->bytes <= keep_bytes && arena->needed_ns > stale_ns) {
            keep_bytes -= arena->bytes;
            link = &arena->next;
        } else {
            *link = arena->next;
            memory_free(arena);
        }
    }
    if (engine->idle_heap.bytes > keep_bytes || engine->idle_heap_ns <= stale_ns) {
        heap_fini(&engine->idle_heap);
    }
    (void)pthread_mutex_unlock(&engine->arenas_lock);
}

void engine_trim_idle(struct engine *engine)
{
    engine_trim(engine, 0);
    plan_cache_free_contexts(&engine->plans);
    if (engine->weight_cache) {
        weight_cache_trim(engine->weight_cache);
    }
}
