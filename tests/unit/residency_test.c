#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/server/models/residency.h"

enum {
    MOST = 8,
    BUDGET = 1000,
    WORKER = 1, /* the set of the only one */
};

static struct scene {
    struct config config;
    struct models models;
    struct residency residency;
    struct served_model all[MOST];
    struct counters counters[MOST];
    struct queue_entry requests[MOST];
    size_t count;
    int64_t now_ns;
} scene;

static int reset(void **state)
{
    (void)state;
    memset(&scene, 0, sizeof scene);
    scene.config.max_model_bytes = BUDGET;
    scene.models.config = &scene.config;
    TAILQ_INIT(&scene.models.all);
    TAILQ_INIT(&scene.models.alive);
    scene.residency = (struct residency){.models = &scene.models, .local = WORKER};
    return 0;
}

static struct served_model *add(enum model_state state, size_t bytes)
{
    struct served_model *model = &scene.all[scene.count];

    model->name = "model";
    model->state = state;
    model->file_bytes = bytes;
    model->residency =
        (struct model_residency){.hosts = WORKER, .has_estimate = true, .shared_bytes = bytes};
    model->queue.counters = &scene.counters[scene.count++];
    TAILQ_INIT(&model->queue.entries);
    TAILQ_INSERT_TAIL(&scene.models.alive, model, alive_link);
    return model;
}

static void review(void)
{
    (void)residency_review(&scene.residency, ++scene.now_ns);
}

static void send_request(struct served_model *model)
{
    struct queue_entry *entry = &scene.requests[model - scene.all];

    entry->arrived_ns = ++scene.now_ns;
    TAILQ_INSERT_TAIL(&model->queue.entries, entry, link);
    model->residency.in_use = true;
    review();
}

static void make_resident(struct served_model *model)
{
    model->residency.admitted = true;
    model->placement.holders = WORKER;
}

/* The model's load finds too little memory. */
static bool make_room(struct served_model *model)
{
    return residency_make_room(&scene.residency, model, ++scene.now_ns);
}

static void test_a_load_stops_evicting_models_that_keep_coming_back(void **state)
{
    struct served_model *busy[] = {add(MODEL_READY, 100), add(MODEL_READY, 100)};
    struct served_model *model = add(MODEL_READY, 100);

    (void)state;
    send_request(model);
    for (size_t turn = 0; turn <= scene.count; turn++) {
        make_resident(busy[0]);
        make_resident(busy[1]);
        assert_int_equal(make_room(model), turn < scene.count);
    }
    assert_int_equal(scene.counters[0].evictions + scene.counters[1].evictions, scene.count);

    model->placement.retries = 1;
    assert_false(make_room(model));
    model->placement.retries = 0;
    assert_true(make_room(model));
}

static void test_a_load_evicts_neither_itself_nor_a_pinned_model(void **state)
{
    struct served_model *pinned = add(MODEL_READY, 100);
    struct served_model *model = add(MODEL_READY, 100);

    (void)state;
    pinned->settings.pinned = true;
    make_resident(pinned);
    make_resident(model);
    assert_false(make_room(model));
    assert_true(pinned->residency.admitted && model->residency.admitted);
}

static void test_a_slow_first_load_holds_up_only_other_large_new_models(void **state)
{
    struct served_model *slow = add(MODEL_LOADING, BUDGET);
    struct served_model *large = add(MODEL_LOADING, BUDGET / 2);
    struct served_model *idle = add(MODEL_READY, BUDGET / 2);

    (void)state;
    review();
    slow->placement.loaders = WORKER;
    send_request(idle);
    assert_true(slow->residency.admitted);
    assert_false(large->residency.admitted || idle->residency.admitted);

    scene.now_ns += RESIDENCY_SLOW_LOAD_NS;
    review();
    assert_true(slow->residency.admitted && idle->residency.admitted);

    TAILQ_INIT(&idle->queue.entries);
    idle->residency.in_use = false;
    struct served_model *small = add(MODEL_LOADING, BUDGET / 10);
    review();
    assert_true(slow->residency.admitted && small->residency.admitted);
    assert_false(large->residency.admitted || idle->residency.admitted);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_a_load_stops_evicting_models_that_keep_coming_back, reset),
        cmocka_unit_test_setup(test_a_load_evicts_neither_itself_nor_a_pinned_model, reset),
        cmocka_unit_test_setup(test_a_slow_first_load_holds_up_only_other_large_new_models, reset),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
