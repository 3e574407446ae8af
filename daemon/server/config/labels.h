/* A labels file: line N names class N - 1. */
#ifndef SERVER_CONFIG_LABELS_H
#define SERVER_CONFIG_LABELS_H

#include "proto/msgpack/pack.h"

/* Writes one array, with nil for an empty line that is not at the end. Its last `spare` items are
 * blank: an editor may have left them, or an alphabet may end in the space. */
opd_status labels_read(const char *path, struct pack *pack, size_t *spare, opd_error *error);

#endif
