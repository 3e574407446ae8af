#include "daemon/trial/inquest.h"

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

#include "daemon/registry/host.h"
#include "daemon/trial/buffer.h"

enum {
    ROUNDS = 16,
    THREADS = 2,
    LONGEST_STAGE_S = 20, /* samples are small, and take milliseconds */
};

/* What a child leaves for its parent. */
struct remains {
    struct scene scene;
    bool finished;
    bool touched_guard;
    opd_error error; /* of its own setting up */
};

struct inquest {
    struct registry *registry;
    opd_host *host;
    const struct subject *subjects;
    const struct generator *cases;
};

static struct remains *remains;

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
    remains->touched_guard = buffers_guard(details->si_addr);
}

static void on_tick(int number)
{
    static uint64_t seen = UINT64_MAX;
    uint64_t changes = remains->scene.changes;

    if (changes == seen) {
        (void)signal(number, SIG_DFL);
        (void)raise(number);
    }
    seen = changes;
    (void)alarm(LONGEST_STAGE_S);
}

static opd_status open_device(const struct inquest *inquest, opd_error *error)
{
    const struct plugin *plugin = inquest->subjects->kernel->plugin;
    char which[256];
    opd_error cause; /* it is written even on success */

    (void)snprintf(which, sizeof which, "%s:0", plugin->table.device);
    scene_enter(&remains->scene, "the driver's open", NULL);
    if (plugin_has_device(plugin) &&
        registry_open_device(inquest->registry, inquest->host, which, &cause)) {
        *error = cause;
    }
    return error->status;
}

__attribute__((noreturn)) static void be_child(const struct inquest *inquest)
{
    struct regimen regimen = {1, ROUNDS, &remains->scene, inquest->cases};
    struct sigaction bad_access = {.sa_sigaction = on_bad_access,
                                   .sa_flags = SA_SIGINFO | SA_RESETHAND};
    opd_host threaded;

    (void)prctl(PR_SET_PDEATHSIG, SIGKILL);
    (void)setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    (void)sigaction(SIGSEGV, &bad_access, NULL);
    (void)sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_tick, .sa_flags = SA_RESTART},
                    NULL);
    (void)alarm(1);
    if (!host_init(&threaded, THREADS, ~inquest->host->cpu_features, &remains->error) &&
        !open_device(inquest, &remains->error)) {
        (void)suite_run(inquest->registry, &threaded, &regimen, inquest->subjects);
    }
    remains->finished = true;
    _exit(EXIT_SUCCESS);
}

static void blame(struct tally *tally, int ending)
{
    const char *stage = remains->scene.stage;
    char *message = tally->message;
    size_t size = sizeof tally->message;

    if (tally->failures++ > 0) {
        return;
    }
    tally->fault = FAULT_CRASH;
    memcpy(tally->sample, remains->scene.sample, sizeof tally->sample);
    if (remains->touched_guard) {
        tally->fault = FAULT_OVERRUN;
        (void)snprintf(message, size, "%s reached outside a tensor or its workspace", stage);
    } else if (!WIFSIGNALED(ending)) {
        (void)snprintf(message, size, "%s exited with status %d", stage, WEXITSTATUS(ending));
    } else if (WTERMSIG(ending) == SIGALRM) {
        tally->fault = FAULT_HANG;
        (void)snprintf(message, size, "%s had not returned after %d s", stage, LONGEST_STAGE_S);
    } else {
        (void)snprintf(message, size, "%s was ended by signal %d (%s)", stage, WTERMSIG(ending),
                       strsignal(WTERMSIG(ending)));
    }
}

static opd_status run_child(const struct inquest *inquest, int *ending, opd_error *error)
{
    *remains = (struct remains){.scene.stage = "the check itself"};
    pid_t child = fork();

    if (child == 0) {
        be_child(inquest);
    }
    if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, ending, 0)) < 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot start a process: %s", strerror(errno));
    }
    *error = remains->error;
    return error->status;
}

/* A signature that ends a child has failed, so the next child passes it by. */
static opd_status run_children(const struct inquest *inquest, opd_error *error)
{
    int ending = 0;

    for (;;) {
        if (run_child(inquest, &ending, error) || remains->finished) {
            return error->status;
        }
        struct tally *culprit = remains->scene.tally;

        if (!culprit || culprit->failures > 0) {
            break;
        }
        blame(culprit, ending);
    }
    for (const struct subject *subject = inquest->subjects; subject; subject = subject->next) {
        for (size_t i = 0; i < subject->kernel->table.signature_count; i++) {
            blame(&subject->tallies[i], ending);
        }
    }
    return OPD_OK;
}

/* Tries one signature on operands in one format. The others run too, since they may have to settle
 * the truth, but nothing that is learnt of them is kept. */
static opd_status works_in(const struct inquest *inquest, struct tally *tally, opd_format format,
                           bool *works, opd_error *error)
{
    struct subject *copies = NULL;
    struct subject **end = &copies;
    struct tally *retried = NULL;
    struct pool pool = {0};

    for (const struct subject *subject = inquest->subjects; subject; subject = subject->next) {
        size_t count = subject->kernel->table.signature_count;

        *end = must(pool_allocate(&pool, 1, sizeof **end));
        **end = (struct subject){NULL, subject->kernel, shared_new(count, sizeof *tally)};
        for (size_t i = 0; i < count; i++) {
            (*end)->tallies[i] = subject->tallies[i];
            retried = &subject->tallies[i] == tally ? &(*end)->tallies[i] : retried;
        }
        end = &(*end)->next;
    }
    assert(retried);
    *retried = (struct tally){.forced = format};
    opd_status status = run_children(
        &(struct inquest){inquest->registry, inquest->host, copies, inquest->cases}, error);

    *works = !status && retried->failures == 0 && retried->runs > 0;
    for (const struct subject *copy = copies; copy; copy = copy->next) {
        shared_free(copy->tallies, copy->kernel->table.signature_count, sizeof *tally);
    }
    pool_fini(&pool);
    return status;
}

/* A signature that fails as declared, but not in one standard format, was written for that one. */
static opd_status diagnose(const struct inquest *inquest, struct tally *tally, opd_error *error)
{
    static const opd_format formats[] = {OPD_CONTIGUOUS, OPD_CHANNELS_LAST};
    char symptom[sizeof tally->message];
    bool works = false;

    if (tally->failures == 0 || tally->fault == FAULT_HANG || tally->fault == FAULT_BATCH) {
        return OPD_OK;
    }
    for (size_t i = 0; !works && i < COUNT_OF(formats); i++) {
        if (works_in(inquest, tally, formats[i], &works, error)) {
            return error->status;
        }
        if (works) {
            memcpy(symptom, tally->message, sizeof symptom);
            tally->fault = FAULT_FORMAT;
            (void)snprintf(tally->message, sizeof tally->message,
                           "it is right on dense %s tensors, but not on all that it declares: %s",
                           opd_format_name(formats[i]), symptom);
        }
    }
    return OPD_OK;
}

opd_status inquest_run(struct registry *registry, opd_host *host, const struct subject *subjects,
                       const struct generator *cases, opd_error *error)
{
    struct inquest inquest = {registry, host, subjects, cases};

    remains = shared_new(1, sizeof *remains);
    opd_status status = run_children(&inquest, error);
    for (const struct subject *subject = subjects; subject; subject = subject->next) {
        for (size_t i = 0; !status && i < subject->kernel->table.signature_count; i++) {
            status = diagnose(&inquest, &subject->tallies[i], error);
        }
    }
    shared_free(remains, 1, sizeof *remains);
    return status;
}
