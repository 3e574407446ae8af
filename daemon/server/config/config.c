#include "daemon/server/config/config.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/base/cpu_features.h"
#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/remote/dial.h"
#include "proto/installed.h"
#include "proto/text.h"

/* Turns each word such as --token-file into token_file. */
static void spell_as_keys(char *message)
{
    char *to = message;
    bool in_flag = false;

    for (const char *from = message; *from; from++) {
        if ((to == message || to[-1] == ' ') && strncmp(from, "--", 2) == 0 &&
            islower((unsigned char)from[2])) {
            from += 2;
            in_flag = true;
        }
        in_flag = in_flag && (*from == '-' || islower((unsigned char)*from));
        *to++ = (char)(in_flag && *from == '-' ? '_' : *from);
    }
    *to = '\0';
}

opd_status config_blame(const struct config *config, const void *member, const char *flag,
                        opd_error *error)
{
    for (const struct origin *origin = config->origins; origin; origin = origin->next) {
        if (origin->member == member) {
            spell_as_keys(error->message);
            return error_prefix(error, "%s:%d: %s: ", config->file, origin->line, origin->key);
        }
    }
    return flag ? error_prefix(error, "--%s: ", flag) : error->status;
}

static opd_status check_folder(const struct config *config, const char *flag,
                               const char *const *path, opd_error *error)
{
    DIR *folder = opendir(*path);

    if (!folder) {
        opd_error_set(error, OPD_UNAVAILABLE, "cannot read the folder %s: %s", *path,
                      strerror(errno));
        return config_blame(config, path, flag, error);
    }
    (void)closedir(folder);
    return OPD_OK;
}

/* Connections must not take the descriptors that replacing a worker needs. */
static void fit_descriptors(struct config *config)
{
    size_t reserve = 64 + 8 * config_worker_count(config);
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) {
        return;
    }
    struct rlimit raised = {size_min(config->max_connections + reserve, limit.rlim_max),
                            limit.rlim_max};
    if (raised.rlim_cur > limit.rlim_cur && setrlimit(RLIMIT_NOFILE, &raised) == 0) {
        limit = raised;
    }
    size_t room = size_max(limit.rlim_cur, reserve + 1) - reserve;
    if (room < config->max_connections) {
        log_info("the limit on open files leaves room for %zu connections", room);
        config->max_connections = room;
    }
}

static opd_status check_files(const struct config *config, opd_error *error)
{
    const struct {
        const char *flag;
        const char *const *path;
    } files[] = {
        {"token-file", &config->token_file},   {"admin-token-file", &config->admin_token_file},
        {"http-cert", &config->http_cert},     {"http-key", &config->http_key},
        {"remote-cert", &config->remote_cert}, {"remote-key", &config->remote_key},
        {"remote-ca", &config->remote_ca},
    };

    for (size_t i = 0; i < COUNT_OF(files); i++) {
        const char *path = *files[i].path;

        if (path && access(path, R_OK) != 0) {
            opd_error_set(error, OPD_UNAVAILABLE, "cannot read %s: %s", path, strerror(errno));
            return config_blame(config, files[i].path, files[i].flag, error);
        }
    }
    return OPD_OK;
}

static opd_status conflict(const struct config *config, const void *member, const char *message,
                           opd_error *error)
{
    opd_error_set(error, OPD_INVALID_ARGUMENT, "%s", message);
    return config_blame(config, member, NULL, error);
}

static opd_status check_certificates(const struct config *config, opd_error *error)
{
    if (!config->http_cert != !config->http_key) {
        return conflict(config, config->http_cert ? &config->http_cert : &config->http_key,
                        "--http-cert and --http-key go together", error);
    }
    if (config->http_cert && !config->http) {
        return conflict(config, &config->http_cert,
                        "--http-cert needs --http; it does not protect --listen", error);
    }
    if (config->remote_workers.count > 0 &&
        !(config->remote_cert && config->remote_key && config->remote_ca)) {
        return conflict(config, &config->remote_workers.items[0],
                        "--remote-worker needs --remote-cert, --remote-key and --remote-ca", error);
    }
    return OPD_OK;
}

static opd_status check_remote_workers(const struct config *config, opd_error *error)
{
    struct credentials credentials = {config->remote_cert, config->remote_key, config->remote_ca};

    for (size_t i = 0; i < config->remote_workers.count; i++) {
        if (dial_check(config->remote_workers.items[i], &credentials, error)) {
            return config_blame(config, &config->remote_workers.items[i], "remote-worker", error);
        }
    }
    return OPD_OK;
}

size_t config_worker_count(const struct config *config)
{
    return config->workers + config->gpus.count + config->remote_workers.count;
}

static opd_status check_workers(const struct config *config, opd_error *error)
{
    size_t count = config_worker_count(config);

    if (count == 0 || count >= CONFIG_MAX_WORKERS) {
        opd_error_set(error, OPD_INVALID_ARGUMENT,
                      "--workers, --gpu and --remote-worker make %zu workers; expected 1 to %d",
                      count, CONFIG_MAX_WORKERS - 1);
        return config_blame(config, &config->workers, NULL, error);
    }
    return OPD_OK;
}

static opd_status check_mask(const struct config *config, opd_error *error)
{
    uint64_t masked;

    if (config->cpu_mask && cpu_mask_parse(config->cpu_mask, &masked, error)) {
        return config_blame(config, &config->cpu_mask, "cpu-mask", error);
    }
    return OPD_OK;
}

opd_status config_complete(struct config *config, opd_error *error)
{
    opd_status status = check_workers(config, error);

    status = status ? status : check_mask(config, error);
    status = status ? status : check_certificates(config, error);
    status = status ? status : check_files(config, error);
    status = status ? status : check_remote_workers(config, error);
    if (status == OPD_OK && config->models) {
        status = check_folder(config, "models", &config->models, error);
    }
    for (size_t i = 0; status == OPD_OK && i < config->plugins.count; i++) {
        status = check_folder(config, "plugins", &config->plugins.items[i], error);
    }
    if (status != OPD_OK) {
        return status;
    }
    installed_path(INSTALLED_WORKER, config->worker_program, sizeof config->worker_program);
    installed_path(INSTALLED_PLUGINS, config->installed_plugins, sizeof config->installed_plugins);
    if (access(config->worker_program, X_OK) != 0) {
        return OPD_FAIL(error, OPD_NOT_FOUND,
                        "cannot run %s: %s; opd runs from where \"make install\" puts it",
                        config->worker_program, strerror(errno));
    }
    /* A request and its reply must fit the budget together. */
    config->max_message_bytes = size_min(config->max_message_bytes, config->max_memory_bytes / 2);
    fit_descriptors(config);
    return OPD_OK;
}

void config_fini(struct config *config)
{
    pool_fini(&config->pool);
}
