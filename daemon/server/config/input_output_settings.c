#include "daemon/server/config/input_output_settings.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "daemon/base/confine.h"
#include "daemon/base/number.h"
#include "daemon/base/size.h"
#include "daemon/server/config/labels.h"
#include "daemon/server/config/values.h"
#include "proto/messages/task.h"
#include "proto/util/file.h"
#include "proto/util/text.h"

#define TIMES "\xC3\x97"

enum {
    OUTPUT_POSTPROCESS,
    OUTPUT_AXIS,
    OUTPUT_LABELS,
    OUTPUT_KEYS
};

static const char *const output_keys[] = {"postprocess", "axis", "labels"};
static const char *const postprocesses[] = {"none", "softmax", "sigmoid", "argmax"};

enum section_kind {
    SECTION_INPUT,
    SECTION_OUTPUT,
    SECTION_TASK,
    SECTION_KINDS
};

static const char *const section_names[] = {"input", "output", "task"};

enum {
    MOST_KEYS = 32
};

struct port_section {
    enum section_kind kind;
    char *name; /* empty if the heading gives none */
    char *where;
    int lines[MOST_KEYS]; /* where each key was set, or 0 */

    struct preprocess preprocess;
    struct task task;

    unsigned postprocess;
    int64_t axis;
    struct pack labels;
    size_t spare_labels;
    bool is_triton;
};

static opd_status read_choice(const struct inifile_entry *entry, const char *const *choices,
                              size_t count, unsigned *value, opd_error *error)
{
    opd_error expected = {.message = "one of"};
    const char *comma = "";

    for (unsigned i = 0; i < count; i++) {
        if (choices[i] && strcasecmp(entry->value, choices[i]) == 0) {
            *value = i;
            return OPD_OK;
        }
        if (choices[i]) {
            error_append(&expected, "%s %s", comma, choices[i]);
            comma = ",";
        }
    }
    return inifile_mismatch(entry, expected.message, error);
}

/* A decimal number or a fraction. Returns what follows it and its spaces, or NULL. */
static const char *scan_number(const char *text, double *value)
{
    char *end;

    *value = strtod(text, &end);
    if (end == text) {
        return NULL;
    }
    end += strspn(end, " ");
    if (*end == '/') {
        *value /= strtod(end + 1, &end);
    }
    return isfinite(*value) ? end + strspn(end, " ") : NULL;
}

/* One number for all channels or one for each, bare or as Python prints them. */
static bool scan_triple(const char *text, double *values)
{
    const char *ending = text[0] == '[' ? "]" : text[0] == '(' ? ")" : "";
    int count = 0;

    for (text += strlen(ending); count < 3 && strcmp(text, ending) != 0; count++) {
        text = scan_number(text, &values[count]);
        if (!text) {
            return false;
        }
        text += *text == ',';
    }
    if (count == 1) {
        values[1] = values[2] = values[0];
    }
    return (count == 1 || count == 3) && strcmp(text, ending) == 0;
}

static bool scan_pair(const char *text, int64_t *sides)
{
    char *end;

    sides[AXIS_X] = sides[AXIS_Y] = strtoll(text, &end, 10);
    end += strspn(end, " ");
    if (*end == 'x' || *end == 'X' || strncmp(end, TIMES, strlen(TIMES)) == 0) {
        sides[AXIS_Y] = strtoll(end + (*end == TIMES[0] ? strlen(TIMES) : 1), &end, 10);
    }
    return *end == '\0' && sides[AXIS_X] >= 1 && sides[AXIS_X] <= PICTURE_MAX_SIDE &&
           sides[AXIS_Y] >= 1 && sides[AXIS_Y] <= PICTURE_MAX_SIDE;
}

static opd_status read_triple(const struct inifile_entry *entry, double *values, opd_error *error)
{
    bool is_color = strcmp(entry->key, "pad") == 0 || strcmp(entry->key, "background") == 0;

    if (!scan_triple(entry->value, values)) {
        return inifile_mismatch(entry, "one number or three, such as 0.5 or 0.485, 0.456, 0.406",
                                error);
    }
    for (int i = 0; i < 3; i++) {
        if (is_color && (values[i] < 0 || values[i] > 255)) {
            return inifile_mismatch(entry, "from 0 to 255", error);
        }
        if (strcmp(entry->key, "std") == 0 && values[i] <= 0) {
            return inifile_mismatch(entry, "positive", error);
        }
    }
    return OPD_OK;
}

static opd_status set_key(void *settings, const struct setting_key *key,
                          const struct inifile_entry *entry, opd_error *error)
{
    void *field = (char *)settings + key->offset;
    const char *rest;
    size_t count;

    switch (key->type) {
    case SETTING_CHOICE:
        return read_choice(entry, key->choices, COUNT_OF(key->choices), field, error);
    case SETTING_FLAG:
        return value_boolean(entry->value, field) ? OPD_OK
                                                  : inifile_mismatch(entry, VALUE_BOOLEANS, error);
    case SETTING_COUNT:
        if (!number_count(entry->value, 1, SETTING_MAX_COUNT, &count)) {
            return inifile_mismatch(entry, "a whole number from 1 to 65535", error);
        }
        *(int64_t *)field = (int64_t)count;
        return OPD_OK;
    case SETTING_PAIR:
        return scan_pair(entry->value, field)
                   ? OPD_OK
                   : inifile_mismatch(entry,
                                      strcmp(key->name, "keypoints") == 0
                                          ? "their number and the values of each, such as 17x3"
                                          : "one side or WIDTHxHEIGHT, such as 224 or 640x480",
                                      error);
    case SETTING_NUMBER:
        rest = scan_number(entry->value, field);
        return rest && !*rest && *(double *)field > 0
                   ? OPD_OK
                   : inifile_mismatch(entry, "a positive number, such as 0.5 or 1/255", error);
    case SETTING_FRACTION:
        rest = scan_number(entry->value, field);
        return rest && !*rest && *(double *)field >= 0 && *(double *)field <= 1
                   ? OPD_OK
                   : inifile_mismatch(entry, "a number from 0 to 1", error);
    case SETTING_TEXT:
        count = (size_t)snprintf(field, SETTING_TEXT_BYTES, "%s", entry->value);
        return count > 0 && count < SETTING_TEXT_BYTES
                   ? OPD_OK
                   : inifile_mismatch(entry, "a name of 1 to 255 bytes", error);
    default:
        return read_triple(entry, field, error);
    }
}

/* Clients can read every label, so the file is confined as external data is. */
static opd_status read_labels(struct port_section *section, const struct settings_file *file,
                              const char *name, opd_error *error)
{
    int folder = name[0] == '/' ? 0 : (int)(strrchr(file->path, '/') + 1 - file->path);
    char path[PATH_MAX];
    char real[PATH_MAX];

    if (snprintf(path, sizeof path, "%.*s%s", folder, file->path, name) >= PATH_MAX) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the labels file's path is too long");
    }
    if (dependencies_add_now(file->dependencies, path, error)) {
        return error->status;
    }
    bool exists = realpath(path, real);
    int cause = errno;
    /* Not even whether a file exists elsewhere is told. */
    if (exists ? !path_is_confined(real, file->root, file->path) &&
                     !path_is_confined(real, NULL, file->model)
               : path_leaves_folder(name)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the labels file is not in the models folder; put it beside the model");
    }
    if (!exists) {
        return OPD_FAIL(error, file_status(cause), "cannot read %s: %s", path, strerror(cause));
    }
    if (dependencies_add_now(file->dependencies, real, error)) {
        return error->status;
    }
    return labels_read(real, &section->labels, &section->spare_labels, error);
}

static opd_status read_axis(const struct inifile_entry *entry, int64_t *axis, opd_error *error)
{
    char *end;

    *axis = strtoll(entry->value, &end, 10);
    if (end == entry->value || *end || *axis < -OPD_MAX_RANK || *axis >= OPD_MAX_RANK) {
        return inifile_mismatch(entry, "the number of an axis, such as 1 or -1", error);
    }
    return OPD_OK;
}

/* The name of a section's key, or NULL past the last. */
static const char *key_name(enum section_kind kind, size_t index)
{
    switch (kind) {
    case SECTION_INPUT:
        return preprocess_keys[index].name;
    case SECTION_OUTPUT:
        return index < OUTPUT_KEYS ? output_keys[index] : NULL;
    default:
        return index == 0 ? "labels" : task_keys[index - 1].name;
    }
}

static bool find_key(enum section_kind kind, const char *name, size_t *index)
{
    for (*index = 0; key_name(kind, *index); ++*index) {
        if (strcmp(key_name(kind, *index), name) == 0) {
            return true;
        }
    }
    return false;
}

opd_status io_settings_check_home(const char *key, opd_error *error)
{
    size_t index;

    for (enum section_kind kind = 0; kind < SECTION_KINDS; kind++) {
        if (find_key(kind, key, &index)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s belongs under [%s]", key,
                            section_names[kind]);
        }
    }
    return OPD_OK;
}

static opd_status unknown_key(enum section_kind kind, const char *name, opd_error *error)
{
    if (io_settings_check_home(name, error)) {
        return error->status;
    }
    opd_error_set(error, OPD_INVALID_ARGUMENT, "unknown key \"%s\"; the keys of [%s] are:", name,
                  section_names[kind]);
    for (size_t i = 0; key_name(kind, i); i++) {
        error_append(error, "%s %s", i ? "," : "", key_name(kind, i));
    }
    return OPD_INVALID_ARGUMENT;
}

/* SECTION_KINDS for any other. */
static enum section_kind kind_of(const struct inifile_entry *entry)
{
    size_t length = strcspn(entry->section, " ");
    enum section_kind kind = 0;

    while (kind < SECTION_KINDS && !(length == strlen(section_names[kind]) &&
                                     strncmp(entry->section, section_names[kind], length) == 0)) {
        kind++;
    }
    return kind;
}

bool io_settings_takes(const struct inifile_entry *entry)
{
    return kind_of(entry) < SECTION_KINDS;
}

/* NULL on failure. */
static struct port_section *add_section(struct io_settings *ports, enum section_kind kind,
                                        const char *subject, const char *path, int line,
                                        opd_error *error)
{
    if (ports->section_count == IO_SETTINGS_MAX_SECTIONS) {
        opd_error_set(error, OPD_INVALID_ARGUMENT, "the limit is %d sections",
                      IO_SETTINGS_MAX_SECTIONS);
        return NULL;
    }
    size_t where_size = strlen(path) + sizeof ":2147483647";
    struct port_section *section = pool_allocate(&ports->pool, 1, sizeof *section);
    char *name = pool_string(&ports->pool, subject);
    char *where = pool_allocate(&ports->pool, where_size, 1);

    if (!section || !name || !where) {
        opd_error_set(error, OPD_OVERLOADED, "out of memory");
        return NULL;
    }
    *section = (struct port_section){
        .kind = kind, .name = name, .where = where, .preprocess = preprocess_defaults};
    section->preprocess.max_pixels = ports->max_pixels;
    (void)snprintf(where, where_size, "%s:%d", path, line);
    ports->sections[ports->section_count++] = section;
    return section;
}

/* A heading that comes again goes on with its section. NULL on failure. */
static struct port_section *open_section(struct io_settings *ports, const char *path,
                                         const struct inifile_entry *entry, opd_error *error)
{
    enum section_kind kind = kind_of(entry);

    if (kind == SECTION_TASK && entry->subject[0]) {
        opd_error_set(error, OPD_INVALID_ARGUMENT, "[task] takes no name");
        return NULL;
    }
    for (size_t i = 0; i < ports->section_count; i++) {
        if (ports->sections[i]->kind == kind &&
            strcmp(ports->sections[i]->name, entry->subject) == 0) {
            return ports->sections[i];
        }
    }
    return add_section(ports, kind, entry->subject, path, entry->line, error);
}

opd_status io_settings_set(struct io_settings *ports, const struct settings_file *file,
                           const struct inifile_entry *entry, opd_error *error)
{
    struct port_section *section = open_section(ports, file->path, entry, error);
    size_t key;

    if (!section || !entry->key) {
        return section ? OPD_OK : error->status;
    }
    if (!find_key(section->kind, entry->key, &key)) {
        return unknown_key(section->kind, entry->key, error);
    }
    if (inifile_set_once(entry, &section->lines[key], error)) {
        return error->status;
    }
    if (strcmp(entry->key, "labels") == 0) {
        return entry->value[0] ? read_labels(section, file, entry->value, error)
                               : inifile_mismatch(entry, "the name of a file", error);
    }
    if (section->kind == SECTION_INPUT) {
        return set_key(&section->preprocess, &preprocess_keys[key], entry, error);
    }
    if (section->kind == SECTION_TASK) {
        return set_key(&section->task, &task_keys[key - 1], entry, error);
    }
    if (key == OUTPUT_POSTPROCESS) {
        return read_choice(entry, postprocesses, COUNT_OF(postprocesses), &section->postprocess,
                           error);
    }
    return read_axis(entry, &section->axis, error);
}

opd_status io_settings_add_triton(struct io_settings *ports, const struct settings_file *file,
                                  const char *output, const struct textproto_field *labels,
                                  opd_error *error)
{
    struct port_section *section =
        add_section(ports, SECTION_OUTPUT, output, file->path, labels->line, error);

    if (!section || read_labels(section, file, labels->text, error)) {
        return error_prefix(error, "%s:%d: ", file->path, labels->line);
    }
    section->is_triton = true;
    return OPD_OK;
}

static void pack_section(const struct port_section *section, struct pack *pack)
{
    uint32_t given = 0;

    for (size_t key = 0; key < MOST_KEYS; key++) {
        given |= (uint32_t)(section->lines[key] != 0) << key;
    }
    pack_map(pack, NULL);
    pack_string(pack, "name", section->name[0] ? section->name : NULL);
    pack_string(pack, "where", section->where);
    if (section->labels.size > 0) {
        pack_raw(pack, "labels", section->labels.data, section->labels.size);
        pack_int(pack, "spare_labels", (int64_t)section->spare_labels);
    }
    if (section->kind == SECTION_INPUT) {
        preprocess_pack(&section->preprocess, given, pack);
    } else if (section->kind == SECTION_TASK) {
        setting_keys_pack(task_keys, given >> 1, &section->task, pack);
    } else {
        pack_string(pack, "postprocess", postprocesses[section->postprocess]);
        if (section->lines[OUTPUT_AXIS]) {
            pack_int(pack, "axis", section->axis);
        }
        pack_bool(pack, "triton", section->is_triton);
    }
    pack_end(pack);
}

void io_settings_pack(const struct io_settings *ports, struct pack *pack)
{
    static const char *const keys[] = {"inputs", "outputs", "tasks"};

    pack_int(pack, "max_pixels", ports->max_pixels);
    for (enum section_kind kind = 0; kind < SECTION_KINDS; kind++) {
        pack_array(pack, keys[kind]);
        for (size_t i = 0; i < ports->section_count; i++) {
            if (ports->sections[i]->kind == kind) {
                pack_section(ports->sections[i], pack);
            }
        }
        pack_end(pack);
    }
}

void io_settings_fini(struct io_settings *ports)
{
    for (size_t i = 0; i < ports->section_count; i++) {
        pack_fini(&ports->sections[i]->labels);
    }
    pool_fini(&ports->pool);
    *ports = (struct io_settings){0};
}
