/* A model's own settings, and the file that holds them. */
#ifndef SERVER_CONFIG_SETTINGS_H
#define SERVER_CONFIG_SETTINGS_H

#include "daemon/server/config/config.h"
#include "daemon/server/config/input_output_settings.h"
#include "daemon/server/config/pipeline.h"
#include "daemon/server/config/values.h"
#include "proto/msgpack/pack.h"

enum {
    SETTINGS_MAX_DEVICE = 32
};

/* The files that may hold a model's settings. The path of each is ROOT/NAME and its ending. */
enum {
    SETTINGS_BESIDE,
    SETTINGS_INSIDE,
    SETTINGS_TRITON,
    SETTINGS_FILES
};
extern const char *const settings_endings[SETTINGS_FILES];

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
    bool pinned;

    struct io_settings ports;
    struct triton_config *triton; /* NULL without a config.pbtxt */
    struct pipeline *pipeline;    /* NULL for a model that workers load */
};

/* What the files do not give comes from `config`, or has its default. `place` needs no `path`. */
opd_status settings_read(struct settings *settings, const struct config *config, const char *name,
                         struct settings_file place, opd_error *error);

/* Those of its config.pbtxt, or none. */
static inline const struct triton_ports *settings_declared_ports(const struct settings *settings)
{
    return &(settings->triton ? settings->triton : &triton_defaults)->ports;
}

/* Logs what its config.pbtxt has that only tunes Triton, if anything. */
void settings_log_passed_over(const struct settings *settings, const char *name);

/* Whatever the result of settings_read(), or for a zeroed struct. */
void settings_fini(struct settings *settings);

/* Adds each setting to the open map, under its key. Shapes are an array of sets, and each set an
 * array of {input: name or nil, shape}. */
void settings_pack(const struct settings *settings, struct pack *pack);

#endif
