/* The file is STATE/unloaded/MODELS/versions, where MODELS is the models folder's whole path. It
 * holds msgpack: {format: 1, rules: [{name, version, unloaded, bytes, times}]}. A name is a bin,
 * since that of a file need not be UTF-8. */
#include "daemon/server/models/unloaded_versions.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/msgpack/pack.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/file.h"
#include "proto/util/folder.h"
#include "proto/util/text.h"

#define FILE_NAME "%s/versions"

enum {
    FORMAT = 1,
    MAX_FILE_BYTES = 16 << 20,
};

/* One for a version overrides the one for all of that name's. */
struct unloaded_rule {
    struct unloaded_rule *next;
    int64_t version;
    bool unloaded;
    struct fingerprint files; /* zeroed if unknown */
    char name[];
};

static const struct unloaded_rule *find(const struct unloaded *unloaded, const char *name,
                                        int64_t version)
{
    const struct unloaded_rule *general = NULL;

    for (const struct unloaded_rule *rule = unloaded->first; rule; rule = rule->next) {
        if (rule->version == version && strcmp(rule->name, name) == 0) {
            return rule;
        }
        general = rule->version == 0 && strcmp(rule->name, name) == 0 ? rule : general;
    }
    return general;
}

/* NULL stands for every name, and 0 for every version. */
static void drop(struct unloaded *unloaded, const char *name, int64_t version)
{
    for (struct unloaded_rule **link = &unloaded->first; *link;) {
        struct unloaded_rule *rule = *link;

        if (!name ||
            (strcmp(rule->name, name) == 0 && (version == 0 || rule->version == version))) {
            *link = rule->next;
            free(rule);
        } else {
            link = &rule->next;
        }
    }
}

static opd_status push(struct unloaded *unloaded, const char *name, size_t length,
                       struct unloaded_rule rule, opd_error *error)
{
    struct unloaded_rule *added = calloc(1, sizeof *added + length + 1);

    if (!added) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    *added = rule;
    added->next = unloaded->first;
    memcpy(added->name, name, length);
    added->name[length] = '\0';
    unloaded->first = added;
    return OPD_OK;
}

void unloaded_fini(struct unloaded *unloaded)
{
    drop(unloaded, NULL, 0);
    free(unloaded->folder);
}

opd_status unloaded_add(struct unloaded *unloaded, const char *name, int64_t version,
                        struct listing_versions found, opd_error *error)
{
    struct unloaded_rule rule = {.version = version, .unloaded = true};
    opd_status status = OPD_OK;

    drop(unloaded, name, version);
    if (version == 0 || !versions_find(found, version)) {
        status = push(unloaded, name, strlen(name), rule, error);
    }
    for (size_t i = 0; !status && i < found.count; i++) {
        rule.version = found.entries[i].version;
        rule.files = found.entries[i].fingerprint;
        if (rule.version > 0 && (version == 0 || version == rule.version)) {
            status = push(unloaded, name, strlen(name), rule, error);
        }
    }
    return status;
}

opd_status unloaded_remove(struct unloaded *unloaded, const char *name, int64_t version,
                           opd_error *error)
{
    drop(unloaded, name, version);
    return unloaded_has(unloaded, name, version)
               ? push(unloaded, name, strlen(name), (struct unloaded_rule){.version = version},
                      error)
               : OPD_OK;
}

bool unloaded_has(const struct unloaded *unloaded, const char *name, int64_t version)
{
    const struct unloaded_rule *rule = find(unloaded, name, version);

    return rule ? rule->unloaded : unloaded->by_default;
}

bool unloaded_has_name(const struct unloaded *unloaded, const char *name)
{
    const struct unloaded_rule *rule = unloaded->first;

    while (rule && !(rule->unloaded && strcmp(rule->name, name) == 0)) {
        rule = rule->next;
    }
    return rule || unloaded_has(unloaded, name, 0);
}

bool unloaded_keeps_out(const struct unloaded *unloaded, const struct listing_entry *entry)
{
    const struct unloaded_rule *rule = find(unloaded, entry->name, entry->version);

    if (unloaded->by_default) {
        return !rule || rule->unloaded;
    }
    return rule && rule->unloaded &&
           (rule->files.bytes == 0 || entry->fault ||
            memcmp(&rule->files, &entry->fingerprint, sizeof rule->files) == 0);
}

void unloaded_each(const struct unloaded *unloaded,
                   void (*visit)(void *context, const char *name, int64_t version), void *context)
{
    for (const struct unloaded_rule *rule = unloaded->first; rule; rule = rule->next) {
        if (rule->unloaded && (rule->version == 0 || !unloaded_has(unloaded, rule->name, 0))) {
            visit(context, rule->name, rule->version);
        }
    }
}

/* The file. */

static bool unpack_rules(struct unloaded *unloaded, const msgpack_object *map, opd_error *error)
{
    const msgpack_object *rules = unpack_find(map, "rules");
    int64_t format;
    bool sound = unpack_int(unpack_find(map, "format"), &format) && format == FORMAT && rules &&
                 rules->type == MSGPACK_OBJECT_ARRAY;

    for (uint32_t i = 0; sound && i < rules->via.array.size; i++) {
        const msgpack_object *item = &rules->via.array.ptr[i];
        const msgpack_object *name = unpack_find(item, "name");
        struct unloaded_rule rule = {0};

        sound = name && name->type == MSGPACK_OBJECT_BIN &&
                unpack_int(unpack_find(item, "version"), &rule.version) &&
                unpack_bool(unpack_find(item, "unloaded"), &rule.unloaded) &&
                unpack_int(unpack_find(item, "bytes"), &rule.files.bytes) &&
                unpack_int(unpack_find(item, "times"), &rule.files.times) &&
                push(unloaded, name->via.bin.ptr, name->via.bin.size, rule, error) == OPD_OK;
    }
    return sound;
}

/* The path is taken as given, since a link on the way may be swapped for each release. */
static bool place_file(struct unloaded *unloaded, const char *state_folder, const char *models)
{
    char start[PATH_MAX] = "";

    if (strstr(models, "..") && realpath(models, start)) {
        models = "";
    } else if (models[0] != '/' && !getcwd(start, sizeof start)) {
        return false;
    }
    if (asprintf(&unloaded->folder, "%s/unloaded%s/%s", state_folder, start, models) < 0) {
        unloaded->folder = NULL;
    }
    return unloaded->folder != NULL;
}

opd_status unloaded_read(struct unloaded *unloaded, const char *state_folder,
                         const char *models_folder, opd_error *error)
{
    char path[PATH_MAX];
    msgpack_unpacked unpacked;
    char *data;
    size_t size;

    if (!place_file(unloaded, state_folder, models_folder)) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot find %s: %s", models_folder,
                        strerror(errno));
    }
    (void)snprintf(path, sizeof path, FILE_NAME, unloaded->folder);
    opd_status status = file_load(path, MAX_FILE_BYTES, &data, &size, error);
    if (status) {
        return status == OPD_NOT_FOUND ? OPD_OK : status;
    }
    if (unpack_message(&unpacked, data, size, size, error) ||
        !unpack_rules(unloaded, &unpacked.data, error)) {
        status = OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                          "%s, which lists the unloaded models, is damaged or of a later release; "
                          "remove it to serve them all",
                          path);
    }
    msgpack_unpacked_destroy(&unpacked);
    free(data);
    return status;
}

static void pack_rule(const struct unloaded_rule *rule, struct pack *pack)
{
    size_t length = strlen(rule->name);

    pack_map(pack, NULL);
    void *name = pack_bin(pack, "name", length);
    if (name) {
        memcpy(name, rule->name, length);
    }
    pack_int(pack, "version", rule->version);
    pack_bool(pack, "unloaded", rule->unloaded);
    pack_int(pack, "bytes", rule->files.bytes);
    pack_int(pack, "times", rule->files.times);
    pack_end(pack);
}

opd_status unloaded_save(const struct unloaded *unloaded, opd_error *error)
{
    char path[PATH_MAX];
    struct pack pack;

    if (unloaded->by_default) {
        return OPD_OK;
    }
    (void)snprintf(path, sizeof path, FILE_NAME, unloaded->folder);
    if (!unloaded->first && (unlink(path) == 0 || errno == ENOENT)) {
        return OPD_OK;
    }
    pack_init(&pack);
    pack_map(&pack, NULL);
    pack_int(&pack, "format", FORMAT);
    pack_array(&pack, "rules");
    for (const struct unloaded_rule *rule = unloaded->first; rule; rule = rule->next) {
        pack_rule(rule, &pack);
    }
    pack_end(&pack);
    pack_end(&pack);
    folder_make(unloaded->folder);
    opd_status status = pack.failed ? OPD_FAIL(error, OPD_OVERLOADED, "out of memory")
                                    : file_replace(path, pack.data, pack.size, error);
    pack_fini(&pack);
    return status ? error_prefix(error, "this holds only until opd restarts: ") : OPD_OK;
}
