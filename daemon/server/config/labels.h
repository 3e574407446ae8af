/* A labels file: line N names class N - 1. */
#ifndef SERVER_CONFIG_LABELS_H
#define SERVER_CONFIG_LABELS_H

#include "proto/pack.h"

/* Writes one array, with nil for a blank line that is not at the end. */
opd_status labels_read(const char *path, struct pack *pack, opd_error *error);

#endif
