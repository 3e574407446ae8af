/* opd-worker: loads plugins and models, and runs what opd sends. */
#include <errno.h>
#include <getopt.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "daemon/base/cpu_features.h"
#include "daemon/base/log.h"
#include "daemon/base/number.h"
#include "daemon/link/parent_socket.h"
#include "daemon/link/quarantine.h"
#include "daemon/registry/host.h"
#include "daemon/worker/jobs/worker.h"
#include "daemon/worker/serve.h"
#include "proto/util/installed.h"

enum {
    MOST_PLUGIN_FOLDERS = 128,
    MOST_THREADS = 4096
};

struct arguments {
    struct serve_options serve;
    const char *state_folder;
    const char *device;
    const char *plugins[MOST_PLUGIN_FOLDERS];
    size_t plugin_count;
    const char *skips[QUARANTINE_MAX];
    size_t skip_count;
    bool retry; /* the start before this one failed */
    size_t id;
    size_t threads;
    size_t max_bytes;
    size_t max_cache_bytes;
    uint64_t cpu_mask;
    opd_log_level log_level;
    const char *print;
    bool has_id; /* so it is to serve, and not to become a relay */

    /* For the relay. */
    const char *certificate;
    const char *key;
    const char *authority;
    size_t max_store_bytes;
};

static const char usage[] =
    "Usage: opd-worker --listen tls+tcp://HOST:PORT --cert FILE --key FILE --ca FILE [OPTION]...\n"
    "Runs models for an opd on another machine, which names it with --remote-worker.\n"
    "opd starts the workers on its own machine by itself.\n"
    "\n"
    "  --cert FILE               this worker's certificate, which must name the host that opd "
    "dials\n"
    "  --key FILE                its private key\n"
    "  --ca FILE                 the authority that signed opd's certificate\n"
    "  --state-dir DIR           where models are kept (~/.local/state/opd/worker-PORT)\n"
    "  --max-store-bytes SIZE    the most that they may take (16G)\n"
    "  --max-cache-bytes SIZE    the files of packed weights (a quarter of the disk, up to 8G)\n"
    "  --plugins DIR             load these plugins after the installed ones; repeatable\n"
    "  --device NAME:N           compute on this device, such as cuda:0\n"
    "  --threads N               compute threads (as affinity and cgroup quota allow)\n"
    "  --cpu-mask FEATURES       hide CPU features from kernels, such as avx512,avx2\n"
    "  --max-request-bytes SIZE  the most working memory of one run (as opd has it)\n"
    "  --log-level LEVEL         error, warning, info or debug (info)\n"
    "\n"
    "A SIZE may end in K, M or G, which are powers of 1024.\n";

static opd_status read_number(const char *flag, const char *text, size_t most, size_t *number,
                              opd_error *error)
{
    if (!number_count(text, 0, most, number)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "--%s: expected 0 to %zu, got \"%s\"", flag,
                        most, text);
    }
    return OPD_OK;
}

static opd_status read_size(const char *flag, const char *text, size_t *size, opd_error *error)
{
    if (!number_bytes(text, 0, PTRDIFF_MAX, size)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "--%s: expected a size in bytes, or in K, M or G, got \"%s\"", flag, text);
    }
    return OPD_OK;
}

static opd_status read_flag(struct arguments *arguments, const struct option *flag,
                            const char *text, opd_error *error)
{
    const char **texts[] = {['l'] = &arguments->serve.url,    ['D'] = &arguments->device,
                            ['s'] = &arguments->state_folder, ['C'] = &arguments->certificate,
                            ['K'] = &arguments->key,          ['A'] = &arguments->authority};

    switch (flag->val) {
    case 'P': /* it is accepted, but a model's precision comes from opd */
        return OPD_OK;
    case 'p':
        if (arguments->plugin_count == MOST_PLUGIN_FOLDERS) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "too many plugin folders");
        }
        arguments->plugins[arguments->plugin_count++] = text;
        return OPD_OK;
    case 'k':
        if (arguments->skip_count == QUARANTINE_MAX || !strchr(text, '=')) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "--skip-plugin: expected PATH=REASON, at most %d times",
                            QUARANTINE_MAX);
        }
        arguments->skips[arguments->skip_count++] = text;
        return OPD_OK;
    case 'r':
        arguments->retry = true;
        return OPD_OK;
    case 'L':
        arguments->serve.parent_socket = true;
        return OPD_OK;
    case 'S':
        arguments->serve.shared_memory = true;
        return OPD_OK;
    case 'i':
        arguments->has_id = true;
        return read_number(flag->name, text, INT32_MAX, &arguments->id, error);
    case 't':
        return read_number(flag->name, text, MOST_THREADS, &arguments->threads, error);
    case 'b':
        return read_size(flag->name, text, &arguments->max_bytes, error);
    case 'W':
        return read_size(flag->name, text, &arguments->max_cache_bytes, error);
    case 'B':
        return read_size(flag->name, text, &arguments->max_store_bytes, error);
    case 'm':
        return cpu_mask_parse(text, &arguments->cpu_mask, error);
    case 'g':
        if (!log_level_from_name(text, &arguments->log_level)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "--log-level: \"%s\" is no level", text);
        }
        return OPD_OK;
    case 'h':
    case 'v':
        arguments->print = flag->val == 'h' ? usage : "opd-worker " PACKAGE_VERSION "\n";
        return OPD_OK;
    default:
        *texts[flag->val] = text;
        return OPD_OK;
    }
}

static opd_status read_arguments(struct arguments *arguments, int count, char **words,
                                 opd_error *error)
{
    static const struct option flags[] = {
        {"listen", required_argument, NULL, 'l'},
        {"state-dir", required_argument, NULL, 's'},
        {"device", required_argument, NULL, 'D'},
        {"precision", required_argument, NULL, 'P'},
        {"plugins", required_argument, NULL, 'p'},
        {"skip-plugin", required_argument, NULL, 'k'},
        {"retry", no_argument, NULL, 'r'},
        {"parent-socket", no_argument, NULL, 'L'},
        {"shared-memory", no_argument, NULL, 'S'},
        {"id", required_argument, NULL, 'i'},
        {"threads", required_argument, NULL, 't'},
        {"max-request-bytes", required_argument, NULL, 'b'},
        {"max-cache-bytes", required_argument, NULL, 'W'},
        {"cpu-mask", required_argument, NULL, 'm'},
        {"log-level", required_argument, NULL, 'g'},
        {"cert", required_argument, NULL, 'C'},
        {"key", required_argument, NULL, 'K'},
        {"ca", required_argument, NULL, 'A'},
        {"max-store-bytes", required_argument, NULL, 'B'},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},
        {0},
    };
    int index = 0;

    *arguments = (struct arguments){.max_bytes = (size_t)2047 << 20, .log_level = OPD_LOG_INFO};
    arguments->max_store_bytes = (size_t)16 << 30;
    for (int found; (found = getopt_long(count, words, "", flags, &index)) != -1;) {
        if (found == '?') {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "see opd-worker --help");
        }
        if (read_flag(arguments, &flags[index], optarg, error)) {
            return error->status;
        }
    }
    if (!arguments->print && (optind < count || !arguments->serve.url)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "expected --listen and options; see opd-worker --help");
    }
    return OPD_OK;
}

static void tell_parent(const struct arguments *arguments, enum start_mark mark, const char *text)
{
    if (arguments->serve.parent_socket && !parent_socket_tell(mark, text)) {
        _exit(1);
    }
}

/* Names each plugin to the parent before any of its code runs. */
static const char *reason_to_skip(const void *context, const char *path)
{
    const struct arguments *arguments = context;
    const char *reason = quarantine_reason(arguments->skips, arguments->skip_count, path);

    if (!reason) {
        tell_parent(arguments, START_PLUGIN, path);
    }
    return reason;
}

/* The writer waits until this process is gone, so no run ever sees the change. */
static void exit_before_weights_change(int signal)
{
    static const char line[] = "opd-worker: error: another program is about to write to a file of "
                               "packed weights that is in use, so this worker ends\n";

    (void)signal;
    _exit(write(STDERR_FILENO, line, sizeof line - 1) < 0 ? 2 : 1);
}

static opd_status start(struct worker_process *worker, const struct arguments *arguments,
                        opd_error *error)
{
    /* Nothing watches the parent socket yet, and a plugin or a device may hang. */
    (void)prctl(PR_SET_PDEATHSIG, arguments->serve.parent_socket ? SIGKILL : 0);
    if (worker->state_folder) {
        (void)signal(SIGIO, exit_before_weights_change);
        weight_cache_init(&worker->weight_cache, worker->state_folder, arguments->max_cache_bytes);
        worker->engine.weight_cache = &worker->weight_cache;
    }
    worker->registry.quiet = arguments->retry;
    worker->registry.reason_to_skip = reason_to_skip;
    worker->registry.skip_context = arguments;
    for (size_t i = 0; i < arguments->plugin_count; i++) {
        if (registry_load_folder(&worker->registry, arguments->plugins[i], error)) {
            return error->status;
        }
    }
    tell_parent(arguments, START_PAST_PLUGINS, "");
    if (arguments->device &&
        (registry_open_device(&worker->registry, &worker->host, arguments->device, error) ||
         engine_use_device(&worker->engine, error))) {
        return error->status;
    }
    /* From here on, the parent socket alone ends a worker whose parent has died, so that it parts
     * in good order. That death only wakes a worker that is stopped, which could not read it. */
    (void)prctl(PR_SET_PDEATHSIG, arguments->serve.parent_socket ? SIGCONT : 0);
    return OPD_OK;
}

/* Executes opd-relay, whose main.c describes these words. Returns only after a failure. */
static int execute_relay(const struct arguments *arguments, int count, char **words)
{
    char relay[PATH_MAX];
    char worker[PATH_MAX] = "";
    char plugins[PATH_MAX];
    char max_store_bytes[24];
    const char *first[] = {relay,
                           arguments->serve.url,
                           arguments->certificate,
                           arguments->key,
                           arguments->authority,
                           arguments->state_folder ? arguments->state_folder : "",
                           max_store_bytes,
                           log_level_name(arguments->log_level),
                           worker,
                           "--plugins",
                           plugins};
    size_t rest = (size_t)count * sizeof *words; /* its own flags, and the NULL behind them */
    const char **command = malloc(sizeof first + rest);

    installed_path(INSTALLED_RELAY, relay, sizeof relay);
    installed_path(INSTALLED_PLUGINS, plugins, sizeof plugins);
    (void)snprintf(max_store_bytes, sizeof max_store_bytes, "%zu", arguments->max_store_bytes);
    if (command && realpath("/proc/self/exe", worker)) {
        memcpy(mempcpy(command, first, sizeof first), words + 1, rest);
        (void)execv(relay, (char **)command);
    }
    log_error("cannot run %s: %s", relay, strerror(errno));
    free(command);
    return 1;
}

/* Returns the exit status. */
static int become_relay(const struct arguments *arguments, int count, char **words)
{
    if (!arguments->certificate || !arguments->key || !arguments->authority) {
        log_error("--listen needs --cert, --key and --ca; a worker never serves without TLS");
        return 2;
    }
    for (size_t i = 0; i < arguments->plugin_count; i++) {
        if (access(arguments->plugins[i], R_OK | X_OK) != 0) {
            log_error("--plugins: cannot read the folder %s: %s", arguments->plugins[i],
                      strerror(errno));
            return 2;
        }
    }
    return execute_relay(arguments, count, words);
}

int main(int count, char **words)
{
    static char name[32] = "opd-worker";
    struct arguments arguments;
    struct worker_process worker = {.models_lock = PTHREAD_MUTEX_INITIALIZER,
                                    .op_cache.lock = PTHREAD_MUTEX_INITIALIZER};
    opd_error error;

    log_init(name, OPD_LOG_INFO);
    if (read_arguments(&arguments, count, words, &error)) {
        log_error("%s", error.message);
        return 2;
    }
    if (arguments.print) {
        return fputs(arguments.print, stdout) < 0;
    }
    (void)signal(SIGPIPE, SIG_IGN);
    (void)signal(SIGXFSZ, SIG_IGN);
    log_init(name, arguments.log_level);
    if (!arguments.has_id || strncmp(arguments.serve.url, "ipc://", 6) != 0) {
        return become_relay(&arguments, count, words);
    }
    /* A terminal's interrupt reaches the whole group, but opd decides when workers end. */
    if (arguments.serve.parent_socket) {
        (void)signal(SIGINT, SIG_IGN);
    }
    (void)prctl(PR_SET_NAME, name); /* a relay runs it by a descriptor */
    (void)snprintf(name, sizeof name, "opd-worker %zu", arguments.id);
    /* Jobs take turns on many threads, and a heap for each would keep the most that it ever held.
     */
    (void)mallopt(M_ARENA_MAX, 1);
    worker.id = (int64_t)arguments.id;
    worker.state_folder = arguments.state_folder;

    bool started = false;
    opd_status status = host_init(&worker.host, arguments.threads, arguments.cpu_mask, &error);
    if (!status) {
        registry_init(&worker.registry, &worker.host);
        engine_init(&worker.engine, &worker.registry, arguments.max_bytes);
        status = start(&worker, &arguments, &error);
        started = !status;
        status = status ? status : worker_serve(&worker, &arguments.serve, &error);
        op_cache_clear(&worker.op_cache);
        engine_fini(&worker.engine);
        registry_fini(&worker.registry);
        host_fini(&worker.host);
    }
    /* The parent logs a failed start, once for all tries. */
    if (status && (!arguments.serve.parent_socket ||
                   !parent_socket_tell(START_COMPLAINT, error.message) || started)) {
        log_error("%s", error.message);
    }
    return status ? 1 : 0;
}
