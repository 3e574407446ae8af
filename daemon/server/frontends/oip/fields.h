/* Text that both protocols write alike: tokens and versions. */
#ifndef SERVER_FRONTENDS_OIP_FIELDS_H
#define SERVER_FRONTENDS_OIP_FIELDS_H

#include "daemon/server/frontends/oip/span.h"
#include "proto/msgpack/pack.h"

/* Reads an Authorization header, which may be NULL. *token stays as it is if there is none, and is
 * else for the caller to free. One that is too long to be the daemon's may be meant for a proxy,
 * and counts as none. */
opd_status bearer_token_read(const char *header, char **token, opd_error *error);

/* No digit may follow the text. */
opd_status version_read(struct byte_span text, int64_t *version, opd_error *error);

/* Empty text stands for no version, which is 0. */
opd_status version_read_optional(const char *text, int64_t *version, opd_error *error);

/* For a document: the protocol's versions are strings. */
void pack_version(struct pack *pack, const char *key, int64_t version);

#endif
