/* cuDNN is asked for the fused graph by its heuristics and then by its fallback list, and the same
 * for the convolution alone. Its first answer is not always good: for a fused depthwise layer it
 * names its plain reference engine. So the first few of both graphs are timed. */
#include "plugins/cudnn/search.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

#include "plugins/cudnn/benchmark.h"
#include "plugins/cudnn/gpu.h"

#define MOST_IDLE_PLANS 256

/* Of the best time so far, which an engine must beat; noise should not overrule the heuristics. */
#define MOST_TIME_RATIO 0.95

/* The fallback engines are plain loops, which beat a second pass only in a tiny layer. */
#define MOST_FUSED_FALLBACK_MACS 1e7

/* Compiling an engine takes a second or so, which only a pass over this many elements repays. */
#define LEAST_COMPILED_ELEMENTS (1 << 22)

/* An engine may want room to convert its tensors, and some more, but not to unfold them. */
#define SPARE_WORKSPACE_BYTES ((size_t)256 << 20)

struct entry {
    struct conv_plan plan; /* first, so that a plan leads to its entry */
    struct conv_problem problem;
    struct entry *next;
    size_t users;
};

struct search {
    const opd_host *host;
    const struct conv_problem *problem;
    struct conv_benchmark benchmark;
    bool timed;
    struct conv_plan best;
    int64_t best_ns;
    opd_error refusal; /* the last */
};

/* A search takes long, and must not hold up those who only look into the list. */
static pthread_mutex_t searching = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;
static struct entry *entries; /* the last used first */

/* ---- The search ---- */

static bool is_exact_enough(const struct conv_problem *problem, bool fused,
                            const struct engine_facts *engine)
{
    uint32_t forbidden = OPD_BIT(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) |
                         OPD_BIT(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) |
                         OPD_BIT(CUDNN_NUMERICAL_NOTE_FFT) | OPD_BIT(CUDNN_NUMERICAL_NOTE_WINOGRAD);

    if (problem->dtype == OPD_FLOAT32 && !problem->tf32) {
        forbidden |= OPD_BIT(CUDNN_NUMERICAL_NOTE_TENSOR_CORE) |
                     OPD_BIT(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION);
    }
    /* An engine's activation may lose NaN, unless it promises otherwise. */
    uint32_t needed = fused ? OPD_BIT(CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP) : 0;

    return (engine->numerical & (forbidden | needed)) == needed;
}

static void drop_engine(struct conv_plan *plan)
{
    descriptor_free(plan->execution);
    descriptor_free(plan->configuration);
    plan->execution = plan->configuration = NULL;
}

/* Builds the plan and times it. It owns *configuration from then on, if it is the best so far. */
static opd_status try_engine(struct search *search, struct conv_plan plan,
                             descriptor *configuration)
{
    const struct conv_problem *problem = search->problem;
    size_t elements = (size_t)(count_of(problem, problem->x) + count_of(problem, problem->w) +
                               count_of(problem, problem->y));
    opd_error *error = &search->refusal;
    opd_status status = OPD_OK;
    int64_t ns = 0;

    TRY(execution_new(&plan.execution, &plan.workspace_bytes, *configuration, error));
    if (plan.workspace_bytes > SPARE_WORKSPACE_BYTES + 2 * sizeof(float) * elements) {
        status = OPD_FAIL(error, OPD_UNSUPPORTED, "an engine wants a workspace of %zu bytes",
                          plan.workspace_bytes);
    } else if (search->timed) {
        status = benchmark_time(&search->benchmark, &plan, &ns, error);
    }
    if (status ||
        (search->best.execution && (double)ns >= MOST_TIME_RATIO * (double)search->best_ns)) {
        drop_engine(&plan);
        return status;
    }
    drop_engine(&search->best);
    search->best = plan;
    search->best.configuration = *configuration;
    search->best_ns = ns;
    *configuration = NULL;
    return OPD_OK;
}

/* Returns whether any engine of the list works. */
static bool try_list(struct search *search, const struct conv_graph *graph,
                     cudnnBackendHeurMode_t mode)
{
    const struct conv_problem *problem = search->problem;
    bool may_compile = count_of(problem, problem->y) >= LEAST_COMPILED_ELEMENTS;
    bool is_fallback = mode == CUDNN_HEUR_MODE_FALLBACK;
    int wanted = search->timed && !is_fallback ? gpu.trials : 1;
    int found = 0;
    struct suggestions list;

    (void)suggestions_init(&list, graph, mode, &search->refusal);
    for (int64_t i = 0; i < list.count && found < wanted; i++) {
        struct engine_facts engine;

        if (engine_read(&engine, list.configurations[i], &search->refusal) ||
            !is_exact_enough(problem, graph->fused, &engine)) {
            continue;
        }
        if (engine.behavior & OPD_BIT(CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION)) {
            if (!may_compile) {
                continue;
            }
            may_compile = false;
        }
        struct conv_plan plan = {
            .graph = *graph, .engine = engine.index, .is_fallback = is_fallback};

        found += try_engine(search, plan, &list.configurations[i]) == OPD_OK;
    }
    suggestions_fini(&list);
    return found > 0;
}

static bool is_tiny(const struct conv_problem *problem)
{
    double macs = (double)count_of(problem, problem->y) *
                  (double)opd_shape_count(1 + problem->axes, problem->w + 1);

    return macs <= MOST_FUSED_FALLBACK_MACS;
}

static void try_graph(struct search *search, bool fused)
{
    const struct conv_problem *problem = search->problem;
    struct conv_graph previous = search->best.graph;
    struct conv_graph graph;

    if (!graph_init(&graph, problem, fused, &search->refusal) &&
        !try_list(search, &graph, CUDNN_HEUR_MODE_A) && (!fused || is_tiny(problem))) {
        (void)try_list(search, &graph, CUDNN_HEUR_MODE_FALLBACK);
    }
    bool is_best = search->best.execution && search->best.graph.fused == fused;

    graph_fini(is_best ? &previous : &graph);
}

static void try_graphs(struct search *search)
{
    /* Often only the plain engine both fuses and keeps NaN, so it is not taken on trust. */
    if (search->problem->has_post_ops && (search->timed || is_tiny(search->problem))) {
        try_graph(search, true);
    }
    if (search->timed || !search->best.execution) {
        try_graph(search, false);
    }
}

static void note_choice(const struct search *search)
{
    const struct conv_problem *problem = search->problem;
    const struct conv_plan *plan = &search->best;
    const int64_t *shapes[] = {problem->x, problem->w};
    char text[2][128] = {""};
    char time[32] = "not timed";

    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        for (int axis = 0, used = 0; axis < 2 + problem->axes; axis++) {
            used += snprintf(text[i] + used, sizeof text[i] - (size_t)used, "%s%" PRId64,
                             axis ? "x" : "", shapes[i][axis]);
        }
    }
    if (search->timed) {
        (void)snprintf(time, sizeof time, "%.1f us", (double)search->best_ns / 1e3);
    }
    note(search->host, OPD_LOG_DEBUG, "%s * %s, %s, %s: %s, %s engine %" PRId64 ", %s", text[0],
         text[1], problem->tf32 ? "tf32" : opd_dtype_name(problem->dtype),
         problem->channels_last ? "channels-last" : "contiguous",
         plan->graph.fused       ? "fused"
         : problem->has_post_ops ? "unfused"
                                 : "alone",
         plan->is_fallback ? "fallback" : "heuristic", plan->engine, time);
}

static opd_status find_plan(const opd_host *host, const struct conv_problem *problem,
                            struct conv_plan *plan, opd_error *error)
{
    struct search search = {.host = host, .problem = problem};

    TRY(gpu_enter(error));
    opd_error_set(&search.refusal, OPD_UNSUPPORTED, "it suggests none that is exact enough");
    if (gpu.trials > 0) {
        search.timed = benchmark_init(&search.benchmark, host, problem, &search.refusal) == OPD_OK;
        if (search.timed) {
            try_graphs(&search);
        }
        benchmark_fini(&search.benchmark);
    }
    if (driver.is_lost(host)) {
        drop_engine(&search.best);
        graph_fini(&search.best.graph);
        return OPD_FAIL(error, OPD_INTERNAL, "the GPU failed: %.1900s", search.refusal.message);
    }
    /* Timing needs memory of its own, and the plan may yet fit without it. */
    if (!search.best.execution) {
        search.timed = false;
        try_graphs(&search);
    }
    if (!search.best.execution) {
        return OPD_FAIL(error, search.refusal.status,
                        "cuDNN has no engine for this convolution: %.1900s",
                        search.refusal.message);
    }
    note_choice(&search);
    *plan = search.best;
    return OPD_OK;
}

/* ---- The plans that have been found ---- */

static struct entry *use_entry(const struct conv_problem *problem)
{
    struct entry **link = &entries;

    pthread_mutex_lock(&listing);
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): problems start zeroed */
    while (*link && memcmp(&(*link)->problem, problem, sizeof *problem) != 0) {
        link = &(*link)->next;
    }
    struct entry *entry = *link;

    if (entry) {
        *link = entry->next;
        entry->next = entries;
        entries = entry;
        entry->users++;
    }
    pthread_mutex_unlock(&listing);
    return entry;
}

static opd_status add_entry(const opd_host *host, const struct conv_problem *problem,
                            struct entry **added, opd_error *error)
{
    struct entry *entry = calloc(1, sizeof *entry);
    opd_status status = entry ? find_plan(host, problem, &entry->plan, error) : NO_MEMORY(error);

    if (status) {
        free(entry);
        return status;
    }
    memcpy(&entry->problem, problem, sizeof *problem);
    entry->users = 1;
    pthread_mutex_lock(&listing);
    entry->next = entries;
    entries = *added = entry;
    pthread_mutex_unlock(&listing);
    return OPD_OK;
}

opd_status plan_acquire(const opd_host *host, const struct conv_problem *problem,
                        const struct conv_plan **plan, opd_error *error)
{
    struct entry *entry = use_entry(problem);
    opd_status status = OPD_OK;

    if (!entry) {
        pthread_mutex_lock(&searching);
        entry = use_entry(problem);
        status = entry ? OPD_OK : add_entry(host, problem, &entry, error);
        pthread_mutex_unlock(&searching);
    }
    *plan = status ? NULL : &entry->plan;
    return status;
}

/* Some outlive their users, since run_op binds anew for every request. */
static void keep_idle(size_t most)
{
    size_t idle = 0;

    for (struct entry **link = &entries; *link;) {
        struct entry *entry = *link;

        if (entry->users > 0 || idle++ < most) {
            link = &entry->next;
            continue;
        }
        *link = entry->next;
        drop_engine(&entry->plan);
        graph_fini(&entry->plan.graph);
        free(entry);
    }
}

void plan_release(const struct conv_plan *plan)
{
    (void)gpu_enter(NULL);
    pthread_mutex_lock(&listing);
    ((struct entry *)plan)->users--;
    keep_idle(MOST_IDLE_PLANS);
    pthread_mutex_unlock(&listing);
}

void plans_forget(void)
{
    pthread_mutex_lock(&listing);
    keep_idle(0);
    pthread_mutex_unlock(&listing);
}
