#include "client/libopd/item.h"

#include "proto/msgpack/unpack.h"

opd_item_kind opd_item_kind_of(const opd_item *item)
{
    switch (item ? object_of(item)->type : MSGPACK_OBJECT_NIL) {
    case MSGPACK_OBJECT_BOOLEAN:
        return OPD_ITEM_BOOL;
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return OPD_ITEM_INT;
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return OPD_ITEM_DOUBLE;
    case MSGPACK_OBJECT_STR:
        return OPD_ITEM_STRING;
    case MSGPACK_OBJECT_BIN:
        return OPD_ITEM_BYTES;
    case MSGPACK_OBJECT_ARRAY:
        return OPD_ITEM_LIST;
    case MSGPACK_OBJECT_MAP:
        return OPD_ITEM_MAP;
    default:
        return OPD_ITEM_NIL;
    }
}

size_t opd_item_count(const opd_item *item)
{
    switch (opd_item_kind_of(item)) {
    case OPD_ITEM_LIST:
        return object_of(item)->via.array.size;
    case OPD_ITEM_MAP:
        return object_of(item)->via.map.size;
    default:
        return 0;
    }
}

const opd_item *opd_item_at(const opd_item *item, size_t index)
{
    const msgpack_object *object = object_of(item);

    if (index >= opd_item_count(item)) {
        return NULL;
    }
    return item_of(object->type == MSGPACK_OBJECT_MAP ? &object->via.map.ptr[index].val
                                                      : &object->via.array.ptr[index]);
}

const char *opd_item_key(const opd_item *map, size_t index)
{
    if (opd_item_kind_of(map) != OPD_ITEM_MAP || index >= opd_item_count(map)) {
        return NULL;
    }
    return opd_item_string(item_of(&object_of(map)->via.map.ptr[index].key), NULL);
}

const opd_item *opd_item_find(const opd_item *map, const char *key)
{
    return key ? item_of(unpack_find(object_of(map), key)) : NULL;
}

bool opd_item_bool(const opd_item *item, bool fallback)
{
    bool value;

    return unpack_bool(object_of(item), &value) ? value : fallback;
}

int64_t opd_item_int(const opd_item *item, int64_t fallback)
{
    int64_t value;

    return unpack_int(object_of(item), &value) ? value : fallback;
}

double opd_item_double(const opd_item *item, double fallback)
{
    double value;

    return unpack_double(object_of(item), &value) ? value : fallback;
}

const char *opd_item_string(const opd_item *item, const char *fallback)
{
    return opd_item_kind_of(item) == OPD_ITEM_STRING ? object_of(item)->via.str.ptr : fallback;
}

const void *opd_item_bytes(const opd_item *item, size_t *size)
{
    bool is_bytes = opd_item_kind_of(item) == OPD_ITEM_BYTES;

    *size = is_bytes ? object_of(item)->via.bin.size : 0;
    return is_bytes ? object_of(item)->via.bin.ptr : NULL;
}
