#include "proto/msgpack/unpack.h"

#include <inttypes.h>
#include <string.h>

#include "proto/msgpack/pack.h"
#include "proto/util/text.h"

struct scanner {
    const unsigned char *at;
    size_t left;
};

static bool skip(struct scanner *scanner, uint64_t size)
{
    if (size > scanner->left) {
        return false;
    }
    scanner->at += size;
    scanner->left -= size;
    return true;
}

static bool take(struct scanner *scanner, size_t width, uint64_t *value)
{
    const unsigned char *bytes = scanner->at;

    if (!skip(scanner, width)) {
        return false;
    }
    *value = 0;
    for (size_t i = 0; i < width; i++) {
        *value = *value << 8 | bytes[i];
    }
    return true;
}

/* Steps over a scalar, or over a container's header. False if the message ends first. */
static bool scan_item(struct scanner *scanner, uint64_t *children)
{
    /* From marker 0xc0 on: the bytes of the length, and the bytes that it does not count. */
    static const uint8_t length_width[32] = {
        [0x04] = 1, 2, 4, 1, 2, 4, [0x19] = 1, 2, 4, 2, 4, 2, 4,
    };
    static const uint8_t fixed_width[32] = {
        [0x07] = 1, 1, 1, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17,
    };
    uint64_t marker;
    uint64_t length;

    *children = 0;
    if (!take(scanner, 1, &marker)) {
        return false;
    }
    if (marker < 0x80 || marker >= 0xe0) {
        return true;
    }
    if (marker < 0xa0) {
        *children = (marker & 0x0f) * (marker < 0x90 ? 2 : 1);
        return true;
    }
    if (marker < 0xc0) {
        return skip(scanner, marker & 0x1f);
    }
    if (!take(scanner, length_width[marker - 0xc0], &length)) {
        return false;
    }
    if (marker >= 0xdc) {
        *children = length * (marker >= 0xde ? 2 : 1);
        return true;
    }
    return skip(scanner, length + fixed_width[marker - 0xc0]);
}

/* msgpack-c allocates for whatever count a container announces, so look first, allocating nothing.
 */
static opd_status scan(const void *data, size_t size, size_t max_items, opd_error *error)
{
    struct scanner scanner = {data, size};
    uint64_t awaited[UNPACK_MAX_DEPTH + 1] = {1};
    uint64_t items = 1;

    for (int depth = 0; depth >= 0;) {
        uint64_t children;

        if (awaited[depth] == 0) {
            depth--;
            continue;
        }
        awaited[depth]--;
        if (!scan_item(&scanner, &children) || children > scanner.left) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "the message is not whole msgpack: its %zu bytes end inside a value",
                            size);
        }
        if (children == 0) {
            continue;
        }
        items += children;
        if (items > max_items) {
            return OPD_FAIL(error, OPD_TOO_LARGE,
                            "the message passes the limit of %zu msgpack items; tensor data "
                            "belongs in one bin",
                            max_items);
        }
        if (depth == UNPACK_MAX_DEPTH) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "the message passes the limit of %d levels of nesting",
                            UNPACK_MAX_DEPTH);
        }
        awaited[++depth] = children;
    }
    if (scanner.left > 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "expected one msgpack map, but %zu more bytes follow it", scanner.left);
    }
    return OPD_OK;
}

static bool starts_map(unsigned marker)
{
    return (marker & 0xf0) == 0x80 || marker == 0xde || marker == 0xdf;
}

size_t unpack_drop_last_entry(void *data, size_t size)
{
    struct scanner scanner = {data, size};
    uint64_t awaited;

    if (size == 0 || !starts_map(*scanner.at) || !scan_item(&scanner, &awaited) || awaited == 0 ||
        awaited / 2 > UINT8_MAX) {
        return 0;
    }
    /* In each of its forms, a map's header ends with the low bits of its count. */
    ((unsigned char *)data)[size - scanner.left - 1]--;
    for (awaited -= 2; awaited > 0; awaited--) {
        uint64_t children;

        if (!scan_item(&scanner, &children)) {
            return 0;
        }
        awaited += children;
    }
    return size - scanner.left;
}

opd_status unpack_message(msgpack_unpacked *unpacked, const void *data, size_t size,
                          size_t max_items, opd_error *error)
{
    size_t offset = 0;

    msgpack_unpacked_init(unpacked);
    if (size == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the message is empty; expected a msgpack map");
    }
    unsigned marker = *(const unsigned char *)data;
    if (!starts_map(marker)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "expected a msgpack map, but the message starts with byte 0x%02x%s", marker,
                        marker == '{' ? ", as JSON does" : "");
    }
    opd_status status = scan(data, size, max_items, error);
    if (status != OPD_OK) {
        return status;
    }
    msgpack_unpack_return result = msgpack_unpack_next(unpacked, data, size, &offset);
    if (result == MSGPACK_UNPACK_NOMEM_ERROR) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory while reading a message");
    }
    if (result != MSGPACK_UNPACK_SUCCESS || offset != size) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the message is not valid msgpack");
    }
    return OPD_OK;
}

const msgpack_object *unpack_find(const msgpack_object *map, const char *key)
{
    if (!map || map->type != MSGPACK_OBJECT_MAP) {
        return NULL;
    }
    for (uint32_t i = 0; i < map->via.map.size; i++) {
        const msgpack_object_kv *entry = &map->via.map.ptr[i];

        if (unpack_equals(&entry->key, key)) {
            return entry->val.type == MSGPACK_OBJECT_NIL ? NULL : &entry->val;
        }
    }
    return NULL;
}

bool unpack_bool(const msgpack_object *object, bool *value)
{
    if (!object || object->type != MSGPACK_OBJECT_BOOLEAN) {
        return false;
    }
    *value = object->via.boolean;
    return true;
}

bool unpack_int(const msgpack_object *object, int64_t *value)
{
    if (!object || (object->type != MSGPACK_OBJECT_NEGATIVE_INTEGER &&
                    (object->type != MSGPACK_OBJECT_POSITIVE_INTEGER || object->via.i64 < 0))) {
        return false;
    }
    *value = object->via.i64;
    return true;
}

bool unpack_double(const msgpack_object *object, double *value)
{
    switch (object ? object->type : MSGPACK_OBJECT_NIL) {
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        *value = object->via.f64;
        return true;
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        *value = (double)object->via.u64;
        return true;
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        *value = (double)object->via.i64;
        return true;
    default:
        return false;
    }
}

bool unpack_equals(const msgpack_object *object, const char *text)
{
    size_t size = strlen(text);

    return object && object->type == MSGPACK_OBJECT_STR && object->via.str.size == size &&
           (size == 0 || memcmp(object->via.str.ptr, text, size) == 0);
}

const char *unpack_string(const msgpack_object *object, msgpack_zone *zone)
{
    if (!object || object->type != MSGPACK_OBJECT_STR) {
        return NULL;
    }
    size_t size = object->via.str.size;
    if (size == 0) {
        return "";
    }
    if (memchr(object->via.str.ptr, '\0', size)) {
        return NULL;
    }
    char *text = msgpack_zone_malloc(zone, size + 1);
    if (text) {
        memcpy(text, object->via.str.ptr, size);
        text[size] = '\0';
    }
    return text;
}

struct object_text object_text(const msgpack_object *object)
{
    static const char *const types[] = {
        [MSGPACK_OBJECT_NIL] = "nothing",     [MSGPACK_OBJECT_BOOLEAN] = "a boolean",
        [MSGPACK_OBJECT_FLOAT32] = "a float", [MSGPACK_OBJECT_FLOAT64] = "a float",
        [MSGPACK_OBJECT_ARRAY] = "an array",  [MSGPACK_OBJECT_MAP] = "a map",
        [MSGPACK_OBJECT_BIN] = "a bin",       [MSGPACK_OBJECT_EXT] = "an extension",
    };
    msgpack_object_type type = object ? object->type : MSGPACK_OBJECT_NIL;
    struct object_text result;
    char escaped[sizeof result.text - sizeof "\"...\"" + 1];

    if (type == MSGPACK_OBJECT_STR) {
        text_escape(escaped, sizeof escaped, object->via.str.ptr, object->via.str.size);
        (void)snprintf(result.text, sizeof result.text, "\"%s%s\"", escaped,
                       strlen(escaped) < object->via.str.size ? "..." : "");
    } else if (type == MSGPACK_OBJECT_POSITIVE_INTEGER) {
        (void)snprintf(result.text, sizeof result.text, "%" PRIu64, object->via.u64);
    } else if (type == MSGPACK_OBJECT_NEGATIVE_INTEGER) {
        (void)snprintf(result.text, sizeof result.text, "%" PRId64, object->via.i64);
    } else {
        (void)snprintf(result.text, sizeof result.text, "%s", types[type]);
    }
    return result;
}

opd_status unpack_mismatch(const char *key, const char *expected, const msgpack_object *object,
                           opd_error *error)
{
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s: expected %s, got %s", key, expected,
                    object_text(object).text);
}

opd_status unpack_failure(const msgpack_object *map, opd_error *error)
{
    const msgpack_object *code = unpack_find(map, "code");
    const msgpack_object *message = unpack_find(map, "message");
    opd_status status = OPD_INVALID_ARGUMENT;

    if (!code) {
        return OPD_OK;
    }
    while (status < OPD_INTERNAL && !unpack_equals(code, opd_status_name(status))) {
        status++;
    }
    if (!message || message->type != MSGPACK_OBJECT_STR) {
        return OPD_FAIL(error, status, "no cause was given");
    }
    return OPD_FAIL(error, status, "%.*s", (int)message->via.str.size, message->via.str.ptr);
}

opd_status unpack_fields(const msgpack_object *map, const char *const *keys, size_t count,
                         bool lenient, const msgpack_object **values, opd_error *error)
{
    uint64_t seen = 0;

    for (size_t i = 0; i < count; i++) {
        values[i] = NULL;
    }
    for (uint32_t i = 0; i < map->via.map.size; i++) {
        const msgpack_object_kv *entry = &map->via.map.ptr[i];
        size_t known = 0;

        while (known < count && !unpack_equals(&entry->key, keys[known])) {
            known++;
        }
        if (known == count && lenient) {
            continue;
        }
        if (entry->key.type != MSGPACK_OBJECT_STR) {
            return unpack_mismatch("a key", "a string", &entry->key, error);
        }
        if (known == count) {
            opd_error_set(error, OPD_INVALID_ARGUMENT, "unknown key %s; expected",
                          object_text(&entry->key).text);
            for (size_t k = 0; k < count; k++) {
                error_append(error, "%s %s", k ? "," : "", keys[k]);
            }
            return OPD_INVALID_ARGUMENT;
        }
        if (seen >> known & 1) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "key \"%s\" is repeated", keys[known]);
        }
        seen |= (uint64_t)1 << known;
        values[known] = entry->val.type == MSGPACK_OBJECT_NIL ? NULL : &entry->val;
    }
    return OPD_OK;
}

void pack_object(struct pack *pack, const msgpack_object *object)
{
    pack_keyed_object(pack, NULL, object);
}

void pack_keyed_object(struct pack *pack, const char *key, const msgpack_object *object)
{
    msgpack_sbuffer buffer;
    msgpack_packer packer;

    msgpack_sbuffer_init(&buffer);
    msgpack_packer_init(&packer, &buffer, msgpack_sbuffer_write);
    if (msgpack_pack_object(&packer, *object) == 0) {
        pack_raw(pack, key, buffer.data, buffer.size);
    } else {
        pack->failed = true;
    }
    msgpack_sbuffer_destroy(&buffer);
}
