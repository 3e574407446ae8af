/* The settings that a config.pbtxt stands for. A model's own settings are read after them, and take
 * precedence. */
#ifndef SERVER_CONFIG_TRITON_SETTINGS_H
#define SERVER_CONFIG_TRITON_SETTINGS_H

#include "daemon/server/config/triton.h"
#include "daemon/server/config/values.h"

/* Each is 0 or empty where the file leaves it open. */
struct triton_settings {
    size_t max_batch;
    size_t max_delay_us;
    size_t max_queue;
    bool only_cpu;
    struct shapes warmup_shapes; /* as many whole sets as fit */
};

/* A fault's message starts with "LINE: ". */
opd_status triton_settings_read(struct triton_settings *settings,
                                const struct triton_config *config, opd_error *error);

#endif
