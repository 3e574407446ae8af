/* The [input] and [output] sections of a model's settings. Only their syntax is checked here: the
 * worker knows the model. Labels are read at once, so every worker gets the same ones for as long
 * as these settings last. */
#ifndef SERVER_CONFIG_PORT_SETTINGS_H
#define SERVER_CONFIG_PORT_SETTINGS_H

#include "daemon/server/config/inifile.h"
#include "proto/pack.h"

enum {
    PORT_SETTINGS_MAX_SECTIONS = 64
};

/* A zeroed one is empty. */
struct port_settings {
    int64_t max_pixels;
    struct port_section *sections[PORT_SETTINGS_MAX_SECTIONS];
    size_t section_count;
    char *label_files[PORT_SETTINGS_MAX_SECTIONS]; /* that were read, or could not be */
    size_t label_file_count;
};

void port_settings_fini(struct port_settings *ports);

/* Whether the entry is in one of those sections. */
bool port_settings_takes(const struct inifile_entry *entry);

/* For such an entry of the file at `path`, which is absolute. */
opd_status port_settings_set(struct port_settings *ports, const char *path,
                             const struct inifile_entry *entry, opd_error *error);

/* The section that has this key, "input" or "output", or NULL. */
const char *port_settings_home(const char *key);

/* Adds the arrays `inputs` and `outputs` to the open map. Each item has a `name`, which may be nil,
 * `where` it starts, and its keys; `labels` is an array. */
void port_settings_pack(const struct port_settings *ports, struct pack *pack);

#endif
