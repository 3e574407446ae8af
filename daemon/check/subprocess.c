#include "daemon/check/subprocess.h"

#include <assert.h>
#include <errno.h>
#include <opd/tensor.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "daemon/check/guarded_buffer.h"
#include "daemon/check/report.h"
#include "daemon/registry/host.h"

enum {
    ROUNDS = 16,
    THREADS = 2,
    LONGEST_STAGE_S = 20, /* samples are small, and take milliseconds */
};

/* What a child leaves for its parent. */
struct child_report {
    struct stage_trace trace;
    bool finished;
    bool touched_guard;
    opd_error error; /* of its own setting up */
};

struct child_task {
    struct registry *registry;
    opd_host *host;
    const struct subject *subjects;
    const struct generator *cases;
};

static struct child_report *report;

void *shared_new(size_t count, size_t size)
{
    void *memory =
        mmap(NULL, count * size + 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    return must(memory == MAP_FAILED ? NULL : memory);
}

void shared_free(void *memory, size_t count, size_t size)
{
    (void)munmap(memory, count * size + 1);
}

/* The handler is reset, so the fault recurs and ends the process. */
static void on_bad_access(int number, siginfo_t *details, void *context)
{
    (void)number;
    (void)context;
    report->touched_guard = buffers_in_guard_page(details->si_addr);
}

static void on_tick(int number)
{
    static uint64_t seen = UINT64_MAX;
    uint64_t changes = report->trace.changes;

    if (changes == seen) {
        (void)signal(number, SIG_DFL);
        (void)raise(number);
    }
    seen = changes;
    (void)alarm(LONGEST_STAGE_S);
}

static opd_status open_device(const struct child_task *task, opd_error *error)
{
    const struct plugin *plugin = task->subjects->kernel->plugin;
    char which[256];
    opd_error cause; /* it is written even on success */

    (void)snprintf(which, sizeof which, "%s:0", plugin->table.device);
    trace_stage(&report->trace, "the driver's open", NULL);
    if (plugin_has_device(plugin) &&
        registry_open_device(task->registry, task->host, which, &cause)) {
        *error = cause;
    }
    return error->status;
}

__attribute__((noreturn)) static void child_main(const struct child_task *task)
{
    struct suite_options options = {1, ROUNDS, &report->trace, task->cases};
    struct sigaction bad_access = {.sa_sigaction = on_bad_access,
                                   .sa_flags = SA_SIGINFO | SA_RESETHAND};
    opd_host threaded;

    (void)prctl(PR_SET_PDEATHSIG, SIGKILL);
    (void)setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    (void)sigaction(SIGSEGV, &bad_access, NULL);
    (void)sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_tick, .sa_flags = SA_RESTART},
                    NULL);
    (void)alarm(1);
    if (!host_init(&threaded, THREADS, ~task->host->cpu_features, &report->error) &&
        !open_device(task, &report->error)) {
        (void)suite_run(task->registry, &threaded, &options, task->subjects);
    }
    report->finished = true;
    _exit(EXIT_SUCCESS);
}

static void record_crash(struct signature_result *result, int ending)
{
    const char *stage = report->trace.stage;
    char *message = result->message;
    size_t size = sizeof result->message;

    if (result->failures++ > 0) {
        return;
    }
    result->fault = FAULT_CRASH;
    memcpy(result->sample, report->trace.sample, sizeof result->sample);
    if (report->touched_guard) {
        result->fault = FAULT_OVERRUN;
        (void)snprintf(message, size, "%s reached outside a tensor or its workspace", stage);
    } else if (!WIFSIGNALED(ending)) {
        (void)snprintf(message, size, "%s exited with status %d", stage, WEXITSTATUS(ending));
    } else if (WTERMSIG(ending) == SIGALRM) {
        result->fault = FAULT_HANG;
        (void)snprintf(message, size, "%s had not returned after %d s", stage, LONGEST_STAGE_S);
    } else {
        (void)snprintf(message, size, "%s was ended by signal %d (%s)", stage, WTERMSIG(ending),
                       strsignal(WTERMSIG(ending)));
    }
}

static opd_status run_child(const struct child_task *task, int *ending, opd_error *error)
{
    *report = (struct child_report){.trace.stage = "the check itself"};
    pid_t child = fork();

    if (child == 0) {
        child_main(task);
    }
    if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, ending, 0)) < 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot start a process: %s", strerror(errno));
    }
    *error = report->error;
    return error->status;
}

/* A signature that ends a child has failed, so the next child passes it by. */
static opd_status run_children(const struct child_task *task, opd_error *error)
{
    int ending = 0;

    for (;;) {
        if (run_child(task, &ending, error) || report->finished) {
            return error->status;
        }
        struct signature_result *running = report->trace.result;

        if (!running || running->failures > 0) {
            break;
        }
        record_crash(running, ending);
    }
    for (const struct subject *subject = task->subjects; subject; subject = subject->next) {
        for (size_t i = 0; i < subject->kernel->table.signature_count; i++) {
            record_crash(&subject->results[i], ending);
        }
    }
    return OPD_OK;
}

/* Tries one signature on operands in one format. The others run too, since they may have to compute
 * the baseline, but nothing that is learnt of them is kept. */
static opd_status works_in(const struct child_task *task, struct signature_result *result,
                           opd_format format, bool *works, opd_error *error)
{
    struct subject *copies = NULL;
    struct subject **end = &copies;
    struct signature_result *retried = NULL;
    struct pool pool = {0};

    for (const struct subject *subject = task->subjects; subject; subject = subject->next) {
        size_t count = subject->kernel->table.signature_count;

        *end = must(pool_allocate(&pool, 1, sizeof **end));
        **end = (struct subject){NULL, subject->kernel, shared_new(count, sizeof *result)};
        for (size_t i = 0; i < count; i++) {
            (*end)->results[i] = subject->results[i];
            retried = &subject->results[i] == result ? &(*end)->results[i] : retried;
        }
        end = &(*end)->next;
    }
    assert(retried);
    *retried = (struct signature_result){.forced = format};
    opd_status status =
        run_children(&(struct child_task){task->registry, task->host, copies, task->cases}, error);

    *works = !status && retried->failures == 0 && retried->runs > 0;
    for (const struct subject *copy = copies; copy; copy = copy->next) {
        shared_free(copy->results, copy->kernel->table.signature_count, sizeof *result);
    }
    pool_fini(&pool);
    return status;
}

/* A signature that fails as declared, but not in one standard format, was written for that one. */
static opd_status diagnose(const struct child_task *task, struct signature_result *result,
                           opd_error *error)
{
    static const opd_format formats[] = {OPD_CONTIGUOUS, OPD_CHANNELS_LAST};
    char symptom[sizeof result->message];
    bool works = false;

    if (result->failures == 0 || result->fault == FAULT_HANG || result->fault == FAULT_BATCH) {
        return OPD_OK;
    }
    for (size_t i = 0; !works && i < COUNT_OF(formats); i++) {
        if (works_in(task, result, formats[i], &works, error)) {
            return error->status;
        }
        if (works) {
            memcpy(symptom, result->message, sizeof symptom);
            result->fault = FAULT_FORMAT;
            (void)snprintf(result->message, sizeof result->message,
                           "it is right on dense %s tensors, but not on all that it declares: %s",
                           opd_format_name(formats[i]), symptom);
        }
    }
    return OPD_OK;
}

opd_status subprocess_check(struct registry *registry, opd_host *host,
                            const struct subject *subjects, const struct generator *cases,
                            opd_error *error)
{
    struct child_task task = {registry, host, subjects, cases};

    report = shared_new(1, sizeof *report);
    opd_status status = run_children(&task, error);
    for (const struct subject *subject = subjects; subject; subject = subject->next) {
        for (size_t i = 0; !status && i < subject->kernel->table.signature_count; i++) {
            status = diagnose(&task, &subject->results[i], error);
        }
    }
    shared_free(report, 1, sizeof *report);
    return status;
}
