/* An opd_item is an object in a reply's msgpack tree, whose strings end in NUL. */
#ifndef LIBOPD_ITEM_H
#define LIBOPD_ITEM_H

#include <msgpack.h>
#include <opd/client.h>

static inline const msgpack_object *object_of(const opd_item *item)
{
    return (const msgpack_object *)item;
}

static inline const opd_item *item_of(const msgpack_object *object)
{
    return (const opd_item *)object;
}

#endif
