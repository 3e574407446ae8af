/* Runs of one model that overlap, pause, are cancelled or lose their plan. Each must give the bits
 * of a run that was alone. `tests/run --tsan` also runs this under TSan. */
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#include <opd/tensor.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/engine/model/run.h"
#include "daemon/registry/host.h"
#include "daemon/registry/thread_pool.h"

enum {
    CHANNELS = 16,
    SIDE = 20,
    ELEMENTS = CHANNELS * SIDE * SIDE,
    MOST_BYTES = ELEMENTS * 4 * sizeof(int64_t), /* of NonZero's output */
    THREADS = 3,
    RUNS = 30,
};

static opd_host host;
static struct registry registry;
static struct engine engine;

/* ---- Echo copies its input by way of its packing, so its kernel is not reentrant ---- */

static atomic_int packings;
static atomic_int echoes;
static atomic_bool *set_by_echo;

static opd_status infer_echo(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *input = node->inputs[0];

    return value_set_shape(value_of(outputs[0]), input->dtype, input->rank, input->shape, error);
}

static opd_status supports_echo(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    (void)call;
    (void)error;
    estimate->cost = 1e5; /* enough for the thread pool */
    return OPD_OK;
}

static opd_status prepare_echo(opd_call *call, opd_error *error)
{
    call->packing = malloc(MOST_BYTES);
    packings++;
    return call->packing ? OPD_OK : FAIL_NO_MEMORY(error);
}

static void release_echo(const opd_host *lender, void *packing)
{
    (void)lender;
    free(packing);
    packings--;
}

static opd_status bind_echo(opd_call *call, opd_error *error)
{
    (void)error;
    memset(call->packing, 0xff, MOST_BYTES);
    return OPD_OK;
}

static void yield(void *context, size_t index)
{
    (void)context;
    (void)index;
    (void)sched_yield();
}

static opd_status run_echo(const opd_call *call, opd_error *error)
{
    size_t bytes = opd_tensor_bytes(call->inputs[0]);

    (void)error;
    memcpy(call->packing, call->inputs[0]->data, bytes);
    call->host->parallel(call->host, 2, yield, NULL);
    memcpy(call->outputs[0]->data, call->packing, bytes);
    echoes++;
    if (set_by_echo) {
        *set_by_echo = true;
    }
    return OPD_OK;
}

static const opd_operand operands[] = {
    {.dtypes = OPD_ALL_DTYPES},
    {.dtypes = OPD_ALL_DTYPES, .flags = OPD_OPERAND_PACKED},
};
static const opd_operator echo = {
    .size = sizeof echo,
    .name = "Echo",
    .min_inputs = 1,
    .max_inputs = 2,
    .max_outputs = 1,
    .infer = infer_echo,
};
static const opd_kernel echo_kernel = {
    .size = sizeof echo_kernel,
    .name = "echo",
    .op = "Echo",
    .signatures = &(const opd_signature){operands, 2, operands, 1},
    .signature_count = 1,
    .supports = supports_echo,
    .prepare = prepare_echo,
    .release = release_echo,
    .bind = bind_echo,
    .run = run_echo,
};
static const opd_table echo_table = {sizeof echo_table, &echo, 1, &echo_kernel, 1};
static const opd_plugin echo_plugin = {
    .size = sizeof echo_plugin,
    .abi_version = OPD_ABI_VERSION,
    .name = "echo",
    .tables = (const opd_table *const[]){&echo_table, NULL},
};

/* ---- Models and requests ---- */

static void fill_random(float *data, size_t count, uint64_t seed)
{
    for (size_t i = 0; i < count; i++) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        data[i] = (float)(seed >> 40) / (1 << 24) - 0.5F;
    }
}

static struct value *add_node(struct graph *graph, const char *op, const struct value *first,
                              const struct value *second)
{
    struct node *node = graph_add_node(graph, registry_find(&registry, "", op, 17), 17, op, 2, 1);
    opd_error error;

    node->inputs[0] = &first->base;
    node->inputs[1] = second ? &second->base : NULL;
    node_set_output(node, 0, graph_add_value(graph, op));
    assert_int_equal(node_check(node, &error), OPD_OK);
    return node_out(node, 0);
}

static struct value *add_conv(struct graph *graph, const struct value *input, int64_t size)
{
    const int64_t shape[] = {CHANNELS, CHANNELS, size, size};
    struct value *weights = graph_add_value(graph, "w");
    opd_error error;

    assert_int_equal(value_set_shape(weights, OPD_FLOAT32, 4, shape, &error), OPD_OK);
    assert_int_equal(value_set_constant(weights, constant_new(value_bytes(weights)), &error),
                     OPD_OK);
    fill_random(weights->constant->data, value_bytes(weights) / sizeof(float), (uint64_t)size);
    return add_node(graph, "Conv", input, weights);
}

/* It has two Echo steps. With two stages, each has one of them, and a plan for its weights. */
static struct model *new_model(size_t stages)
{
    struct model *model = model_new(&engine);
    struct graph *graph = &model->graph;
    struct value *x = graph_add_value(graph, "x");
    opd_error error;
    struct value *weights = graph_add_constant(graph, "e", OPD_UINT8, 1, (int64_t[]){64}, &error);

    assert_true(graph_add_input(graph, x));
    x = add_node(graph, "Echo", add_conv(graph, x, 3), NULL);
    x = add_node(graph, "Add", add_node(graph, "Softmax", x, NULL), add_conv(graph, x, 1));
    x = add_node(graph, "Relu", add_node(graph, "Sin", x, NULL), NULL);
    assert_non_null(weights);
    memset(weights->constant->data, 0, value_bytes(weights));
    x = add_node(graph, "Echo", stages == 2 ? add_node(graph, "NonZero", x, NULL) : x, weights);
    assert_true(graph_add_output(graph, add_node(graph, "Add", x, x)));
    assert_int_equal(model_finish_op(model, &error), OPD_OK);
    assert_int_equal(model->stage_count, stages);
    return model;
}

struct result {
    size_t bytes;
    _Alignas(int64_t) char data[MOST_BYTES];
};

/* By the count of stages less one, and by the seed of the input. */
static struct result expected[2][THREADS];

static opd_status begin(struct run *run, struct model *model, size_t seed)
{
    float data[ELEMENTS];
    opd_tensor input;
    struct query query = {.inputs = &input};
    opd_error error;

    fill_random(data, ELEMENTS, seed);
    (void)opd_tensor_init(&input, data, OPD_FLOAT32, 4, (int64_t[]){1, CHANNELS, SIDE, SIDE},
                          OPD_CONTIGUOUS, NULL);
    query_preserve(&query, 1);
    opd_status status = run_begin(run, model, &query, (struct run_options){0}, &error);
    if (!status) {
        run_gather(run, 0, &input, 0);
    }
    return status;
}

/* Runs the steps that are left and ends the run. The result is empty after any failure. */
static void complete(struct run *run, struct result *result)
{

    opd_error error;

    result->bytes = 0;
    if (run->context && !run_steps(run, &error) && run->context->outcome == RUN_DONE &&
        !run_finish(run, &error)) {
        opd_tensor from = run_output(run, 0);
        opd_tensor to;

        (void)opd_tensor_init(&to, result->data, from.dtype, from.rank, from.shape, OPD_CONTIGUOUS,
                              NULL);
        run_scatter(run, 0, &to, &from);
        result->bytes = opd_tensor_bytes(&to);
    }
    run_end(run);
}

static bool completes_rightly(struct run *run, size_t seed)
{
    const struct result *right = &expected[run->model->stage_count - 1][seed];
    struct result result;

    complete(run, &result);
    return result.bytes == right->bytes && memcmp(result.data, right->data, right->bytes) == 0;
}

static bool runs_rightly(struct model *model, size_t seed, bool single_thread)
{
    struct run_control control = {.single_thread = single_thread};
    struct run run;

    thread_pool_enter(&host, &control);
    (void)begin(&run, model, seed);
    bool right = completes_rightly(&run, seed);
    thread_pool_leave();
    return right;
}

static enum run_outcome advance(struct run *run)
{

    opd_error error;

    assert_int_equal(run_steps(run, &error), OPD_OK);
    return run->context->outcome;
}

/* ---- Tests ---- */

struct runner {
    pthread_t thread;
    struct model *model;
    size_t seed;
    bool evicts;
    int right;
};

static void *run_many(void *argument)
{
    struct runner *runner = argument;
    struct plan_set *plans = &runner->model->plans;

    for (int i = 0; i < RUNS; i++) {
        /* The first has the pool, the second its own thread, and the third tries both. */
        runner->right += runs_rightly(runner->model, runner->seed,
                                      runner->seed == 1 || (runner->seed == 2 && i % 2));
        if (runner->evicts) {
            (void)pthread_mutex_lock(&plans->lock);
            plan_set_clear(plans);
            (void)pthread_mutex_unlock(&plans->lock);
            engine_trim(&engine, 0);
        }
    }
    return NULL;
}

/* The model is new, so the threads also plan and bind at once. */
static void run_side_by_side(bool evicts)
{
    for (size_t stages = 1; stages <= 2; stages++) {
        struct model *model = new_model(stages);
        struct runner runners[THREADS];

        for (size_t i = 0; i < THREADS; i++) {
            runners[i] = (struct runner){.model = model, .seed = i, .evicts = evicts && i > 0};
            assert_int_equal(pthread_create(&runners[i].thread, NULL, run_many, &runners[i]), 0);
        }
        for (size_t i = 0; i < THREADS; i++) {
            assert_int_equal(pthread_join(runners[i].thread, NULL), 0);
        }
        for (size_t i = 0; i < THREADS; i++) {
            assert_int_equal(runners[i].right, RUNS);
        }
        assert_true(evicts || packings == 2);
        model_free(model);
        assert_int_equal(packings, 0);
    }
}

static void runs_side_by_side_share_weights_and_give_the_same_bits(void **state)
{
    (void)state;
    run_side_by_side(false);
}

static void plans_may_be_evicted_while_they_run(void **state)
{
    (void)state;
    run_side_by_side(true);
}

/* Another run of the same model passes, and then the paused one goes on with other threads. */
static void let_another_pass(struct run_control *control, bool at_checkpoint)
{
    struct runner *runner = control->context;

    assert_true(at_checkpoint);
    set_by_echo = NULL;
    assert_int_equal(pthread_create(&runner->thread, NULL, run_many, runner), 0);
    assert_int_equal(pthread_join(runner->thread, NULL), 0);
    control->single_thread = !control->single_thread;
    control->pause = false;
    set_by_echo = &control->pause;
}

static void a_run_pauses_for_another_and_resumes_with_the_same_bits(void **state)
{
    (void)state;
    for (size_t stages = 1; stages <= 2; stages++) {
        struct runner runner = {.model = new_model(stages), .seed = 2};
        struct run_control control = {.pause = true, .wait = let_another_pass, .context = &runner};
        struct run run;

        thread_pool_enter(&host, &control);
        assert_int_equal(begin(&run, runner.model, 0), OPD_OK);
        assert_true(completes_rightly(&run, 0));
        thread_pool_leave();
        set_by_echo = NULL;
        assert_int_equal(runner.right, 3 * RUNS);
        model_free(runner.model);
    }
}

static void a_cancelled_run_stops_and_its_context_serves_the_next(void **state)
{
    (void)state;
    for (size_t stages = 1; stages <= 2; stages++) {
        struct model *model = new_model(stages);
        struct run_control control = {0};
        struct run run;

        thread_pool_enter(&host, &control);
        assert_int_equal(begin(&run, model, 0), OPD_OK);
        const struct context *context = run.context;
        echoes = 0;
        set_by_echo = &control.cancel;
        assert_int_equal(advance(&run), RUN_CANCELLED);
        assert_int_equal(echoes, 1);
        set_by_echo = NULL;
        run_end(&run);
        thread_pool_leave();

        size_t balance = memory_balance();
        assert_int_equal(begin(&run, model, 1), OPD_OK);
        assert_ptr_equal(run.context, context);
        assert_int_equal(memory_balance(), balance);
        assert_true(completes_rightly(&run, 1));
        model_free(model);
    }
}

static void a_model_that_is_freed_lasts_until_its_run_ends(void **state)
{
    (void)state;
    for (size_t stages = 1; stages <= 2; stages++) {
        struct model *model = new_model(stages);
        struct run run;

        assert_int_equal(begin(&run, model, 2), OPD_OK);
        model_free(model);
        engine_trim(&engine, 0);
        assert_true(packings > 0);
        assert_true(completes_rightly(&run, 2));
        assert_int_equal(packings, 0);
    }
}

static int set_up(void **state)
{
    static const char *const files[] = {BUILD_FOLDER "/.libs/reference.so",
                                        BUILD_FOLDER "/.libs/simd.so"};
    opd_error error;
    struct run run;

    (void)state;
    assert_int_equal(host_init(&host, 2, 0, &error), OPD_OK);
    registry_init(&registry, &host);
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        assert_int_equal(registry_load_file(&registry, files[i], &error), OPD_OK);
    }
    assert_int_equal(registry_add(&registry, &echo_plugin, &error), OPD_OK);
    for (const struct plugin *plugin = registry.plugins; plugin; plugin = plugin->next) {
        assert_null(plugin->reason);
    }
    engine_init(&engine, &registry, SIZE_MAX);
    for (size_t stages = 1; stages <= 2; stages++) {
        struct model *model = new_model(stages);

        for (size_t seed = 0; seed < THREADS; seed++) {
            assert_int_equal(begin(&run, model, seed), OPD_OK);
            complete(&run, &expected[stages - 1][seed]);
            assert_true(expected[stages - 1][seed].bytes > ELEMENTS);
        }
        assert_true(memcmp(expected[stages - 1][0].data, expected[stages - 1][1].data, ELEMENTS) !=
                        0 ||
                    expected[stages - 1][0].bytes != expected[stages - 1][1].bytes);
        model_free(model);
    }
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    engine_fini(&engine);
    registry_fini(&registry);
    host_fini(&host);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(runs_side_by_side_share_weights_and_give_the_same_bits),
        cmocka_unit_test(plans_may_be_evicted_while_they_run),
        cmocka_unit_test(a_run_pauses_for_another_and_resumes_with_the_same_bits),
        cmocka_unit_test(a_cancelled_run_stops_and_its_context_serves_the_next),
        cmocka_unit_test(a_model_that_is_freed_lasts_until_its_run_ends),
    };

    return cmocka_run_group_tests(tests, set_up, tear_down);
}
