#include "daemon/server/core/redaction.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/size.h"
#include "proto/msgpack/unpack.h"

#define BEFORE_PATH " \"'(="
#define AFTER_PATH " \"'),:;"
#define ROUTES "/v2/" /* which messages recommend */

void redaction_init(struct redaction *redaction, const struct config *config,
                    const struct state_folder *state)
{
    const char **next = redaction->folders;

    *next++ = config->models;
    *next++ = config->models ? realpath(config->models, redaction->real_models) : NULL;
    *next++ = config->installed_plugins;
    *next++ = state->folder;
    *next++ = state->own;
    for (size_t i = 0; i < config->plugins.count; i++) {
        *next++ = config->plugins.items[i];
    }
    redaction->count = (size_t)(next - redaction->folders);
}

/* The bytes of the first `size` up to the last slash, and with it. */
static size_t parent_size(const char *path, size_t size)
{
    const char *slash = memrchr(path, '/', size);

    return slash ? (size_t)(slash - path) + 1 : 0;
}

/* What to drop of a text that starts with the folder, or 0. */
static size_t folder_size(const char *folder, const char *text)
{
    size_t size = strlen(folder);

    while (size > 0 && folder[size - 1] == '/') {
        size--;
    }
    if (size == 0 || strncmp(text, folder, size) != 0) {
        return 0;
    }
    if (text[size] == '/') {
        return size + strspn(text + size, "/");
    }
    return strchr(AFTER_PATH, text[size]) ? parent_size(text, size) : 0;
}

/* A path may hold spaces, so it is taken to go on until a quote, the end of the clause or the next
 * path. To hide too much of a message does less harm than to show a folder. */
static size_t path_size(const char *path)
{
    size_t size = 0;

    for (; path[size] && path[size] != '"'; size++) {
        char next = path[size + 1];

        if ((strchr(":;", path[size]) && next == ' ') || (path[size] == ' ' && next == '/')) {
            break;
        }
    }
    return size;
}

/* What to drop at the start of a word. */
static size_t hidden_size(const struct redaction *redaction, const char *word, bool quoted)
{
    size_t size = 0;

    for (size_t i = 0; i < redaction->count; i++) {
        const char *folder = redaction->folders[i];

        size = size_max(size, folder ? folder_size(folder, word) : 0);
    }
    if (size > 0 || quoted || word[0] != '/' || strncmp(word, ROUTES, strlen(ROUTES)) == 0) {
        return size;
    }
    size = parent_size(word, path_size(word));
    return size > 1 ? size : 0;
}

void redact_text(const struct redaction *redaction, char *text)
{
    const char *from = text;
    char before = ' ';

    do {
        if (strchr(BEFORE_PATH, before)) {
            from += hidden_size(redaction, from, before == '"');
        }
        before = *text++ = *from++;
    } while (before);
}

static bool may_hold_paths(const msgpack_object *key)
{
    return unpack_equals(key, "message") || unpack_equals(key, "error") ||
           unpack_equals(key, "reload_error") || unpack_equals(key, "reason") ||
           unpack_equals(key, "path");
}

static void redact_entry(const struct redaction *redaction, msgpack_object_kv *entry,
                         msgpack_zone *zone)
{
    char *text = (char *)unpack_string(&entry->val, zone);

    if (!text) {
        entry->val.via.str.size = 0;
        return;
    }
    if (unpack_equals(&entry->key, "path")) {
        text += parent_size(text, strlen(text));
    }
    redact_text(redaction, text);
    entry->val.via.str = (msgpack_object_str){(uint32_t)strlen(text), text};
}

/* unpack_message() has bounded the depth. */
static void redact_object(const struct redaction *redaction, const msgpack_object *object,
                          msgpack_zone *zone)
{
    for (uint32_t i = 0; object->type == MSGPACK_OBJECT_ARRAY && i < object->via.array.size; i++) {
        redact_object(redaction, &object->via.array.ptr[i], zone);
    }
    for (uint32_t i = 0; object->type == MSGPACK_OBJECT_MAP && i < object->via.map.size; i++) {
        msgpack_object_kv *entry = &object->via.map.ptr[i];

        if (entry->val.type == MSGPACK_OBJECT_STR && may_hold_paths(&entry->key)) {
            redact_entry(redaction, entry, zone);
        } else {
            redact_object(redaction, &entry->val, zone);
        }
    }
}

void redact_reply(const struct redaction *redaction, const char *reply, size_t size,
                  struct pack *pack)
{
    msgpack_unpacked unpacked;
    opd_error error;

    if (unpack_message(&unpacked, reply, size, size, &error) == OPD_OK) {
        redact_object(redaction, &unpacked.data, unpacked.zone);
        pack_object(pack, &unpacked.data);
    } else {
        pack->failed = true;
    }
    msgpack_unpacked_destroy(&unpacked);
}
