#include "proto/messages/setting_keys.h"

#include <string.h>

static void pack_key(const struct setting_key *key, const void *field, struct pack *pack)
{
    const int64_t *counts = field;
    const double *numbers = field;

    switch (key->type) {
    case SETTING_CHOICE:
        pack_string(pack, key->name, key->choices[*(const unsigned *)field]);
        break;
    case SETTING_FLAG:
        pack_bool(pack, key->name, *(const bool *)field);
        break;
    case SETTING_COUNT:
        pack_int_or_nil(pack, key->name, counts[0] > 0, counts[0]);
        break;
    case SETTING_PAIR:
        pack_ints(pack, key->name, 2, counts);
        break;
    case SETTING_NUMBER:
    case SETTING_FRACTION:
        if (numbers[0] == SETTING_UNSET) {
            pack_nil(pack, key->name);
        } else {
            pack_double(pack, key->name, numbers[0]);
        }
        break;
    case SETTING_TRIPLE:
        pack_doubles(pack, key->name, 3, numbers);
        break;
    case SETTING_TEXT:
        pack_string(pack, key->name, *(const char *)field ? field : NULL);
        break;
    }
}

void setting_keys_pack(const struct setting_key *keys, uint32_t chosen, const void *settings,
                       struct pack *pack)
{
    for (size_t i = 0; keys[i].name; i++) {
        if (chosen >> i & 1) {
            pack_key(&keys[i], (const char *)settings + keys[i].offset, pack);
        }
    }
}

static bool unpack_count(const msgpack_object *object, int64_t *count)
{
    return unpack_int(object, count) && *count >= 0 && *count <= SETTING_MAX_COUNT;
}

static bool unpack_text(const msgpack_object *object, char *text)
{
    if (object->type != MSGPACK_OBJECT_STR || object->via.str.size >= SETTING_TEXT_BYTES) {
        return false;
    }
    memcpy(text, object->via.str.ptr, object->via.str.size);
    text[object->via.str.size] = '\0';
    return true;
}

static bool unpack_key(const struct setting_key *key, const msgpack_object *object, void *field)
{
    int64_t *counts = field;
    double *numbers = field;

    switch (key->type) {
    case SETTING_CHOICE:
        for (unsigned i = 0; i < sizeof key->choices / sizeof *key->choices; i++) {
            if (key->choices[i] && unpack_equals(object, key->choices[i])) {
                *(unsigned *)field = i;
                return true;
            }
        }
        return false;
    case SETTING_FLAG:
        return unpack_bool(object, field);
    case SETTING_COUNT:
        return unpack_count(object, counts);
    case SETTING_PAIR:
        return unpack_count(unpack_item(object, 0), &counts[0]) &&
               unpack_count(unpack_item(object, 1), &counts[1]);
    case SETTING_NUMBER:
    case SETTING_FRACTION:
        return unpack_double(object, numbers);
    case SETTING_TRIPLE:
        return unpack_double(unpack_item(object, 0), &numbers[0]) &&
               unpack_double(unpack_item(object, 1), &numbers[1]) &&
               unpack_double(unpack_item(object, 2), &numbers[2]);
    case SETTING_TEXT:
        return unpack_text(object, field);
    }
    return false;
}

bool setting_keys_unpack(const struct setting_key *keys, void *settings, const msgpack_object *map)
{
    for (const struct setting_key *key = keys; key->name; key++) {
        const msgpack_object *object = unpack_find(map, key->name);

        if (object && !unpack_key(key, object, (char *)settings + key->offset)) {
            return false;
        }
    }
    return true;
}
