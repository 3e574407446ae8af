#include "daemon/server/workers/open_link.h"

#include "daemon/base/log.h"
#include "daemon/link/local_link.h"
#include "daemon/link/remote_link.h"

struct command {
    const char *words[2 * CONFIG_MAX_REPEATS + 18];
    size_t count;
    char threads[24];
    char max_request_bytes[24];
    char max_cache_bytes[24];
};

static void add_flag(struct command *command, const char *flag, const char *value)
{
    if (value) {
        command->words[command->count++] = flag;
        command->words[command->count++] = value;
    }
}

static void write_command(struct command *command, const struct worker_context *shared,
                          const struct link_target *target)
{
    const struct config *config = shared->config;

    *command = (struct command){.words = {config->worker_program}, .count = 1};
    (void)snprintf(command->threads, sizeof command->threads, "%zu", target->threads);
    (void)snprintf(command->max_request_bytes, sizeof command->max_request_bytes, "%zu",
                   config->max_request_bytes);
    (void)snprintf(command->max_cache_bytes, sizeof command->max_cache_bytes, "%zu",
                   config->max_cache_bytes);
    add_flag(command, "--device", target->address);
    add_flag(command, "--threads", command->threads);
    add_flag(command, "--plugins", config->installed_plugins);
    for (size_t i = 0; i < config->plugins.count; i++) {
        add_flag(command, "--plugins", config->plugins.items[i]);
    }
    add_flag(command, "--state-dir", shared->state->folder);
    add_flag(command, "--log-level", log_level_name(config->log_level));
    add_flag(command, "--cpu-mask", config->cpu_mask);
    add_flag(command, "--max-request-bytes", command->max_request_bytes);
    add_flag(command, "--max-cache-bytes", command->max_cache_bytes);
}

struct worker_link *open_link(const struct worker_context *shared, const struct link_target *target,
                              const struct link_events *events, void *context, opd_error *error)
{
    const struct config *config = shared->config;
    struct command command;

    if (target->remote) {
        struct remote_link_options remote = {
            .url = target->address,
            .files = {config->remote_cert, config->remote_key, config->remote_ca},
            .id = target->id,
            .timeout_ms = config->remote_timeout_ms,
            .start_timeout_ms = config->start_timeout_ms,
            .max_request_bytes = config->max_request_bytes,
        };

        return remote_link_start(shared->loop, &remote, events, context, error);
    }
    state_restore(shared->state);
    write_command(&command, shared, target);

    struct local_link_options local = {
        .program = config->worker_program,
        .words = command.words,
        .id = target->id,
        .retry = target->retry,
        .quarantine = &shared->quarantine,
        .socket_folder = shared->state->own,
        .socket_folder_descriptor = shared->state->own_descriptor,
        .socket_number = target->slot,
        .shares_memory = true,
        .requests_descriptor = shared->memory->requests.worker_descriptor,
        .replies_descriptor = shared->memory->replies.worker_descriptor,
    };
    return local_link_start(shared->loop, &local, events, context, error);
}
