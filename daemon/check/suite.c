#include "daemon/check/suite.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/check/batch_rule.h"
#include "daemon/check/check_kernel.h"
#include "daemon/check/fusion_generators.h"
#include "daemon/check/layer_generators.h"
#include "daemon/check/node_generators.h"
#include "daemon/check/node_specs.h"
#include "daemon/check/quantized_generators.h"
#include "daemon/check/report.h"
#include "daemon/engine/graph/kernel_call.h"
#include "daemon/registry/thread_pool.h"

#define MAX_DRAWS 2000 /* of a sample that its operators accept */
#define MAX_PASSES 12  /* of a generator that meets signatures which have not run yet */
#define CASE_ROUNDS 4  /* a given case changes only its strides */
#define POOL_ODDS 24   /* other samples only simulate threads, as real ones spin */
#define ORACLE_STAGE "the plugin that declares the operator"

static struct {
    char text[512];
    const struct sample *pair;
} position;

struct source {
    struct source *next;
    struct generator generator;
    bool relevant;
    bool failed;
    bool is_case;
};

struct suite {
    const struct registry *registry;
    const opd_host *threaded;
    const struct suite_options *options;
    const struct subject *subjects;
    size_t failed;
    struct pool pool;
    struct source *sources;
    struct sample pair[2];
};

void suite_report_crash(void)
{
    printf("FAIL crash in %s\n", position.pair ? position.text : "the harness or a plugin");
    for (int member = 0; position.pair && member < 2; member++) {
        sample_print(&position.pair[member], stdout);
    }
}

static uint64_t hash_text(const char *text)
{
    uint64_t hash = 0;

    while (*text) {
        hash = hash * 131 + (unsigned char)*text++;
    }
    return hash;
}

/* ---- A host that runs its threads' tasks one by one, the last first ---- */

struct serial_tasks {
    opd_task *task;
    void *context;
    size_t count;
};

struct simulated_host {
    opd_host host;
    const opd_host *single;
};

static void run_reversed(void *context, size_t index)
{
    const struct serial_tasks *tasks = context;

    tasks->task(tasks->context, tasks->count - 1 - index);
}

static void parallel_serially(const opd_host *host, size_t count, opd_task *task, void *context)
{
    const opd_host *single = ((const struct simulated_host *)host)->single;

    single->parallel(single, count, run_reversed, &(struct serial_tasks){task, context, count});
}

/* ---- What to test, and with what ---- */

static void add_source(struct suite *suite, struct generator generator)
{
    struct source *source = must(pool_allocate(&suite->pool, 1, sizeof *source));

    *source = (struct source){suite->sources, generator, .relevant = true};
    suite->sources = source;
}

static bool has_generator(const struct suite *suite, const struct family *family)
{
    const char *op = family->name;
    bool usual = !family->domain[0] || strcmp(family->domain, OPD_DOMAIN) == 0;

    for (const struct source *source = suite->sources; source; source = source->next) {
        const char *name = source->generator.name;
        const char *domain = strchr(name, ':');

        if (strcspn(name, " ") == strlen(op) && strncmp(name, op, strlen(op)) == 0 &&
            (domain ? !usual && strncmp(domain + 1, family->domain, strlen(family->domain)) == 0
                    : usual)) {
            return true;
        }
    }
    return false;
}

/* A subprocess tests one operator, and need not build the single nodes of others. */
static bool is_other_operator(const struct suite *suite, const char *op, size_t length)
{
    const char *wanted = suite->options->trace ? suite->subjects->kernel->table.op : NULL;

    return wanted && (strlen(wanted) != length || strncmp(wanted, op, length) != 0);
}

static void list_sources(struct suite *suite)
{
    for (const struct generator *generator = layer_generators; generator->name; generator++) {
        add_source(suite, *generator);
    }
    for (const struct generator *generator = quantized_generators; generator->name; generator++) {
        add_source(suite, *generator);
    }
    for (const struct generator *generator = fusion_generators; generator->name; generator++) {
        add_source(suite, *generator);
    }
    for (const char *const *spec = node_specs; *spec; spec++) {
        if (!is_other_operator(suite, *spec, strcspn(*spec, " "))) {
            add_source(suite, (struct generator){*spec, build_from_spec, *spec, 1});
        }
    }
    for (const struct source *source = suite->sources; source; source = source->next) {
        if (has_quantized_form(&source->generator)) {
            struct generator generator = source->generator;

            generator.build = build_quantized_form;
            generator.recipe = &source->generator;
            add_source(suite, generator);
        }
    }
    for (const struct family *family = suite->registry->families; family; family = family->next) {
        if (!family->kernels || is_other_operator(suite, family->name, strlen(family->name)) ||
            has_generator(suite, family)) {
            continue;
        }
        for (const struct declaration *each = family->declarations; each; each = each->next) {
            add_source(suite, (struct generator){family->name, build_pointwise, each, 1});
        }
    }
    for (const struct generator *given = suite->options->cases; given && given->name; given++) {
        add_source(suite, *given);
        suite->sources->is_case = true;
    }
}

/* ---- Rounds ---- */

/* The dtypes of samples that could show something new. Most are float32, so a subprocess goes on
 * until it has met each one that is declared. */
static uint32_t gaps_of(const struct suite *suite, const struct subject *subject)
{
    const opd_kernel *kernel = &subject->kernel->table;
    uint32_t gaps = 0;

    for (size_t i = 0; i < kernel->signature_count; i++) {
        const struct signature_result *result = &subject->results[i];

        if (result->failures == 0 && result->runs == 0) {
            return OPD_ALL_DTYPES;
        }
        if (result->failures == 0 && suite->options->trace) {
            gaps |= leading_operand(&kernel->signatures[i])->dtypes & ~result->dtypes_run;
        }
    }
    return gaps;
}

static uint32_t leading_dtype(const struct node *node)
{
    const opd_node *base = &node->base;

    return OPD_BIT((base->input_count && base->inputs[0] ? base->inputs : base->outputs)[0]->dtype);
}

/* Unless `gaps` is 0, the subject must have a gap in one of those dtypes. */
static bool applies(const struct suite *suite, const struct subject *subject,
                    const struct node *node, uint32_t gaps)
{
    const opd_kernel *kernel = &subject->kernel->table;

    /* The floats of a quantised sample are there for the oracle. */
    bool in_float =
        suite->pair[0].rounding && !kernel_is_quantized(kernel) &&
        !((leading_dtype(node) | OPD_BIT(node_out(node, 0)->base.dtype)) & OPD_BIT(OPD_UINT8));

    return !in_float && strcmp(kernel->op, node->base.op) == 0 &&
           strcmp(kernel->domain, node->base.domain) == 0 &&
           (!gaps || (gaps_of(suite, subject) & gaps));
}

/* With `as_drawn`, a gap must be one that this very sample could fill. */
static bool is_relevant(const struct suite *suite, bool only_gaps, bool as_drawn)
{
    const struct graph *graph = &suite->pair[0].graph;

    for (const struct subject *subject = suite->subjects; subject; subject = subject->next) {
        for (size_t i = 0; i < graph->node_count; i++) {
            uint32_t dtypes = as_drawn ? leading_dtype(graph->nodes[i]) : OPD_ALL_DTYPES;

            if (applies(suite, subject, graph->nodes[i], only_gaps ? dtypes : 0)) {
                return true;
            }
        }
    }
    return false;
}

/* A contiguous signature is the likeliest to be right, so it goes first. */
static void find_baseline(const void *context, struct kernel_test test)
{
    const struct suite *suite = context;

    if (test.pair[0]->expected != EXPECT_UNKNOWN) {
        return;
    }
    test.precision = OPD_FLOAT32;
    for (int only_contiguous = 1; only_contiguous >= 0; only_contiguous--) {
        for (const struct subject *subject = suite->subjects; subject; subject = subject->next) {
            test.kernel = subject->kernel;
            test.results = subject->results;
            for (size_t i = 0; i < subject->kernel->table.signature_count; i++) {
                check_kernel_baseline(&test, i, only_contiguous);
            }
        }
    }
}

static void try_kernel(struct suite *suite, const struct subject *subject, struct kernel_test *test,
                       struct random random)
{
    const struct kernel *kernel = subject->kernel;

    (void)snprintf(position.text, sizeof position.text, "%s %s/%s at node %zu of %s, in %s",
                   kernel->plugin->table.name, kernel->table.op, kernel->table.name, test->node,
                   test->origin, opd_dtype_name(test->precision));
    test->kernel = kernel;
    test->results = subject->results;
    test->random = random_fork(random, hash_text(kernel->table.name) + test->node);
    check_kernel(test);
    if (test->hosts[1]->parallel != parallel_serially) {
        thread_pool_note_awake();
        thread_pool_sleep(suite->threaded);
    }
}

/* A reduced precision changes the samples for good: the oracle must see what the kernel will. */
static bool try_node(struct suite *suite, struct kernel_test *test, struct random random,
                     bool only_gaps)
{
    const struct node *node = suite->pair[0].graph.nodes[test->node];
    bool wide = test->precision == OPD_FLOAT32;
    bool ready = wide;

    for (const struct subject *subject = suite->subjects; subject; subject = subject->next) {
        if (!applies(suite, subject, node, only_gaps ? leading_dtype(node) : 0) ||
            (!wide && !kernel_offers(&subject->kernel->table, test->precision))) {
            continue;
        }
        if (!ready) {
            trace_stage(test->trace, ORACLE_STAGE, &suite->pair[0]);
            if (!sample_round_at(&suite->pair[0], test->node, test->precision) ||
                !sample_round_at(&suite->pair[1], test->node, test->precision)) {
                return false;
            }
            find_baseline(suite, *test);
        }
        ready = true;
        try_kernel(suite, subject, test, random);
    }
    return true;
}

/* Whether the sample is one node, of an operator that the plugin under test declares. */
static bool is_plugins_own(const struct suite *suite, const struct sample *sample)
{
    return suite->options->trace && sample->graph.node_count == 1 &&
           sample->graph.nodes[0]->declaration->plugin == suite->subjects->kernel->plugin;
}

static void try_kernels(struct suite *suite, const char *origin, struct random random,
                        bool only_gaps)
{
    static const opd_dtype precisions[] = {OPD_FLOAT32, OPD_FLOAT16, OPD_BFLOAT16};
    const struct graph *graph = &suite->pair[0].graph;
    const opd_host *single = suite->registry->host;
    bool real_threads = random_one_in(&random, POOL_ODDS);
    struct simulated_host simulated = {real_threads ? *suite->threaded : *single, single};
    struct kernel_test test = {
        .pair = {&suite->pair[0], &suite->pair[1]},
        .hosts = {single, &simulated.host},
        .origin = origin,
        .trace = suite->options->trace,
    };

    simulated.host.driver = single->driver;
    simulated.host.device_index = single->device_index;
    simulated.host.threads = (uint32_t)random_between(&random, 2, 7);
    if (!real_threads) {
        simulated.host.parallel = parallel_serially;
    }
    /* Small samples then meet the edges of cache blocks, as large layers do. */
    if (random_one_in(&random, 2)) {
        simulated.host.cache_bytes[0] = 2048;
        simulated.host.cache_bytes[1] = 16384;
    }
    find_baseline(suite, test);
    for (size_t i = 0; i < COUNT_OF(precisions); i++) {
        test.precision = precisions[i];
        for (test.node = 0; test.node < graph->node_count; test.node++) {
            if (!try_node(suite, &test, random, only_gaps)) {
                return;
            }
        }
    }
    if (is_plugins_own(suite, &suite->pair[0])) {
        batch_rule_check(&test, find_baseline, suite);
    }
}

static bool build_pair(struct suite *suite, const struct generator *generator, struct random seed)
{
    bool valid = true;

    trace_stage(suite->options->trace, "the operator's infer", NULL);
    for (int member = 0; member < 2; member++) {
        sample_init(&suite->pair[member], suite->registry, seed, member);
        if (valid) {
            suite->pair[member].recipe = generator->recipe;
            generator->build(&suite->pair[member]);
            valid = sample_link(&suite->pair[member]);
        }
    }
    return valid;
}

static void fail_source(struct suite *suite, struct source *source, const char *origin)
{
    const char *reason = suite->pair[suite->pair[0].error.status ? 0 : 1].error.message;

    source->failed = true;
    suite->failed++;
    if (!suite->options->trace) {
        printf("FAIL generator %s: no sample is valid. The last: %s\n", origin, reason);
        return;
    }
    for (const struct subject *subject = suite->subjects; subject; subject = subject->next) {
        for (size_t i = 0; i < subject->kernel->table.signature_count; i++) {
            struct signature_result *result = &subject->results[i];

            if (source->generator.build == build_pointwise && result->refusals++ == 0) {
                (void)snprintf(result->refusal, sizeof result->refusal, "%s", reason);
            }
        }
    }
}

/* A plugin under test is no oracle for its own operators. */
static bool find_expected(const struct suite *suite, struct sample *sample)
{
    if (sample->expected == EXPECT_CASE) {
        return true;
    }
    if (is_plugins_own(suite, sample)) {
        sample_leave_unknown(sample);
        return true;
    }
    trace_stage(suite->options->trace, ORACLE_STAGE, sample);
    return sample_evaluate(sample, 0);
}

/* Returns whether such samples give any kernel something to try. */
static bool run_round(struct suite *suite, struct source *source, size_t round, bool only_gaps)
{
    const struct generator *generator = &source->generator;
    struct random seed = {suite->options->seed};
    struct sample *pair = suite->pair;
    char origin[256];

    seed = random_fork(random_fork(seed, hash_text(generator->name)), round);
    (void)snprintf(origin, sizeof origin, "\"%.120s\", seed %" PRIu64 ", round %zu",
                   generator->name, suite->options->seed, round);
    (void)snprintf(position.text, sizeof position.text, "the oracle on %s", origin);
    for (int draw = 1;; draw++) {
        struct random random = random_fork(seed, draw);
        bool valid = build_pair(suite, generator, random);
        bool relevant = valid && is_relevant(suite, only_gaps, false);
        bool wanted = relevant && is_relevant(suite, only_gaps, true);

        if (wanted) {
            valid = find_expected(suite, &pair[0]) && find_expected(suite, &pair[1]);
        }
        if (wanted && valid) {
            try_kernels(suite, source->is_case ? generator->name : origin, random, only_gaps);
        }
        if (!valid && (draw == MAX_DRAWS || source->is_case)) {
            fail_source(suite, source, origin);
        }
        sample_fini(&pair[0]);
        sample_fini(&pair[1]);
        if (valid || source->failed) {
            return valid && relevant;
        }
    }
}

static void run_pass(struct suite *suite, struct source *source, size_t pass)
{
    size_t rounds =
        source->is_case ? CASE_ROUNDS : suite->options->rounds * (size_t)source->generator.weight;

    source->relevant = false;
    for (size_t round = 0; round < rounds && !source->failed; round++) {
        source->relevant |= run_round(suite, source, pass * rounds + round, pass > 0);
    }
}

size_t suite_run(const struct registry *registry, const opd_host *threaded,
                 const struct suite_options *options, const struct subject *subjects)
{
    struct suite suite = {
        .registry = registry, .threaded = threaded, .options = options, .subjects = subjects};

    list_sources(&suite);
    position.pair = suite.pair;
    for (size_t pass = 0; subjects && pass < MAX_PASSES; pass++) {
        for (struct source *source = suite.sources; source; source = source->next) {
            if (source->relevant) {
                run_pass(&suite, source, pass);
            }
        }
    }
    position.pair = NULL;
    pool_fini(&suite.pool);
    return suite.failed;
}
