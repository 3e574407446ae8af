#include "daemon/server/check.h"

#include <dirent.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/server/clients/access.h"
#include "daemon/server/clients/endpoint.h"
#include "daemon/server/config/settings.h"
#include "daemon/server/http/identity.h"

#define SUFFIX ".ini"

static size_t check_addresses(const struct config *config)
{
    size_t faults = 0;
    opd_error error;

    for (size_t i = 0; i < config->listen.count; i++) {
        if (endpoint_check_url(config, config->listen.items[i], &error)) {
            log_error("cannot listen on %s: %s", config->listen.items[i], error.message);
            faults++;
        }
    }
    if (config->http && endpoint_check_place(config, config->http, &error)) {
        log_error("cannot listen on %s: %s", config->http, error.message);
        faults++;
    }
    return faults;
}

static size_t check_tokens(const struct config *config)
{
    struct access access = {0};
    opd_error error;
    bool failed = access_load(&access, config, &error) != OPD_OK;

    if (failed) {
        log_error("%s", error.message);
    }
    access_fini(&access);
    return failed;
}

static size_t check_certificate(const struct config *config)
{
    struct identity *identity = NULL;
    opd_error error;
    bool failed = identity_load(&identity, config, &error) != OPD_OK;

    if (failed) {
        log_error("%s", error.message);
    }
    identity_release(identity);
    return failed;
}

/* Any name may have settings: NAME.ini gives one, and so does a folder. */
static size_t check_settings(const struct config *config)
{
    DIR *entries = config->models ? opendir(config->models) : NULL;
    size_t faults = 0;

    if (!entries) {
        return 0;
    }
    for (struct dirent *entry = readdir(entries); entry; entry = readdir(entries)) {
        char name[sizeof entry->d_name];
        struct settings settings;
        opd_error error;

        (void)snprintf(name, sizeof name, "%s", entry->d_name);
        char *dot = strrchr(name, '.');
        if (dot && strcmp(dot, SUFFIX) == 0) {
            *dot = '\0';
        }
        if (entry->d_name[0] != '.' &&
            settings_read(&settings, config, config->models, name, &error)) {
            log_error("%s", error.message);
            faults++;
        }
    }
    (void)closedir(entries);
    return faults;
}

size_t check_config(const struct config *config)
{
    return check_addresses(config) + check_tokens(config) + check_certificate(config) +
           check_settings(config);
}
