#include "daemon/server/config/settings.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stddef.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon/base/number.h"
#include "daemon/base/size.h"
#include "daemon/server/config/inifile.h"
#include "proto/text.h"

#define SECTION "model"

struct key;

struct type {
    const char *expected; /* NULL for a number in the key's range */
    bool (*parse)(const struct key *key, const char *text, void *field);
    void (*pack)(struct pack *pack, const char *key, const void *field);
};

struct key {
    const char *name;
    const struct type *type;
    size_t offset;
    size_t least;
    size_t most;
};

static bool parse_boolean(const struct key *key, const char *text, void *field)
{
    (void)key;
    return value_boolean(text, field);
}

static void pack_boolean(struct pack *pack, const char *key, const void *field)
{
    pack_bool(pack, key, *(const bool *)field);
}

static bool parse_count(const struct key *key, const char *text, void *field)
{
    return number_count(text, key->least, key->most, field);
}

static void pack_count(struct pack *pack, const char *key, const void *field)
{
    pack_int(pack, key, (int64_t) * (const size_t *)field);
}

static bool parse_precision(const struct key *key, const char *text, void *field)
{
    (void)key;
    return value_precision(text, field);
}

static void pack_precision(struct pack *pack, const char *key, const void *field)
{
    pack_string(pack, key, opd_dtype_name(*(const opd_dtype *)field));
}

/* Plugins name the devices, so only a worker can tell whether there is such a one. */
static bool parse_device(const struct key *key, const char *text, void *field)
{
    char *name = field;
    size_t length = 0;

    for (; length < key->most && (isalnum((unsigned char)text[length]) || text[length] == '_');
         length++) {
        name[length] = (char)tolower((unsigned char)text[length]);
    }
    return length > 0 && text[length] == '\0';
}

static void pack_device(struct pack *pack, const char *key, const void *field)
{
    const char *name = field;

    pack_string(pack, key, name[0] ? name : NULL);
}

static bool parse_warmup(const struct key *key, const char *text, void *field)
{
    (void)key;
    return !strchr(text, '*') && value_shapes(text, field);
}

static bool parse_bound(const struct key *key, const char *text, void *field)
{
    (void)key;
    return !strchr(text, ',') && value_shapes(text, field);
}

static void pack_shapes(struct pack *pack, const char *key, const void *field)
{
    const struct shapes *shapes = field;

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

static const struct type boolean = {VALUE_BOOLEANS, parse_boolean, pack_boolean};
static const struct type count = {NULL, parse_count, pack_count};
static const struct type precision = {VALUE_PRECISIONS, parse_precision, pack_precision};
static const struct type device = {"a name such as cpu or cuda", parse_device, pack_device};
static const struct type warmup = {"shapes such as 1x3x224x224, 8x3x224x224", parse_warmup,
                                   pack_shapes};
static const struct type bound = {"a shape such as *x3x1080x1920", parse_bound, pack_shapes};

#define AT(member) offsetof(struct settings, member)

static const struct key keys[] = {
    {"max_batch", &count, AT(max_batch), 1, CONFIG_MAX_BATCH},
    {"max_delay_us", &count, AT(max_delay_us), 0, 60000000},
    {"max_queue", &count, AT(max_queue), 1, CONFIG_MAX_QUEUE},
    {"max_run_ms", &count, AT(max_run_ms), 1, CONFIG_MAX_MS},
    {"warmup_shapes", &warmup, AT(warmup_shapes), 0, 0},
    {"max_shape", &bound, AT(max_shape), 0, 0},
    {"device", &device, AT(device), 1, SETTINGS_MAX_DEVICE - 1},
    {"precision", &precision, AT(precision), 0, 0},
    {"tf32", &boolean, AT(tf32), 0, 0},
    {"winograd", &boolean, AT(winograd), 0, 0},
};

struct reading {
    struct settings *settings;
    const char *path;
    int lines[COUNT_OF(keys)]; /* where each key was set, or 0 */
};

static opd_status unknown_key(const char *name, opd_error *error)
{
    if (port_settings_home(name)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s belongs under [%s]", name,
                        port_settings_home(name));
    }
    opd_error_set(error, OPD_INVALID_ARGUMENT, "unknown key \"%s\"; the keys are:", name);
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        error_append(error, "%s %s", i ? "," : "", keys[i].name);
    }
    return OPD_INVALID_ARGUMENT;
}

static opd_status set(struct settings *settings, const struct key *key, const char *text,
                      opd_error *error)
{
    if (key->type->parse(key, text, (char *)settings + key->offset)) {
        return OPD_OK;
    }
    if (key->type->expected) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s must be %s, not \"%s\"", key->name,
                        key->type->expected, text);
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                    "%s must be a whole number from %zu to %zu, not \"%s\"", key->name, key->least,
                    key->most, text);
}

static opd_status apply(void *context, const struct inifile_entry *entry, opd_error *error)
{
    struct reading *reading = context;
    size_t i = 0;

    if (port_settings_takes(entry)) {
        return port_settings_set(&reading->settings->ports, reading->path, entry, error);
    }
    if (!entry->key) {
        return OPD_OK;
    }
    if (entry->section[0] && strcmp(entry->section, SECTION) != 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "\"%s\" is in the unknown section [%s]; use [" SECTION
                        "], [input], [output] or no section",
                        entry->key, entry->section);
    }
    while (i < COUNT_OF(keys) && strcmp(keys[i].name, entry->key) != 0) {
        i++;
    }
    if (i == COUNT_OF(keys)) {
        return unknown_key(entry->key, error);
    }
    if (reading->lines[i]) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s is already set on line %d", entry->key,
                        reading->lines[i]);
    }
    reading->lines[i] = entry->line;
    return set(reading->settings, &keys[i], entry->value, error);
}

/* A broken link or a closed folder counts, so that no settings are dropped in silence. */
static bool locate(char path[PATH_MAX], const char *root, const char *name, const char *ending)
{
    struct stat status;

    return snprintf(path, PATH_MAX, "%s/%s%s", root, name, ending) < PATH_MAX &&
           (lstat(path, &status) == 0 || errno == EACCES);
}

opd_status settings_read(struct settings *settings, const struct config *config, const char *root,
                         const char *name, opd_error *error)
{
    char beside[PATH_MAX];
    char inside[PATH_MAX];
    bool is_beside = locate(beside, root, name, ".ini");
    bool is_inside = locate(inside, root, name, "/config.ini");
    struct reading reading = {.settings = settings, .path = is_beside ? beside : inside};

    *settings = (struct settings){.max_batch = config->max_batch,
                                  .max_queue = config->max_queue,
                                  .max_run_ms = config->max_run_ms,
                                  .precision = config->precision,
                                  .winograd = true,
                                  .ports.max_pixels = (int64_t)config->max_image_pixels};
    if (is_beside && is_inside) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s and %s both hold its settings; remove one",
                        beside, inside);
    }
    if (!is_beside && !is_inside) {
        return OPD_OK;
    }
    return inifile_read(reading.path, apply, &reading, error);
}

void settings_fini(struct settings *settings)
{
    port_settings_fini(&settings->ports);
}

void settings_pack(const struct settings *settings, struct pack *pack)
{
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        keys[i].type->pack(pack, keys[i].name, (const char *)settings + keys[i].offset);
    }
    port_settings_pack(&settings->ports, pack);
}
