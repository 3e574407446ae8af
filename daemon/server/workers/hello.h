/* What a worker says of itself in its answer to `hello`. */
#ifndef SERVER_WORKERS_GREETING_H
#define SERVER_WORKERS_GREETING_H

#include "daemon/server/config/settings.h"
#include "proto/pack.h"
#include "proto/unpack.h"

struct greeting {
    char device[SETTINGS_MAX_DEVICE]; /* empty until a remote worker has greeted */
    char device_name[128];
    int64_t threads;
    struct pack cpu_features; /* an array of names; empty until it has greeted */
    struct pack ops;          /* its reply to list_ops; likewise */
};

/* `device` is the one that it is expected to have, as NAME or NAME:INDEX, or "". */
void greeting_init(struct greeting *greeting, const char *device);
void greeting_fini(struct greeting *greeting);

/* False if the answer is malformed, or there is no memory to keep it. */
bool greeting_read(struct greeting *greeting, const msgpack_object *answer);

bool greeting_has_same_ops(const struct greeting *greeting, const struct greeting *other);

/* Adds its keys to the open map of a worker's entry in `stats`. */
void greeting_pack(const struct greeting *greeting, struct pack *pack);

#endif
