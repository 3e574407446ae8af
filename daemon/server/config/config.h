/* The daemon's settings. They do not change once it runs. */
#ifndef SERVER_CONFIG_CONFIG_H
#define SERVER_CONFIG_CONFIG_H

#include <limits.h>
#include <opd/plugin.h>

#include "daemon/base/pool.h"

enum {
    CONFIG_LEAST_PROGRESS = 64 << 10, /* bytes in each stall timeout, unless the message ends */
    CONFIG_MAX_WORKERS = 64, /* a set of workers is a uint64_t; reloads keep one place free */
    CONFIG_MAX_REPEATS = CONFIG_MAX_WORKERS,
    CONFIG_MAX_BATCH = 1024,
    CONFIG_MAX_QUEUE = 65536,
    CONFIG_MAX_MS = 86400000,
};

struct strings {
    const char *items[CONFIG_MAX_REPEATS];
    size_t count;
};

/* Where the config file set a member of the config, or an item of one. */
struct origin {
    const void *member;
    const char *key;
    int line;
    const struct origin *next;
};

/* Strings are NULL when absent. */
struct config {
    const char *file;
    struct strings listen;
    const char *http;
    const char *http_cert;
    const char *http_key;
    const char *grpc;
    const char *grpc_cert;
    const char *grpc_key;
    const char *metrics;
    const char *zmq;
    const char *detector;
    const char *token_file;
    const char *admin_token_file;
    bool allow_anonymous;
    bool allow_load;
    struct strings allowed_hosts;

    const char *models;
    struct strings load_models; /* which imply the next */
    bool explicit_load;
    bool watch;
    size_t settle_ms;
    struct strings plugins;
    const char *state_folder;
    opd_log_level log_level;

    size_t workers; /* on this machine's CPU */
    size_t threads; /* 0: the workers share the cores */
    const char *cpu_mask;
    opd_dtype precision;
    struct strings gpus; /* distinct, each as DEVICE:INDEX */
    struct strings remote_workers;
    const char *remote_cert;
    const char *remote_key;
    const char *remote_ca;
    size_t remote_timeout_ms;

    size_t max_batch;
    size_t max_queue;
    size_t max_run_ms;
    size_t max_in_flight;
    size_t max_connections;
    size_t max_message_bytes;
    size_t max_request_bytes; /* these three are 0 until config_complete(), unless they are set */
    size_t max_memory_bytes;
    size_t max_model_bytes;
    size_t max_cache_bytes;  /* 0: workers choose by the disk's size */
    size_t max_unread_bytes; /* of replies that no worker wrote; it has no flag */
    size_t max_image_pixels;
    size_t start_timeout_ms;
    size_t load_timeout_ms;
    size_t cool_down_ms;
    size_t stall_timeout_ms;
    size_t stop_delay_ms;
    size_t stop_timeout_ms;

    bool check;
    bool help;
    bool version;

    char worker_program[PATH_MAX];
    char installed_plugins[PATH_MAX];
    const struct origin *origins;
    struct pool pool; /* holds the strings and the origins */
};

/* Checks the settings against each other and the files that they name, and derives from the machine
 * what they left open. OPD_INVALID_ARGUMENT means that a setting is at fault, and OPD_UNAVAILABLE
 * that a file is, which may yet appear. */
opd_status config_complete(struct config *config, opd_error *error);
void config_fini(struct config *config);

/* Makes an error name the setting that `member` points to, and returns its status. If the
 * file set it, the message gains "FILE:LINE: KEY: " and spells flags as keys. If not, it gains
 * "--FLAG: ", unless `flag` is NULL. */
opd_status config_error_at(const struct config *config, const void *member, const char *flag,
                           opd_error *error);

/* Of all kinds. */
size_t config_worker_count(const struct config *config);

#endif
