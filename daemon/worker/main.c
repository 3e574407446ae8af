/* opd-worker: loads plugins and models, and runs what opd sends. */
#include <errno.h>
#include <getopt.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "daemon/base/cpu_features.h"
#include "daemon/base/log.h"
#include "daemon/base/number.h"
#include "daemon/registry/host.h"
#include "daemon/relay/relay.h"
#include "daemon/worker/check_plugin.h"
#include "daemon/worker/startup.h"
#include "daemon/worker/worker.h"

enum {
    MOST_PLUGIN_FOLDERS = 128,
    MOST_THREADS = 4096
};

struct arguments {
    const char *listen;
    const char *check_model;
    const char *check_plugin;
    const char *cases;
    const char *state_folder;
    const char *device;
    const char *precision;
    const char *plugins[MOST_PLUGIN_FOLDERS];
    size_t plugin_count;
    struct startup startup;
    size_t id;
    size_t threads;
    size_t max_bytes;
    uint64_t cpu_mask;
    opd_log_level log_level;
    const char *print;
    bool has_id; /* so opd or a relay started it */
    struct relay_options relay;
    struct onnx_source copy; /* of a model, which opd asks for on behalf of a remote worker */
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
    "  --plugins DIR             load these plugins after the installed ones; repeatable\n"
    "  --device NAME:N           compute on this device, such as cuda:0\n"
    "  --precision DTYPE         for --check-model: float32, float16 or bfloat16\n"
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
    switch (flag->val) {
    case 'l':
        arguments->listen = text;
        return OPD_OK;
    case 'c':
        arguments->check_model = text;
        return OPD_OK;
    case 'D':
        arguments->device = text;
        return OPD_OK;
    case 'P':
        arguments->precision = text;
        return OPD_OK;
    case 'X':
        arguments->check_plugin = text;
        arguments->threads = 1; /* it forks */
        return OPD_OK;
    case 'a':
        arguments->cases = text;
        return OPD_OK;
    case 's':
        arguments->state_folder = text;
        return OPD_OK;
    case 'p':
        if (arguments->plugin_count == MOST_PLUGIN_FOLDERS) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "too many plugin folders");
        }
        arguments->plugins[arguments->plugin_count++] = text;
        return OPD_OK;
    case 'k':
        return startup_skip(&arguments->startup, text, error);
    case 'r':
        arguments->startup.retry = true;
        return OPD_OK;
    case 'i':
        arguments->has_id = true;
        return read_number(flag->name, text, INT32_MAX, &arguments->id, error);
    case 't':
        return read_number(flag->name, text, MOST_THREADS, &arguments->threads, error);
    case 'b':
        return read_size(flag->name, text, &arguments->max_bytes, error);
    case 'B':
        return read_size(flag->name, text, &arguments->relay.max_store_bytes, error);
    case 'C':
        arguments->relay.credentials.certificate = text;
        return OPD_OK;
    case 'K':
        arguments->relay.credentials.key = text;
        return OPD_OK;
    case 'A':
        arguments->relay.credentials.authority = text;
        return OPD_OK;
    case 'M':
        arguments->copy.path = text;
        return OPD_OK;
    case 'R':
        arguments->copy.root = text;
        return OPD_OK;
    case 'N':
        arguments->copy.snapshot = text;
        return OPD_OK;
    case 'm':
        return cpu_mask_parse(text, &arguments->cpu_mask, error);
    case 'g':
        if (!log_level_from_name(text, &arguments->log_level)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "--log-level: \"%s\" is no level", text);
        }
        return OPD_OK;
    default:
        arguments->print = flag->val == 'h' ? usage : "opd-worker " PACKAGE_VERSION "\n";
        return OPD_OK;
    }
}

static opd_status read_arguments(struct arguments *arguments, int count, char **words,
                                 opd_error *error)
{
    static const struct option flags[] = {
        {"listen", required_argument, NULL, 'l'},
        {"check-model", required_argument, NULL, 'c'},
        {"check-plugin", required_argument, NULL, 'X'},
        {"cases", required_argument, NULL, 'a'},
        {"state-dir", required_argument, NULL, 's'},
        {"device", required_argument, NULL, 'D'},
        {"precision", required_argument, NULL, 'P'},
        {"plugins", required_argument, NULL, 'p'},
        {"skip-plugin", required_argument, NULL, 'k'},
        {"retry", no_argument, NULL, 'r'},
        {"id", required_argument, NULL, 'i'},
        {"threads", required_argument, NULL, 't'},
        {"max-request-bytes", required_argument, NULL, 'b'},
        {"cpu-mask", required_argument, NULL, 'm'},
        {"log-level", required_argument, NULL, 'g'},
        {"cert", required_argument, NULL, 'C'},
        {"key", required_argument, NULL, 'K'},
        {"ca", required_argument, NULL, 'A'},
        {"max-store-bytes", required_argument, NULL, 'B'},
        {"copy-model", required_argument, NULL, 'M'},
        {"root", required_argument, NULL, 'R'},
        {"snapshot", required_argument, NULL, 'N'},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},
        {0},
    };
    int index = 0;

    *arguments = (struct arguments){.max_bytes = (size_t)2047 << 20, .log_level = OPD_LOG_INFO};
    arguments->relay.max_store_bytes = (size_t)16 << 30;
    for (int found; (found = getopt_long(count, words, "", flags, &index)) != -1;) {
        if (found == '?') {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "see opd-worker --help");
        }
        if (read_flag(arguments, &flags[index], optarg, error)) {
            return error->status;
        }
    }
    int tasks = !!arguments->listen + !!arguments->check_model + !!arguments->check_plugin +
                !!arguments->copy.path;
    if (!arguments->print && (optind < count || tasks != 1)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "expected --listen and options; see opd-worker --help");
    }
    return OPD_OK;
}

static opd_status work(struct worker *worker, struct arguments *arguments, opd_error *error)
{
    if (arguments->check_plugin) {
        struct plugin_check job = {arguments->check_plugin, arguments->cases, arguments->plugins,
                                   arguments->plugin_count};

        return worker_check_plugin(worker, &job)
                   ? OPD_OK
                   : OPD_FAIL(error, OPD_UNAVAILABLE, "cannot write the result");
    }
    for (size_t i = 0; i < arguments->plugin_count; i++) {
        if (registry_load_folder(&worker->registry, arguments->plugins[i], error)) {
            return error->status;
        }
    }
    startup_past_plugins(&arguments->startup);
    if (arguments->device &&
        (registry_open_device(&worker->registry, &worker->host, arguments->device, error) ||
         engine_use_device(&worker->engine, error))) {
        return error->status;
    }
    if (arguments->listen) {
        startup_end(&arguments->startup);
        return worker_serve(worker, arguments->listen, error);
    }
    if (!worker_check_model(worker, arguments->check_model, arguments->precision)) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot write the result");
    }
    return OPD_OK;
}

/* Returns the exit status. */
static int be_relay(struct arguments *arguments, char **words)
{
    struct relay_options *relay = &arguments->relay;
    const struct credentials *credentials = &relay->credentials;
    opd_error error;

    if (!credentials->certificate || !credentials->key || !credentials->authority) {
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
    relay->url = arguments->listen;
    relay->state_folder = arguments->state_folder;
    relay->words = words;
    opd_status status = relay_run(relay, &error);
    if (status) {
        log_error("%s", error.message);
    }
    return status == OPD_INVALID_ARGUMENT ? 2 : status != OPD_OK;
}

/* Likewise. opd reads why it failed. */
static int copy_model(const struct onnx_source *source)
{
    opd_error error;

    if (onnx_snapshot(source, &error)) {
        (void)fputs(error.message, stdout);
        return 1;
    }
    return 0;
}

int main(int count, char **words)
{
    static char name[32] = "opd-worker";
    struct arguments arguments;
    struct worker worker = {.models_lock = PTHREAD_MUTEX_INITIALIZER};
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
    log_init(name, arguments.log_level);
    if (arguments.copy.path) {
        return copy_model(&arguments.copy);
    }
    if (arguments.listen && !(arguments.has_id && strncmp(arguments.listen, "ipc://", 6) == 0)) {
        return be_relay(&arguments, words);
    }
    if (arguments.listen) {
        /* A terminal's interrupt reaches the whole group, but opd decides when workers end. */
        (void)signal(SIGINT, SIG_IGN);
        (void)prctl(PR_SET_NAME, name); /* a relay runs it as /proc/self/exe */
        (void)snprintf(name, sizeof name, "opd-worker %zu", arguments.id);
    }
    worker.id = (int64_t)arguments.id;
    worker.state_folder = arguments.state_folder;

    opd_status status = host_init(&worker.host, arguments.threads, arguments.cpu_mask, &error);
    if (!status) {
        registry_init(&worker.registry, &worker.host);
        if (arguments.listen) {
            startup_begin(&arguments.startup, &worker.registry);
        }
        engine_init(&worker.engine, &worker.registry, arguments.max_bytes);
        status = work(&worker, &arguments, &error);
        operators_fini(&worker.operators);
        engine_fini(&worker.engine);
        registry_fini(&worker.registry);
        host_fini(&worker.host);
    }
    if (status && arguments.listen) {
        startup_complain(&arguments.startup, error.message);
    } else if (status) {
        log_error("%s", error.message);
    }
    return status ? 1 : 0;
}
