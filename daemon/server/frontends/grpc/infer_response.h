/* Writes a ModelInferResponse. Any thread may call this. */
#ifndef SERVER_FRONTENDS_GRPC_INFER_RESPONSE_H
#define SERVER_FRONTENDS_GRPC_INFER_RESPONSE_H

#include "daemon/server/frontends/grpc/message.h"
#include "daemon/server/frontends/oip/inference.h"

/* Tensors stay in the reply, and classes go to the writer. If that is too small, as a zeroed one
 * may be, this makes no message, and the writer's size tells how much they need. */
opd_status infer_response_write(struct grpc_message *message, const struct inference *inference,
                                const char *model, const msgpack_unpacked *reply,
                                struct json_writer *classes, opd_error *error);

#endif
