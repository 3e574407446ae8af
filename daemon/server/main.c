/* opd: reads the flags, and then checks the settings or serves. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/server/check_config.h"
#include "daemon/server/config/flags.h"
#include "daemon/server/server.h"

enum {
    EXIT_USAGE = 2
};

/* Otherwise a socket could become standard error, and be logged to. */
static bool fill_standard_descriptors(void)
{
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++) {
        if (fcntl(descriptor, F_GETFD) < 0 && open("/dev/null", O_RDWR) != descriptor) {
            return false;
        }
    }
    return true;
}

static int run(struct config *config)
{
    opd_error error;

    if (config->help || config->version) {
        if (config->help) {
            flags_print_help(stdout);
        } else {
            (void)puts(PACKAGE_STRING);
        }
        return fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    log_init("opd", config->log_level);
    if (!fill_standard_descriptors()) {
        return EXIT_FAILURE;
    }
    if (config_complete(config, &error) != OPD_OK) {
        log_error("%s", error.message);
        return error.status == OPD_INVALID_ARGUMENT ? EXIT_USAGE : EXIT_FAILURE;
    }
    (void)signal(SIGPIPE, SIG_IGN);
    (void)signal(SIGXFSZ, SIG_IGN);
    size_t malformed = check_forms(config);
    size_t faults = config->check ? check_config(config) : 0;
    if (malformed > 0) {
        return EXIT_USAGE;
    }
    if (config->check) {
        return faults == 0 && puts("The settings are valid.") >= 0 ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    return server_run(config) ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    struct config config;
    opd_error error;
    int status = EXIT_USAGE;

    if (flags_parse(&config, argc, argv, &error) == OPD_OK) {
        status = run(&config);
    } else {
        log_error("%s; see opd --help", error.message);
    }
    config_fini(&config);
    return status;
}
