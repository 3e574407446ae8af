#include "daemon/trial/suite.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/registry/team.h"
#include "daemon/trial/batching.h"

#define MAX_DRAWS 2000 /* of a sample that its operators accept */
#define MAX_PASSES 12  /* of a generator that meets signatures which have not run yet */
#define CASE_ROUNDS 4  /* a given case changes only its strides */
#define POOL_ODDS 24   /* other samples only pretend to have threads, as real ones spin */
#define ORACLE_STAGE "the plugin that declares the operator"

static struct {
    char text[512];
    const struct sample *twins;
} position;

struct source {
    struct source *next;
    struct generator generator;
    bool promising;
    bool barren;
    bool is_case;
};

struct suite {
    const struct registry *registry;
    const opd_host *threaded;
    const struct regimen *regimen;
    const struct subject *subjects;
    size_t barren;
    struct pool pool;
    struct source *sources;
    struct sample twins[2];
};

void suite_report_crash(void)
{
    printf("FAIL crash in %s\n", position.twins ? position.text : "the harness or a plugin");
    for (int twin = 0; position.twins && twin < 2; twin++) {
        sample_print(&position.twins[twin], stdout);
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

/* ---- A host whose threads take turns, the last first ---- */

struct turns {
    opd_task *task;
    void *context;
    size_t count;
};

struct pretence {
    opd_host host;
    const opd_host *single;
};

static void take_turn(void *context, size_t index)
{
    const struct turns *turns = context;

    turns->task(turns->context, turns->count - 1 - index);
}

static void parallel_in_turns(const opd_host *host, size_t count, opd_task *task, void *context)
{
    const opd_host *single = ((const struct pretence *)host)->single;

    single->parallel(single, count, take_turn, &(struct turns){task, context, count});
}

/* ---- What to test, and with what ---- */

static void add_source(struct suite *suite, struct generator generator)
{
    struct source *source = must(pool_allocate(&suite->pool, 1, sizeof *source));

    *source = (struct source){suite->sources, generator, .promising = true};
    suite->sources = source;
}

static bool has_generator(const struct suite *suite, const char *op)
{
    for (const struct source *source = suite->sources; source; source = source->next) {
        const char *name = source->generator.name;

        if (strcspn(name, " ") == strlen(op) && strncmp(name, op, strlen(op)) == 0) {
            return true;
        }
    }
    return false;
}

/* An inquest is about one operator, and need not build the single nodes of others. */
static bool is_beside_the_point(const struct suite *suite, const char *op, size_t length)
{
    const char *wanted = suite->regimen->scene ? suite->subjects->kernel->table.op : NULL;

    return wanted && (strlen(wanted) != length || strncmp(wanted, op, length) != 0);
}

static void list_sources(struct suite *suite)
{
    for (const struct generator *generator = layer_generators; generator->name; generator++) {
        add_source(suite, *generator);
    }
    for (const struct generator *generator = motif_generators; generator->name; generator++) {
        add_source(suite, *generator);
    }
    for (const char *const *recipe = recipes; *recipe; recipe++) {
        if (!is_beside_the_point(suite, *recipe, strcspn(*recipe, " "))) {
            add_source(suite, (struct generator){*recipe, build_recipe, *recipe, 1});
        }
    }
    for (const struct family *family = suite->registry->families; family; family = family->next) {
        if (!family->kernels || is_beside_the_point(suite, family->name, strlen(family->name)) ||
            (!family->domain[0] && has_generator(suite, family->name))) {
            continue;
        }
        for (const struct declaration *each = family->declarations; each; each = each->next) {
            add_source(suite, (struct generator){family->name, build_pointwise, each, 1});
        }
    }
    for (const struct generator *given = suite->regimen->cases; given && given->name; given++) {
        add_source(suite, *given);
        suite->sources->is_case = true;
    }
}

/* ---- Rounds ---- */

/* The dtypes of samples that could show something new. Most are float32, so an inquest goes on
 * until it has met each one that is declared. */
static uint32_t gaps_of(const struct suite *suite, const struct subject *subject)
{
    const opd_kernel *kernel = &subject->kernel->table;
    uint32_t gaps = 0;

    for (size_t i = 0; i < kernel->signature_count; i++) {
        const struct tally *tally = &subject->tallies[i];

        if (tally->failures == 0 && tally->runs == 0) {
            return OPD_ALL_DTYPES;
        }
        if (tally->failures == 0 && suite->regimen->scene) {
            gaps |= leading_operand(&kernel->signatures[i])->dtypes & ~tally->dtypes_run;
        }
    }
    return gaps;
}

/* Unless `gaps` is 0, the subject must have a gap in one of those dtypes. */
static bool applies(const struct suite *suite, const struct subject *subject,
                    const struct node *node, uint32_t gaps)
{
    const opd_kernel *kernel = &subject->kernel->table;

    return strcmp(kernel->op, node->base.op) == 0 &&
           strcmp(kernel->domain, node->base.domain) == 0 &&
           (!gaps || (gaps_of(suite, subject) & gaps));
}

static uint32_t leading_dtype(const struct node *node)
{
    const opd_node *base = &node->base;

    return OPD_BIT((base->input_count && base->inputs[0] ? base->inputs : base->outputs)[0]->dtype);
}

/* With `as_drawn`, a gap must be one that this very sample could fill. */
static bool is_of_interest(const struct suite *suite, bool only_gaps, bool as_drawn)
{
    const struct graph *graph = &suite->twins[0].graph;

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

/* A contiguous signature is the likeliest to be right, so it has the first say. */
static void settle(const void *context, struct trial trial)
{
    const struct suite *suite = context;

    if (trial.twins[0]->truth != TRUTH_UNKNOWN) {
        return;
    }
    trial.precision = OPD_FLOAT32;
    for (int only_contiguous = 1; only_contiguous >= 0; only_contiguous--) {
        for (const struct subject *subject = suite->subjects; subject; subject = subject->next) {
            trial.kernel = subject->kernel;
            trial.tallies = subject->tallies;
            for (size_t i = 0; i < subject->kernel->table.signature_count; i++) {
                trial_settle(&trial, i, only_contiguous);
            }
        }
    }
}

static void try_kernel(struct suite *suite, const struct subject *subject, struct trial *trial,
                       struct random random)
{
    const struct kernel *kernel = subject->kernel;

    (void)snprintf(position.text, sizeof position.text, "%s %s/%s at node %zu of %s, in %s",
                   kernel->plugin->table.name, kernel->table.op, kernel->table.name, trial->node,
                   trial->origin, opd_dtype_name(trial->precision));
    trial->kernel = kernel;
    trial->tallies = subject->tallies;
    trial->random = random_fork(random, hash_text(kernel->table.name) + trial->node);
    trial_run(trial);
    if (trial->hosts[1]->parallel != parallel_in_turns) {
        team_note_woken();
        team_rest(suite->threaded);
    }
}

/* A reduced precision changes the twins for good: the oracle must see what the kernel will. */
static bool try_node(struct suite *suite, struct trial *trial, struct random random, bool only_gaps)
{
    const struct node *node = suite->twins[0].graph.nodes[trial->node];
    bool wide = trial->precision == OPD_FLOAT32;
    bool ready = wide;

    for (const struct subject *subject = suite->subjects; subject; subject = subject->next) {
        if (!applies(suite, subject, node, only_gaps ? leading_dtype(node) : 0) ||
            (!wide && !kernel_offers(&subject->kernel->table, trial->precision))) {
            continue;
        }
        if (!ready) {
            scene_enter(trial->scene, ORACLE_STAGE, &suite->twins[0]);
            if (!sample_round_at(&suite->twins[0], trial->node, trial->precision) ||
                !sample_round_at(&suite->twins[1], trial->node, trial->precision)) {
                return false;
            }
            settle(suite, *trial);
        }
        ready = true;
        try_kernel(suite, subject, trial, random);
    }
    return true;
}

/* Whether the sample is one node, of an operator that the plugin in an inquest declares. */
static bool is_plugins_own(const struct suite *suite, const struct sample *sample)
{
    return suite->regimen->scene && sample->graph.node_count == 1 &&
           sample->graph.nodes[0]->declaration->plugin == suite->subjects->kernel->plugin;
}

static void try_kernels(struct suite *suite, const char *origin, struct random random,
                        bool only_gaps)
{
    static const opd_dtype precisions[] = {OPD_FLOAT32, OPD_FLOAT16, OPD_BFLOAT16};
    const struct graph *graph = &suite->twins[0].graph;
    const opd_host *single = suite->registry->host;
    bool real_threads = random_one_in(&random, POOL_ODDS);
    struct pretence pretence = {real_threads ? *suite->threaded : *single, single};
    struct trial trial = {
        .twins = {&suite->twins[0], &suite->twins[1]},
        .hosts = {single, &pretence.host},
        .origin = origin,
        .scene = suite->regimen->scene,
    };

    pretence.host.driver = single->driver;
    pretence.host.device_index = single->device_index;
    pretence.host.threads = (uint32_t)random_between(&random, 2, 7);
    if (!real_threads) {
        pretence.host.parallel = parallel_in_turns;
    }
    /* Small samples then meet the edges of cache blocks, as large layers do. */
    if (random_one_in(&random, 2)) {
        pretence.host.cache_bytes[0] = 2048;
        pretence.host.cache_bytes[1] = 16384;
    }
    settle(suite, trial);
    for (size_t i = 0; i < COUNT_OF(precisions); i++) {
        trial.precision = precisions[i];
        for (trial.node = 0; trial.node < graph->node_count; trial.node++) {
            if (!try_node(suite, &trial, random, only_gaps)) {
                return;
            }
        }
    }
    if (is_plugins_own(suite, &suite->twins[0])) {
        batching_check(&trial, settle, suite);
    }
}

static bool build_twins(struct suite *suite, const struct generator *generator, struct random seed)
{
    bool valid = true;

    scene_enter(suite->regimen->scene, "the operator's infer", NULL);
    for (int twin = 0; twin < 2; twin++) {
        sample_init(&suite->twins[twin], suite->registry, seed, twin);
        if (valid) {
            generator->build(&suite->twins[twin], generator->data);
            valid = sample_link(&suite->twins[twin]);
        }
    }
    return valid;
}

static void give_up(struct suite *suite, struct source *source, const char *origin)
{
    const char *reason = suite->twins[suite->twins[0].error.status ? 0 : 1].error.message;

    source->barren = true;
    suite->barren++;
    if (!suite->regimen->scene) {
        printf("FAIL generator %s: no sample is valid. The last: %s\n", origin, reason);
        return;
    }
    for (const struct subject *subject = suite->subjects; subject; subject = subject->next) {
        for (size_t i = 0; i < subject->kernel->table.signature_count; i++) {
            struct tally *tally = &subject->tallies[i];

            if (source->generator.build == build_pointwise && tally->refusals++ == 0) {
                (void)snprintf(tally->refusal, sizeof tally->refusal, "%s", reason);
            }
        }
    }
}

/* A plugin on trial is not believed about its own operators. */
static bool find_truth(const struct suite *suite, struct sample *sample)
{
    if (sample->truth == TRUTH_GIVEN) {
        return true;
    }
    if (is_plugins_own(suite, sample)) {
        sample_leave_unknown(sample);
        return true;
    }
    scene_enter(suite->regimen->scene, ORACLE_STAGE, sample);
    return sample_evaluate(sample);
}

/* Returns whether such samples give any kernel something to try. */
static bool run_round(struct suite *suite, struct source *source, size_t round, bool only_gaps)
{
    const struct generator *generator = &source->generator;
    struct random seed = {suite->regimen->seed};
    struct sample *twins = suite->twins;
    char origin[256];

    seed = random_fork(random_fork(seed, hash_text(generator->name)), round);
    (void)snprintf(origin, sizeof origin, "\"%.120s\", seed %" PRIu64 ", round %zu",
                   generator->name, suite->regimen->seed, round);
    (void)snprintf(position.text, sizeof position.text, "the oracle on %s", origin);
    for (int draw = 1;; draw++) {
        struct random random = random_fork(seed, draw);
        bool valid = build_twins(suite, generator, random);
        bool promising = valid && is_of_interest(suite, only_gaps, false);
        bool wanted = promising && is_of_interest(suite, only_gaps, true);

        if (wanted) {
            valid = find_truth(suite, &twins[0]) && find_truth(suite, &twins[1]);
        }
        if (wanted && valid) {
            try_kernels(suite, source->is_case ? generator->name : origin, random, only_gaps);
        }
        if (!valid && (draw == MAX_DRAWS || source->is_case)) {
            give_up(suite, source, origin);
        }
        sample_fini(&twins[0]);
        sample_fini(&twins[1]);
        if (valid || source->barren) {
            return valid && promising;
        }
    }
}

static void run_pass(struct suite *suite, struct source *source, size_t pass)
{
    size_t rounds =
        source->is_case ? CASE_ROUNDS : suite->regimen->rounds * (size_t)source->generator.weight;

    source->promising = false;
    for (size_t round = 0; round < rounds && !source->barren; round++) {
        source->promising |= run_round(suite, source, pass * rounds + round, pass > 0);
    }
}

size_t suite_run(const struct registry *registry, const opd_host *threaded,
                 const struct regimen *regimen, const struct subject *subjects)
{
    struct suite suite = {
        .registry = registry, .threaded = threaded, .regimen = regimen, .subjects = subjects};

    list_sources(&suite);
    position.twins = suite.twins;
    for (size_t pass = 0; subjects && pass < MAX_PASSES; pass++) {
        for (struct source *source = suite.sources; source; source = source->next) {
            if (source->promising) {
                run_pass(&suite, source, pass);
            }
        }
    }
    position.twins = NULL;
    pool_fini(&suite.pool);
    return suite.barren;
}
