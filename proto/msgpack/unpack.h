/* Reads msgpack from a peer that is not trusted. */
#ifndef PROTO_MSGPACK_UNPACK_H
#define PROTO_MSGPACK_UNPACK_H

#include <msgpack.h>
#include <opd/tensor.h>

#define UNPACK_MAX_DEPTH 16

/* Unpacks exactly one map of at most `max_items` items in all. Strings and bins point into `data`.
 * Call msgpack_unpacked_destroy() whatever the result. */
opd_status unpack_message(msgpack_unpacked *unpacked, const void *data, size_t size,
                          size_t max_items, opd_error *error);

/* For the start of a message: takes the last entry out of its map's count, and returns the size of
 * the map that is left. 0 if that entry starts beyond `size`, or the message is no map. */
size_t unpack_drop_last_entry(void *data, size_t size);

/* The value under a key, or NULL if it is absent or nil, or if `map` is NULL or no map. */
const msgpack_object *unpack_find(const msgpack_object *map, const char *key);

/* An array's item, or NULL if it has no such item, or if `array` is NULL or no array. */
static inline const msgpack_object *unpack_item(const msgpack_object *array, uint32_t index)
{
    bool there = array && array->type == MSGPACK_OBJECT_ARRAY && index < array->via.array.size;

    return there ? &array->via.array.ptr[index] : NULL;
}

/* These take NULL, and return false for another type. A double may be written as an integer. */
bool unpack_bool(const msgpack_object *object, bool *value);
bool unpack_int(const msgpack_object *object, int64_t *value);
bool unpack_double(const msgpack_object *object, double *value);
bool unpack_equals(const msgpack_object *object, const char *text);

/* A terminated copy in `zone`; NULL for NULL, another type, text with a NUL, or lack of memory. */
const char *unpack_string(const msgpack_object *object, msgpack_zone *zone);

/* For messages: a string in quotes, cut if it is long, a number, or else a type such as "a map". */
struct object_text {
    char text[136];
};
struct object_text object_text(const msgpack_object *object);

/* Fails with invalid_argument: "KEY: expected EXPECTED, got ...". `object` may be NULL. */
opd_status unpack_mismatch(const char *key, const char *expected, const msgpack_object *object,
                           opd_error *error);

/* Reads a failure's `code` and `message` from a map. Returns OPD_OK if there is no `code`. */
opd_status unpack_failure(const msgpack_object *map, opd_error *error);

/* Sets values[i] to the value under keys[i], or NULL if that is absent or nil. A repeated key
 * fails, and so does an unknown one unless `lenient`. There are at most 64 keys. */
opd_status unpack_fields(const msgpack_object *map, const char *const *keys, size_t count,
                         bool lenient, const msgpack_object **values, opd_error *error);

/* The tensor format of this name, or OPD_FORMAT_NONE. */
opd_format unpack_format(const msgpack_object *object);

enum tensor_source {
    TENSOR_IN_REQUEST,
    TENSOR_WITHOUT_DATA, /* as in explain */
    TENSOR_IN_REPLY,     /* unknown keys are ignored */
};

/* Reads and checks a tensor, and sets its format as described for struct request_input. Strides
 * that reach nothing, as on axes of size 1, become the standard ones of that format. */
opd_status unpack_tensor(const msgpack_object *object, enum tensor_source source, size_t max_bytes,
                         opd_tensor *tensor, opd_error *error);

struct pack;

/* Writes an item again, as one without a key. */
void pack_object(struct pack *pack, const msgpack_object *object);

/* The same with a key, as the functions of pack.h take it. */
void pack_keyed_object(struct pack *pack, const char *key, const msgpack_object *object);

#endif
