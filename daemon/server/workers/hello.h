/* What a worker says of itself in its answer to `hello`. */
#ifndef SERVER_WORKERS_HELLO_H
#define SERVER_WORKERS_HELLO_H

#include "daemon/server/config/settings.h"
#include "proto/msgpack/pack.h"
#include "proto/msgpack/unpack.h"

struct worker_hello {
    char device[SETTINGS_MAX_DEVICE]; /* empty until a remote worker has come up */
    char device_name[128];
    int64_t threads;
    struct pack cpu_features; /* an array of names; empty until it has come up */
    struct pack ops;          /* its reply to list_ops; likewise */
};

void hello_fini(struct worker_hello *hello);

/* False if the answer is malformed, or there is no memory to keep it. */
bool hello_read(struct worker_hello *hello, const msgpack_object *answer);

bool hello_has_same_ops(const struct worker_hello *hello, const struct worker_hello *other);

/* Adds its keys to the open map of a worker's entry in `stats`. */
void hello_pack(const struct worker_hello *hello, struct pack *pack);

#endif
