/* How requests and their tensors become bytes. */
#ifndef LIBOPD_MESSAGE_H
#define LIBOPD_MESSAGE_H

#include <opd/client.h>

#include "proto/msgpack/pack.h"

/* The first failure in building the request, which may be NULL. */
opd_status message_check(const opd_request *request, opd_error *error);

/* Writes a checked request. Where the pack has no room, it only counts, and reads no element.
 * `token`, which may be NULL, serves if the request has none. Returns the position of `timeout_ms`
 * for pack_patch(), or 0. */
size_t message_pack(const opd_request *request, const char *token, struct pack *pack);

/* The request's `timeout_ms`, or 0. */
int64_t message_timeout_ms(const opd_request *request);

/* Writes a checked tensor, in the order in which it lies. */
void message_pack_tensor(struct pack *pack, const char *key, const opd_tensor *tensor,
                         bool with_data);

#endif
