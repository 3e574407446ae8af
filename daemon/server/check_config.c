#include "daemon/server/check.h"

#include <dirent.h>
#include <errno.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/number.h"
#include "daemon/server/clients/access.h"
#include "daemon/server/clients/endpoint.h"
#include "daemon/server/config/settings.h"
#include "daemon/server/http/identity.h"
#include "proto/text.h"

#define SUFFIX ".ini"

static const char *after(const char *scheme, const char *url)
{
    return strncmp(url, scheme, strlen(scheme)) == 0 ? url + strlen(scheme) : NULL;
}

static bool has_port(const char *place)
{
    const char *colon = strrchr(place, ':');
    size_t port;

    return colon && number_count(colon + 1, 0, UINT16_MAX, &port);
}

static bool is_well_formed(const char *url)
{
    const char *path = after(IPC, url);
    const char *place = after(TCP, url);
    opd_error error;

    return path ? endpoint_check_path(path, &error) == OPD_OK : place && has_port(place);
}

static size_t refuse_address(const struct config *config, const char *const *address,
                             opd_error *error)
{
    (void)error_prefix(error, "cannot listen on %s: ", *address);
    (void)config_blame(config, address, NULL, error);
    log_error("%s", error->message);
    return 1;
}

/* Checks either those that are well formed, which may take a look-up, or the others. */
static size_t check_addresses(const struct config *config, bool well_formed)
{
    size_t faults = 0;
    opd_error error;

    for (size_t i = 0; i < config->listen.count; i++) {
        const char *const *url = &config->listen.items[i];

        if (is_well_formed(*url) == well_formed && endpoint_check_url(config, *url, &error)) {
            faults += refuse_address(config, url, &error);
        }
    }
    if (config->http && has_port(config->http) == well_formed &&
        endpoint_check_place(config, config->http, &error)) {
        faults += refuse_address(config, &config->http, &error);
    }
    return faults;
}

size_t check_forms(const struct config *config)
{
    return check_addresses(config, false);
}

/* Why nothing can be created in a folder, as an errno, or 0. */
static int why_unwritable(const char *folder)
{
    struct stat status;
    struct statvfs system;

    if (stat(folder, &status) != 0 || statvfs(folder, &system) != 0) {
        return errno;
    }
    if (!S_ISDIR(status.st_mode)) {
        return ENOTDIR;
    }
    /* access() lets root write even to /proc. */
    if (system.f_blocks == 0 && !(status.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH))) {
        return EROFS;
    }
    return access(folder, W_OK | X_OK) == 0 ? 0 : errno;
}

/* It is no fault, since a service manager may make the folder, or run opd as another user. */
static void warn_if_unwritable(const struct config *config, const char *const *member,
                               const char *flag, const char *folder)
{
    int cause = why_unwritable(folder);
    opd_error error;

    if (cause != 0) {
        opd_error_set(&error, OPD_UNAVAILABLE,
                      "cannot write in %s: %s; opd will not start while that is so", folder,
                      strerror(cause));
        (void)config_blame(config, member, flag, &error);
        log_warning("%s", error.message);
    }
}

static void check_folders(const struct config *config)
{
    char path[PATH_MAX];

    for (size_t i = 0; i < config->listen.count; i++) {
        const char *const *url = &config->listen.items[i];

        if (after(IPC, *url) && is_well_formed(*url)) {
            (void)snprintf(path, sizeof path, "%s", *url + strlen(IPC));
            warn_if_unwritable(config, url, "listen", dirname(path));
        }
    }
    if (config->state_folder) {
        char *folder = path;

        /* opd makes what is missing of this one. */
        (void)snprintf(path, sizeof path, "%s", config->state_folder);
        while (why_unwritable(folder) == ENOENT && strcmp(folder, ".") != 0) {
            folder = dirname(folder);
        }
        warn_if_unwritable(config, &config->state_folder, "state-dir", folder);
    }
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
    check_folders(config);
    return check_addresses(config, true) + check_tokens(config) + check_certificate(config) +
           check_settings(config);
}
