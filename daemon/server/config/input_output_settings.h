/* The [input], [output] and [task] sections of a model's settings. Only their syntax is checked
 * here: the worker knows the model. Labels are read at once, so every worker gets the same ones for
 * as long as these settings last. */
#ifndef SERVER_CONFIG_INPUT_OUTPUT_SETTINGS_H
#define SERVER_CONFIG_INPUT_OUTPUT_SETTINGS_H

#include "daemon/base/dependencies.h"
#include "daemon/server/config/triton.h"
#include "proto/msgpack/pack.h"
#include "proto/util/inifile.h"

enum {
    IO_SETTINGS_MAX_SECTIONS = 64
};

/* A file of settings, and where those that it names may lie. */
struct settings_file {
    const char *path;
    const char *root;                  /* the models folder */
    const char *model;                 /* the ONNX file, or NULL */
    struct dependencies *dependencies; /* gets each file that is read, or cannot be */
};

/* A zeroed one is empty. */
struct io_settings {
    int64_t max_pixels;
    struct port_section *sections[IO_SETTINGS_MAX_SECTIONS];
    size_t section_count;
    struct pool pool; /* holds the sections */
};

void io_settings_fini(struct io_settings *ports);

/* Whether the entry is in one of those sections. */
bool io_settings_takes(const struct inifile_entry *entry);

/* For such an entry. */
opd_status io_settings_set(struct io_settings *ports, const struct settings_file *file,
                           const struct inifile_entry *entry, opd_error *error);

/* Adds a section after the others, with labels that hold unless one of those names some. */
opd_status io_settings_add_triton(struct io_settings *ports, const struct settings_file *file,
                                  const char *output, const struct textproto_field *labels,
                                  opd_error *error);

/* For a key that its own section lacks: fails if it belongs under one of these. */
opd_status io_settings_check_home(const char *key, opd_error *error);

/* Adds `max_pixels` and the arrays `inputs`, `outputs` and `tasks` to the open map. Each item has a
 * `name`, which may be nil, `where` it starts, and the keys that it sets; `labels` is an array, of
 * which the last `spare_labels` count only if the classes need them. `triton` marks a section from
 * config.pbtxt. */
void io_settings_pack(const struct io_settings *ports, struct pack *pack);

#endif
