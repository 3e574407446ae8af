/* Where the programs in bindir find the rest of their installation, even after it was moved. */
#ifndef PROTO_UTIL_INSTALLED_H
#define PROTO_UTIL_INSTALLED_H

#include <stddef.h>

enum installed {
    INSTALLED_DAEMON,
    INSTALLED_WORKER,
    INSTALLED_CHECK,
    INSTALLED_RELAY,
    INSTALLED_PLUGINS,
};

/* The place relative to the running program if that exists, and else the configured one. */
void installed_path(enum installed what, char *path, size_t capacity);

#endif
