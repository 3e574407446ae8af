#include "daemon/server/config/config.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/base/cpu_features.h"
#include "daemon/base/log.h"
#include "daemon/base/memory_limit.h"
#include "daemon/base/size.h"
#include "daemon/link/remote_link.h"
#include "proto/util/installed.h"
#include "proto/util/text.h"

/* Shares of the machine's or the cgroup's memory, in percent. */
enum {
    MESSAGES_SHARE = 20,
    WORKING_SHARE = 25, /* for all local workers together */
    MODELS_SHARE = 40,  /* and whatever those two leave of theirs */
    UNREAD_SHARE = 3,   /* the rest is for code, plan caches and the peaks of loads */
};

static const size_t largest_default = (size_t)2 << 30;
static const size_t most_unread_bytes = 128 << 20;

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

opd_status config_error_at(const struct config *config, const void *member, const char *flag,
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
        return config_error_at(config, path, flag, error);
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

static void fit_memory(struct config *config)
{
    size_t percent = memory_limit() / 100;
    size_t local = config->workers + config->gpus.count;

    if (config->max_memory_bytes == 0) {
        config->max_memory_bytes = size_min(MESSAGES_SHARE * percent, largest_default);
    }
    if (config->max_request_bytes == 0) {
        config->max_request_bytes =
            size_min(local > 0 ? WORKING_SHARE * percent / local : SIZE_MAX, largest_default);
    }
    if (config->max_model_bytes == 0) {
        size_t taken = config->max_memory_bytes + local * config->max_request_bytes;

        config->max_model_bytes = MODELS_SHARE * percent +
                                  size_subtract((MESSAGES_SHARE + WORKING_SHARE) * percent, taken);
    }
    config->max_unread_bytes = size_min(UNREAD_SHARE * percent, most_unread_bytes);
    /* A request and its reply must fit the budget together. */
    config->max_message_bytes = size_min(config->max_message_bytes, config->max_memory_bytes / 2);
}

static opd_status check_files(const struct config *config, opd_error *error)
{
    const struct {
        const char *flag;
        const char *const *path;
    } files[] = {
        {"token-file", &config->token_file},   {"admin-token-file", &config->admin_token_file},
        {"http-cert", &config->http_cert},     {"http-key", &config->http_key},
        {"grpc-cert", &config->grpc_cert},     {"grpc-key", &config->grpc_key},
        {"remote-cert", &config->remote_cert}, {"remote-key", &config->remote_key},
        {"remote-ca", &config->remote_ca},
    };

    for (size_t i = 0; i < COUNT_OF(files); i++) {
        const char *path = *files[i].path;

        if (path && access(path, R_OK) != 0) {
            opd_error_set(error, OPD_UNAVAILABLE, "cannot read %s: %s", path, strerror(errno));
            return config_error_at(config, files[i].path, files[i].flag, error);
        }
    }
    return OPD_OK;
}

static opd_status conflict(const struct config *config, const void *member, const char *message,
                           opd_error *error)
{
    opd_error_set(error, OPD_INVALID_ARGUMENT, "%s", message);
    return config_error_at(config, member, NULL, error);
}

/* For the flags --NAME, --NAME-cert and --NAME-key. */
static opd_status check_tls(const struct config *config, const char *name, const char *place,
                            const char *const *cert, const char *const *key, opd_error *error)
{
    if (!*cert != !*key) {
        opd_error_set(error, OPD_INVALID_ARGUMENT, "--%s-cert and --%s-key go together", name,
                      name);
    } else if (*cert && !place) {
        opd_error_set(error, OPD_INVALID_ARGUMENT,
                      "--%s-cert needs --%s; it does not protect --listen", name, name);
    } else {
        return OPD_OK;
    }
    return config_error_at(config, *cert ? cert : key, NULL, error);
}

static opd_status check_certificates(const struct config *config, opd_error *error)
{
    if (check_tls(config, "http", config->http, &config->http_cert, &config->http_key, error) ||
        check_tls(config, "grpc", config->grpc, &config->grpc_cert, &config->grpc_key, error)) {
        return error->status;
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
    struct tls_files files = {config->remote_cert, config->remote_key, config->remote_ca};

    for (size_t i = 0; i < config->remote_workers.count; i++) {
        if (remote_link_check(config->remote_workers.items[i], &files, error)) {
            return config_error_at(config, &config->remote_workers.items[i], "remote-worker",
                                   error);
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
        return config_error_at(config, &config->workers, NULL, error);
    }
    return OPD_OK;
}

opd_status config_complete(struct config *config, opd_error *error)
{
    opd_status status = check_workers(config, error);

    if (!status && config->cpu_mask && cpu_mask_parse(config->cpu_mask, &(uint64_t){0}, error)) {
        return config_error_at(config, &config->cpu_mask, "cpu-mask", error);
    }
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
    fit_memory(config);
    fit_descriptors(config);
    return OPD_OK;
}

void config_fini(struct config *config)
{
    pool_fini(&config->pool);
}
