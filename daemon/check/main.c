/* opd-check: the private program that opens a model or a plugin for opctl and opd, so that a bad
 * file cannot harm them.
 *
 *     opd-check [--plugins DIR]... --check-model FILE
 *     opd-check [--plugins DIR]... --check-plugin FILE [--cases FILE]
 *     opd-check [--plugins DIR]... --quantize-model FILE --job FILE [--threads N]
 *         Each prints one msgpack reply, success or failure. Lines of progress may come before it.
 *     opd-check --copy-model FILE --root DIR --snapshot DIR
 *         On failure it prints the message, and exits with the opd_status. */
#include <fcntl.h>
#include <getopt.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/number.h"
#include "daemon/check/check_model.h"
#include "daemon/check/check_plugin.h"
#include "daemon/quantize/quantize_model.h"
#include "daemon/registry/host.h"

enum {
    MAX_FOLDERS = 128,
    MAX_RUN_BYTES = 2047 << 20, /* the default of --max-request-bytes */
};

struct arguments {
    const char *model;
    const char *job; /* to quantise that model */
    size_t threads;
    struct plugin_check plugin; /* its folders serve a model too */
    const char *folders[MAX_FOLDERS];
    struct onnx_source copy;
};

static opd_status read_arguments(struct arguments *arguments, int count, char **words,
                                 opd_error *error)
{
    static const struct option flags[] = {
        {"check-model", required_argument, NULL, 0},
        {"check-plugin", required_argument, NULL, 1},
        {"cases", required_argument, NULL, 2},
        {"copy-model", required_argument, NULL, 3},
        {"root", required_argument, NULL, 4},
        {"snapshot", required_argument, NULL, 5},
        {"quantize-model", required_argument, NULL, 0},
        {"job", required_argument, NULL, 6},
        {"threads", required_argument, NULL, 7},
        {"plugins", required_argument, NULL, 'p'},
        {0},
    };
    struct plugin_check *plugin = &arguments->plugin;
    struct onnx_source *copy = &arguments->copy;
    const char *threads = "0";
    const char **values[] = {&arguments->model, &plugin->file,   &plugin->cases,  &copy->path,
                             &copy->root,       &copy->snapshot, &arguments->job, &threads};
    int found;

    plugin->folders = arguments->folders;
    while ((found = getopt_long(count, words, "", flags, NULL)) != -1 && found != '?') {
        if (found != 'p') {
            *values[found] = optarg;
        } else if (plugin->folder_count < MAX_FOLDERS) {
            arguments->folders[plugin->folder_count++] = optarg;
        } else {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "too many plugin folders");
        }
    }
    if (found == '?' || optind < count ||
        !number_count(threads, 0, INT16_MAX, &arguments->threads) ||
        !copy->path != !copy->snapshot || !!arguments->model + !!plugin->file + !!copy->path != 1) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "only opctl and opd run this program; see opctl --help");
    }
    return OPD_OK;
}

static opd_status check(const struct arguments *arguments, FILE *progress, struct pack *reply,
                        opd_error *error)
{
    const struct plugin_check *plugin = &arguments->plugin;
    struct registry registry;
    struct engine engine;
    opd_host host;
    /* The check of a plugin forks, and so has one thread. */
    opd_status status = host_init(&host, plugin->file ? 1 : (int)arguments->threads, 0, error);

    if (status) {
        return status;
    }
    registry_init(&registry, &host);
    /* Calibration keeps every tensor of a run, so only the machine's memory limits it. */
    engine_init(&engine, &registry, arguments->job ? (size_t)VALUE_MAX_BYTES : MAX_RUN_BYTES);
    if (plugin->file) {
        status = check_plugin(&engine, &registry, &host, plugin, reply, error);
    } else {
        for (size_t i = 0; !status && i < plugin->folder_count; i++) {
            status = registry_load_folder(&registry, plugin->folders[i], error);
        }
        status = status           ? status
                 : arguments->job ? quantize_model(&engine, arguments->model, arguments->job,
                                                   progress, reply, error)
                                  : check_model(&engine, arguments->model, reply, error);
    }
    engine_fini(&engine);
    registry_fini(&registry);
    host_fini(&host);
    return status;
}

/* Returns the exit status. */
static int print_check(const struct arguments *arguments)
{
    /* Whatever a plugin prints must not get into the reply. */
    int output = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    FILE *file = output < 0 || dup2(STDERR_FILENO, STDOUT_FILENO) < 0 ? NULL : fdopen(output, "wb");
    struct pack reply;
    opd_error error;

    if (!file) {
        return 1;
    }
    (void)setvbuf(stdout, NULL, _IONBF, 0);
    pack_init(&reply);
    if (check(arguments, file, &reply, &error)) {
        pack_failure(&reply, &error);
    }
    bool written = !reply.failed && fwrite(reply.data, 1, reply.size, file) == reply.size;

    pack_fini(&reply);
    return fclose(file) != 0 || !written;
}

int main(int count, char **words)
{
    struct arguments arguments = {0};
    opd_error error;

    log_init("opd-check", OPD_LOG_INFO);
    if (read_arguments(&arguments, count, words, &error)) {
        log_error("%s", error.message);
        return 2;
    }
    if (!arguments.copy.path) {
        return print_check(&arguments);
    }
    if (onnx_snapshot(&arguments.copy, &error)) {
        (void)fputs(error.message, stdout);
        return (int)error.status;
    }
    return 0;
}
