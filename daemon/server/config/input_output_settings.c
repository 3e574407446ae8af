#include "daemon/server/config/port_settings.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "daemon/base/number.h"
#include "daemon/base/size.h"
#include "daemon/server/config/labels.h"
#include "daemon/server/config/values.h"
#include "proto/preprocess.h"
#include "proto/text.h"

#define TIMES "\xC3\x97"

enum {
    OUTPUT_POSTPROCESS,
    OUTPUT_AXIS,
    OUTPUT_LABELS,
    OUTPUT_KEYS
};

static const char *const output_keys[] = {"postprocess", "axis", "labels"};
static const char *const postprocesses[] = {"none", "softmax", "sigmoid", "argmax"};

struct port_section {
    bool is_input;
    char *name; /* empty if the heading gives none */
    char *where;
    int lines[PREPROCESS_KEYS]; /* where each key was set, or 0 */

    struct preprocess preprocess;

    unsigned postprocess;
    int64_t axis;
    struct pack labels;
};

static opd_status no_memory(opd_error *error)
{
    return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
}

static opd_status mismatch(const struct inifile_entry *entry, const char *expected,
                           opd_error *error)
{
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s must be %s, not \"%s\"", entry->key, expected,
                    entry->value);
}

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
    return mismatch(entry, expected.message, error);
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
        return mismatch(entry, "one number or three, such as 0.5 or 0.485, 0.456, 0.406", error);
    }
    for (int i = 0; i < 3; i++) {
        if (is_color && (values[i] < 0 || values[i] > 255)) {
            return mismatch(entry, "from 0 to 255", error);
        }
        if (strcmp(entry->key, "std") == 0 && values[i] <= 0) {
            return mismatch(entry, "positive", error);
        }
    }
    return OPD_OK;
}

static opd_status set_input_key(struct preprocess *preprocess, const struct preprocess_key *key,
                                const struct inifile_entry *entry, opd_error *error)
{
    void *field = (char *)preprocess + key->offset;
    const char *rest;
    size_t count;

    switch (key->type) {
    case PREPROCESS_CHOICE:
        return read_choice(entry, key->choices, COUNT_OF(key->choices), field, error);
    case PREPROCESS_FLAG:
        return value_boolean(entry->value, field) ? OPD_OK : mismatch(entry, VALUE_BOOLEANS, error);
    case PREPROCESS_COUNT:
        if (!number_count(entry->value, 1, PICTURE_MAX_SIDE, &count)) {
            return mismatch(entry, "a whole number from 1 to 65535", error);
        }
        *(int64_t *)field = (int64_t)count;
        return OPD_OK;
    case PREPROCESS_PAIR:
        return scan_pair(entry->value, field)
                   ? OPD_OK
                   : mismatch(entry, "one side or WIDTHxHEIGHT, such as 224 or 640x480", error);
    case PREPROCESS_NUMBER:
        rest = scan_number(entry->value, field);
        return rest && !*rest && *(double *)field > 0
                   ? OPD_OK
                   : mismatch(entry, "a positive number, such as 0.5 or 1/255", error);
    default:
        return read_triple(entry, field, error);
    }
}

static opd_status read_labels(struct port_settings *ports, struct port_section *section,
                              const char *path, const struct inifile_entry *entry, opd_error *error)
{
    int folder = entry->value[0] == '/' ? 0 : (int)(strrchr(path, '/') + 1 - path);
    char *file;

    if (!entry->value[0]) {
        return mismatch(entry, "the name of a file", error);
    }
    if (asprintf(&file, "%.*s%s", folder, path, entry->value) < 0) {
        return no_memory(error);
    }
    ports->label_files[ports->label_file_count++] = file;
    return labels_read(file, &section->labels, error);
}

static opd_status read_axis(const struct inifile_entry *entry, int64_t *axis, opd_error *error)
{
    char *end;

    *axis = strtoll(entry->value, &end, 10);
    if (end == entry->value || *end || *axis < -OPD_MAX_RANK || *axis >= OPD_MAX_RANK) {
        return mismatch(entry, "the number of an axis, such as 1 or -1", error);
    }
    return OPD_OK;
}

/* The name of a section's key, or NULL past the last. */
static const char *key_name(bool is_input, size_t index)
{
    if (is_input) {
        return index < PREPROCESS_KEYS ? preprocess_keys[index].name : NULL;
    }
    return index < OUTPUT_KEYS ? output_keys[index] : NULL;
}

static bool find_key(bool is_input, const char *name, size_t *index)
{
    for (*index = 0; key_name(is_input, *index); ++*index) {
        if (strcmp(key_name(is_input, *index), name) == 0) {
            return true;
        }
    }
    return false;
}

const char *port_settings_home(const char *key)
{
    size_t index;

    return find_key(true, key, &index) ? "input" : find_key(false, key, &index) ? "output" : NULL;
}

static opd_status unknown_key(bool is_input, const char *name, opd_error *error)
{
    if (port_settings_home(name)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s belongs under [%s]", name,
                        port_settings_home(name));
    }
    opd_error_set(error, OPD_INVALID_ARGUMENT, "unknown key \"%s\"; the keys of [%s] are:", name,
                  is_input ? "input" : "output");
    for (size_t i = 0; key_name(is_input, i); i++) {
        error_append(error, "%s %s", i ? "," : "", key_name(is_input, i));
    }
    return OPD_INVALID_ARGUMENT;
}

static bool section_is(const struct inifile_entry *entry, const char *kind)
{
    return strcspn(entry->section, " ") == strlen(kind) &&
           strncmp(entry->section, kind, strlen(kind)) == 0;
}

bool port_settings_takes(const struct inifile_entry *entry)
{
    return section_is(entry, "input") || section_is(entry, "output");
}

/* A heading that comes again goes on with its section. NULL on failure. */
static struct port_section *open_section(struct port_settings *ports, const char *path,
                                         const struct inifile_entry *entry, opd_error *error)
{
    bool is_input = section_is(entry, "input");

    for (size_t i = 0; i < ports->section_count; i++) {
        if (ports->sections[i]->is_input == is_input &&
            strcmp(ports->sections[i]->name, entry->subject) == 0) {
            return ports->sections[i];
        }
    }
    if (ports->section_count == PORT_SETTINGS_MAX_SECTIONS) {
        opd_error_set(error, OPD_INVALID_ARGUMENT, "the limit is %d sections",
                      PORT_SETTINGS_MAX_SECTIONS);
        return NULL;
    }
    struct port_section *section = malloc(sizeof *section);
    char *name = strdup(entry->subject);
    char *where;
    if (!section || !name || asprintf(&where, "%s:%d", path, entry->line) < 0) {
        free(section);
        free(name);
        (void)no_memory(error);
        return NULL;
    }
    *section = (struct port_section){
        .is_input = is_input, .name = name, .where = where, .preprocess = preprocess_defaults};
    section->preprocess.max_pixels = ports->max_pixels;
    pack_init(&section->labels);
    ports->sections[ports->section_count++] = section;
    return section;
}

opd_status port_settings_set(struct port_settings *ports, const char *path,
                             const struct inifile_entry *entry, opd_error *error)
{
    struct port_section *section = open_section(ports, path, entry, error);
    size_t key;

    if (!section || !entry->key) {
        return section ? OPD_OK : error->status;
    }
    if (!find_key(section->is_input, entry->key, &key)) {
        return unknown_key(section->is_input, entry->key, error);
    }
    if (section->lines[key]) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s is already set on line %d", entry->key,
                        section->lines[key]);
    }
    section->lines[key] = entry->line;
    if (section->is_input) {
        return set_input_key(&section->preprocess, &preprocess_keys[key], entry, error);
    }
    if (key == OUTPUT_POSTPROCESS) {
        return read_choice(entry, postprocesses, COUNT_OF(postprocesses), &section->postprocess,
                           error);
    }
    return key == OUTPUT_AXIS ? read_axis(entry, &section->axis, error)
                              : read_labels(ports, section, path, entry, error);
}

static void pack_section(const struct port_section *section, struct pack *pack)
{
    pack_map(pack, NULL);
    pack_string(pack, "name", section->name[0] ? section->name : NULL);
    pack_string(pack, "where", section->where);
    if (section->is_input) {
        preprocess_pack(&section->preprocess, pack);
    } else {
        pack_string(pack, "postprocess", postprocesses[section->postprocess]);
        if (section->lines[OUTPUT_AXIS]) {
            pack_int(pack, "axis", section->axis);
        }
        if (section->lines[OUTPUT_LABELS]) {
            pack_raw(pack, "labels", section->labels.data, section->labels.size);
        }
    }
    pack_end(pack);
}

void port_settings_pack(const struct port_settings *ports, struct pack *pack)
{
    for (int inputs = 0; inputs < 2; inputs++) {
        pack_array(pack, inputs ? "inputs" : "outputs");
        for (size_t i = 0; i < ports->section_count; i++) {
            if (ports->sections[i]->is_input == inputs) {
                pack_section(ports->sections[i], pack);
            }
        }
        pack_end(pack);
    }
}

void port_settings_fini(struct port_settings *ports)
{
    for (size_t i = 0; i < ports->section_count; i++) {
        pack_fini(&ports->sections[i]->labels);
        free(ports->sections[i]->name);
        free(ports->sections[i]->where);
        free(ports->sections[i]);
    }
    for (size_t i = 0; i < ports->label_file_count; i++) {
        free(ports->label_files[i]);
    }
    *ports = (struct port_settings){0};
}
