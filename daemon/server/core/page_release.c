#include "daemon/server/core/page_release.h"

#include "daemon/base/clock.h"
#include "daemon/base/size.h"

enum {
    STEP_NS = 500000, /* in each turn of the loop */
    LINGER_MS = 1000,
    TRIM_DELAY_MS = 2000, /* after the last big request or reply */
    WARM_SHARE = 32,      /* of the budget, for each pool */
};

void page_release_init(struct page_release *release, struct memory_budget *memory, uv_loop_t *loop)
{
    size_t share = size_align(memory->config->max_memory_bytes / WARM_SHARE, SHM_CHUNK);
    void *handles[] = {&release->step, &release->linger, &release->trim};

    release->memory = memory;
    memory->requests.warm = size_min(SHM_WARM, share);
    memory->replies.warm = memory->requests.warm;
    (void)uv_idle_init(loop, &release->step);
    (void)uv_timer_init(loop, &release->linger);
    (void)uv_timer_init(loop, &release->trim);
    for (size_t i = 0; i < COUNT_OF(handles); i++) {
        uv_handle_set_data(handles[i], release);
        uv_unref(handles[i]);
    }
}

/* The rest is for what arrives before the release has caught up. */
static bool is_nearly_full(const struct memory_budget *memory)
{
    return shm_pool_footprint(&memory->requests) + shm_pool_footprint(&memory->replies) >
           memory->config->max_memory_bytes / 8 * 7;
}

static void on_step(uv_idle_t *idle)
{
    struct page_release *release = idle->data;
    struct memory_budget *memory = release->memory;
    int64_t end_ns = clock_ns() + STEP_NS;

    while (clock_ns() < end_ns) {
        if (!(release->thorough || is_nearly_full(memory)) ||
            !(shm_pool_release(&memory->replies) || shm_pool_release(&memory->requests))) {
            release->thorough = false;
            (void)uv_idle_stop(idle);
            return;
        }
    }
}

static void on_linger(uv_timer_t *timer)
{
    struct page_release *release = timer->data;

    release->thorough = true;
    (void)uv_idle_start(&release->step, on_step);
}

static void on_trim(uv_timer_t *timer)
{
    struct page_release *release = timer->data;

    shm_pool_trim(&release->memory->requests);
    shm_pool_trim(&release->memory->replies);
    on_linger(timer);
}

void page_release_check(struct page_release *release)
{
    struct memory_budget *memory = release->memory;

    if (!memory) {
        return;
    }
    if (memory->requests.untrimmed || memory->replies.untrimmed) {
        memory->requests.untrimmed = false;
        memory->replies.untrimmed = false;
        (void)uv_timer_start(&release->trim, on_trim, TRIM_DELAY_MS, 0);
    }
    if (memory->requests.dirty_end + memory->replies.dirty_end == 0) {
        return;
    }
    if (is_nearly_full(memory)) {
        (void)uv_idle_start(&release->step, on_step);
    }
    if (!uv_is_active((uv_handle_t *)&release->linger)) {
        (void)uv_timer_start(&release->linger, on_linger, LINGER_MS, 0);
    }
}
