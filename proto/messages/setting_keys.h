/* A table that describes a struct of settings. One serves the settings file, the load message and
 * `describe`. */
#ifndef PROTO_MESSAGES_SETTING_KEYS_H
#define PROTO_MESSAGES_SETTING_KEYS_H

#include "proto/msgpack/pack.h"
#include "proto/msgpack/unpack.h"

#define SETTING_ALL UINT32_MAX
#define SETTING_UNSET (-1) /* a fraction that is left open */

enum {
    SETTING_MAX_COUNT = 65535,
    SETTING_TEXT_BYTES = 256
};

enum setting_type {
    SETTING_CHOICE,   /* an enum */
    SETTING_FLAG,     /* bool */
    SETTING_COUNT,    /* int64_t; 0 if it is left open */
    SETTING_PAIR,     /* two of those */
    SETTING_NUMBER,   /* a positive double */
    SETTING_FRACTION, /* a double from 0 to 1 */
    SETTING_TRIPLE,   /* three doubles */
    SETTING_TEXT,     /* char[SETTING_TEXT_BYTES] */
};

struct setting_key {
    const char *name; /* NULL ends a table */
    enum setting_type type;
    size_t offset;
    const char *choices[8]; /* by value; NULL where there is none */
};

#define SETTING_KEY(owner, field, kind)                                                            \
    .name = #field, .type = (kind), .offset = offsetof(struct owner, field)

/* Adds to the open map each key whose bit is in `chosen`. What is left open is nil. */
void setting_keys_pack(const struct setting_key *keys, uint32_t chosen, const void *settings,
                       struct pack *pack);

/* Sets the members that the map has values for, and leaves the others. */
bool setting_keys_unpack(const struct setting_key *keys, void *settings, const msgpack_object *map);

#endif
