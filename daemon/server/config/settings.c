#include "daemon/server/config/settings.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stddef.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon/base/log.h"
#include "daemon/base/memory.h"
#include "daemon/base/number.h"
#include "daemon/base/size.h"
#include "daemon/server/config/ensemble.h"
#include "daemon/server/config/pipeline_file.h"
#include "daemon/server/config/triton_settings.h"
#include "proto/util/inifile.h"
#include "proto/util/text.h"

#define SECTION "model"

const char *const settings_endings[] = {".ini", "/config.ini", "/" TRITON_CONFIG};

enum {
    LONGEST_DELAY_US = 60000000
};

enum kind {
    BOOLEAN,
    COUNT,
    PRECISION,
    DEVICE,
    EXACT_SHAPES,
    SHAPE_BOUND,
};

struct key {
    const char *name;
    enum kind kind;
    size_t offset;
    size_t least;
    size_t most;
};

/* Plugins name the devices, so only a worker can tell whether there is such a one. */
static bool parse_device(const char *text, char name[static SETTINGS_MAX_DEVICE])
{
    size_t length = 0;

    for (; length < SETTINGS_MAX_DEVICE - 1 &&
           (isalnum((unsigned char)text[length]) || text[length] == '_');
         length++) {
        name[length] = (char)tolower((unsigned char)text[length]);
    }
    return length > 0 && text[length] == '\0';
}

static void pack_shapes(struct pack *pack, const char *key, const struct shapes *shapes)
{
    pack_array(pack, key);
    for (size_t i = 0; i < shapes->count; i++) {
        const struct named_shape *shape = &shapes->items[i];

        if (i == 0 || shape[-1].set != shape->set) {
            pack_array(pack, NULL);
        }
        pack_map(pack, NULL);
        pack_string(pack, "input", shape->input[0] ? shape->input : NULL);
        pack_ints(pack, "shape", (size_t)shape->rank, shape->sizes);
        pack_end(pack);
        if (i + 1 == shapes->count || shape[1].set != shape->set) {
            pack_end(pack);
        }
    }
    pack_end(pack);
}

#define AT(member) offsetof(struct settings, member)

static const struct key keys[] = {
    {"max_batch", COUNT, AT(max_batch), 1, CONFIG_MAX_BATCH},
    {"max_delay_us", COUNT, AT(max_delay_us), 0, LONGEST_DELAY_US},
    {"max_queue", COUNT, AT(max_queue), 1, CONFIG_MAX_QUEUE},
    {"max_run_ms", COUNT, AT(max_run_ms), 1, CONFIG_MAX_MS},
    {"warmup_shapes", EXACT_SHAPES, AT(warmup_shapes), 0, 0},
    {"max_shape", SHAPE_BOUND, AT(max_shape), 0, 0},
    {"device", DEVICE, AT(device), 0, 0},
    {"precision", PRECISION, AT(precision), 0, 0},
    {"tf32", BOOLEAN, AT(tf32), 0, 0},
    {"winograd", BOOLEAN, AT(winograd), 0, 0},
    {"pinned", BOOLEAN, AT(pinned), 0, 0},
};

struct reading {
    struct settings *settings;
    const struct settings_file *file;
    opd_error misplaced;       /* the first entry that would mean nothing to a pipeline */
    int lines[COUNT_OF(keys)]; /* where each key was set, or 0 */
};

static opd_status unknown_key(const char *name, opd_error *error)
{
    if (io_settings_check_home(name, error)) {
        return error->status;
    }
    opd_error_set(error, OPD_INVALID_ARGUMENT, "unknown key \"%s\"; the keys are:", name);
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        error_append(error, "%s %s", i ? "," : "", keys[i].name);
    }
    return OPD_INVALID_ARGUMENT;
}

static opd_status set(struct settings *settings, const struct key *key,
                      const struct inifile_entry *entry, opd_error *error)
{
    void *field = (char *)settings + key->offset;
    const char *text = entry->value;

    switch (key->kind) {
    case BOOLEAN:
        return value_boolean(text, field) ? OPD_OK : inifile_mismatch(entry, VALUE_BOOLEANS, error);
    case PRECISION:
        return value_precision(text, field) ? OPD_OK
                                            : inifile_mismatch(entry, VALUE_PRECISIONS, error);
    case DEVICE:
        memset(field, 0, SETTINGS_MAX_DEVICE);
        return parse_device(text, field)
                   ? OPD_OK
                   : inifile_mismatch(entry, "a name such as cpu or cuda", error);
    case EXACT_SHAPES:
        *(struct shapes *)field = (struct shapes){0}; /* config.pbtxt may have given some */
        return !strchr(text, '*') && value_shapes(text, field)
                   ? OPD_OK
                   : inifile_mismatch(entry, "shapes such as 1x3x224x224, 8x3x224x224", error);
    case SHAPE_BOUND:
        return !strchr(text, ',') && value_shapes(text, field)
                   ? OPD_OK
                   : inifile_mismatch(entry, "a shape such as *x3x1080x1920", error);
    default:
        return number_count(text, key->least, key->most, field)
                   ? OPD_OK
                   : OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                              "%s must be a whole number from %zu to %zu, not \"%s\"", key->name,
                              key->least, key->most, text);
    }
}

static opd_status apply(void *context, const struct inifile_entry *entry, opd_error *error)
{
    struct reading *reading = context;
    size_t i = 0;

    if (entry->key && !reading->misplaced.status && strcmp(entry->key, "max_queue") != 0 &&
        strcmp(entry->key, "max_shape") != 0) {
        opd_error_set(
            &reading->misplaced, OPD_INVALID_ARGUMENT,
            "%s:%d: a pipeline has only max_queue and max_shape; set %s for the models of "
            "its steps",
            reading->file->path, entry->line, entry->key);
    }
    if (io_settings_takes(entry)) {
        return io_settings_set(&reading->settings->ports, reading->file, entry, error);
    }
    if (!entry->key) {
        return OPD_OK;
    }
    if (entry->section[0] && strcmp(entry->section, SECTION) != 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "\"%s\" is in the unknown section [%s]; use [" SECTION
                        "], [input], [output], [task] or no section",
                        entry->key, entry->section);
    }
    while (i < COUNT_OF(keys) && strcmp(keys[i].name, entry->key) != 0) {
        i++;
    }
    if (i == COUNT_OF(keys)) {
        return unknown_key(entry->key, error);
    }
    if (inifile_set_once(entry, &reading->lines[i], error)) {
        return error->status;
    }
    return set(reading->settings, &keys[i], entry, error);
}

/* A broken link or a closed folder counts, so that no settings are dropped in silence. */
static bool locate(char path[PATH_MAX], const char *root, const char *name, const char *ending)
{
    struct stat status;

    return snprintf(path, PATH_MAX, "%s/%s%s", root, name, ending) < PATH_MAX &&
           (lstat(path, &status) == 0 || errno == EACCES);
}

/* The settings get it only if it is whole. */
static opd_status read_pipeline(struct settings *settings, const char *path,
                                opd_status (*read)(struct pipeline *, opd_error *),
                                opd_error *error)
{
    struct pipeline *pipeline = pipeline_new(path);
    opd_status status = pipeline ? read(pipeline, error) : FAIL_NO_MEMORY(error);

    pipeline_free(status ? pipeline : settings->pipeline);
    settings->pipeline = status ? settings->pipeline : pipeline;
    return status;
}

static opd_status read_triton(struct settings *settings, const struct config *config,
                              const char *path, opd_error *error)
{
    struct triton_settings given;

    if (triton_open(&settings->triton, path, error)) {
        return error->status;
    }
    if (triton_settings_read(&given, settings->triton, error)) {
        return error_prefix(error, "%s:", path);
    }
    settings->max_batch =
        given.max_batch ? size_min(given.max_batch, CONFIG_MAX_BATCH) : settings->max_batch;
    settings->max_queue =
        given.max_queue ? size_min(given.max_queue, CONFIG_MAX_QUEUE) : settings->max_queue;
    settings->max_delay_us = size_min(given.max_delay_us, LONGEST_DELAY_US);
    settings->warmup_shapes = given.warmup_shapes;
    if (given.only_cpu && config->workers > 0) {
        (void)parse_device("cpu", settings->device);
    }
    return settings->triton->is_ensemble ? read_pipeline(settings, path, ensemble_read, error)
                                         : OPD_OK;
}

/* These come after the model's own sections, whose labels take precedence. */
static opd_status add_triton_labels(struct settings *settings, const struct settings_file *file,
                                    opd_error *error)
{
    const struct triton_ports *ports = &settings->triton->ports;

    for (size_t i = 0; i < ports->count; i++) {
        const struct triton_port *port = &ports->items[i];
        const struct textproto_field *labels =
            textproto_find(port->message->fields, "label_filename");

        if (labels && labels->text[0] &&
            io_settings_add_triton(&settings->ports, file, port->name, labels, error)) {
            return error->status;
        }
    }
    return OPD_OK;
}

opd_status settings_read(struct settings *settings, const struct config *config, const char *name,
                         struct settings_file place, opd_error *error)
{
    char paths[SETTINGS_FILES][PATH_MAX];
    bool exists[SETTINGS_FILES];
    struct reading reading = {.settings = settings, .file = &place};

    *settings = (struct settings){.max_batch = config->max_batch,
                                  .max_queue = config->max_queue,
                                  .max_run_ms = config->max_run_ms,
                                  .precision = config->precision,
                                  .winograd = true,
                                  .ports.max_pixels = (int64_t)config->max_image_pixels};
    for (size_t i = 0; i < SETTINGS_FILES; i++) {
        exists[i] = locate(paths[i], place.root, name, settings_endings[i]);
    }
    if (exists[SETTINGS_BESIDE] && exists[SETTINGS_INSIDE]) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s and %s both hold its settings; remove one",
                        paths[SETTINGS_BESIDE], paths[SETTINGS_INSIDE]);
    }
    if (exists[SETTINGS_TRITON] && read_triton(settings, config, paths[SETTINGS_TRITON], error)) {
        return error->status;
    }
    for (size_t i = 0; i < SETTINGS_FILES; i++) {
        place.path = paths[i];
        if (exists[i] &&
            (i == SETTINGS_TRITON ? add_triton_labels(settings, &place, error)
                                  : inifile_read(place.path, apply, &reading, error))) {
            return error->status;
        }
    }
    if (place.model && is_pipeline_file(place.model) &&
        read_pipeline(settings, place.model, pipeline_file_read, error)) {
        return error->status;
    }
    if (settings->pipeline && reading.misplaced.status) {
        *error = reading.misplaced;
        return error->status;
    }
    return OPD_OK;
}

void settings_log_passed_over(const struct settings *settings, const char *name)
{
    if (settings->triton && settings->triton->passed_over.text[0]) {
        log_info("model \"%s\": passing over what only tunes Triton: %s", name,
                 settings->triton->passed_over.text);
    }
}

void settings_fini(struct settings *settings)
{
    triton_release(settings->triton);
    pipeline_free(settings->pipeline);
    io_settings_fini(&settings->ports);
}

void settings_pack(const struct settings *settings, struct pack *pack)
{
    for (const struct key *key = keys; key < keys + COUNT_OF(keys); key++) {
        const void *field = (const char *)settings + key->offset;

        switch (key->kind) {
        case BOOLEAN:
            pack_bool(pack, key->name, *(const bool *)field);
            break;
        case COUNT:
            pack_int(pack, key->name, (int64_t) * (const size_t *)field);
            break;
        case PRECISION:
            pack_string(pack, key->name, opd_dtype_name(*(const opd_dtype *)field));
            break;
        case DEVICE:
            pack_string(pack, key->name, *(const char *)field ? field : NULL);
            break;
        default:
            pack_shapes(pack, key->name, field);
        }
    }
    io_settings_pack(&settings->ports, pack);
}
