/* A model's own settings, and the file that holds them. */
#ifndef SERVER_CONFIG_SETTINGS_H
#define SERVER_CONFIG_SETTINGS_H

#include "daemon/server/config/config.h"
#include "daemon/server/config/port_settings.h"
#include "daemon/server/config/values.h"
#include "proto/pack.h"

enum {
    SETTINGS_MAX_DEVICE = 32
};

struct settings {
    size_t max_batch;
    size_t max_delay_us;
    size_t max_queue;
    size_t max_run_ms;
    struct shapes warmup_shapes; /* without SHAPE_ANY */
    struct shapes max_shape;     /* at most one set */

    char device[SETTINGS_MAX_DEVICE]; /* in lower case; empty if the file names none */
    opd_dtype precision;
    bool tf32;
    bool winograd;

    struct port_settings ports;
};

/* Reads ROOT/NAME.ini or ROOT/NAME/config.ini. What neither gives comes from `config`, or has its
 * default. */
opd_status settings_read(struct settings *settings, const struct config *config, const char *root,
                         const char *name, opd_error *error);

/* Whatever the result of settings_read(), or for a zeroed struct. */
void settings_fini(struct settings *settings);

/* Adds each setting to the open map, under its key. Shapes are an array of sets, and each set an
 * array of {input: name or nil, shape}. */
void settings_pack(const struct settings *settings, struct pack *pack);

#endif
