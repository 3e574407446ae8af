/* The HTTP bodies of an inference: inference_decode.c reads the request, and inference_encode.c
 * writes the response. Any thread may call these. */
#ifndef SERVER_FRONTENDS_HTTP_INFERENCE_BODY_H
#define SERVER_FRONTENDS_HTTP_INFERENCE_BODY_H

#include "daemon/server/frontends/http/response.h"
#include "daemon/server/frontends/oip/inference.h"
#include "daemon/server/frontends/oip/json_writer.h"

/* Each of these reads `parameters` and `body`. The first finds JSON at its start. */
opd_status inference_decode(struct inference *inference, opd_error *error);
opd_status inference_decode_raw(struct inference *inference, const struct interface *interface,
                                opd_error *error);
opd_status inference_decode_photograph(struct inference *inference,
                                       const struct interface *interface, opd_error *error);

/* Opens a response's JSON with the model's name and version, and a comma. */
void inference_write_model(struct json_writer *writer, const char *model,
                           const msgpack_object *info);

/* Goes on with the reply's whole `info` and a comma, if a profile was asked for. */
void inference_write_profile(struct json_writer *writer, const struct inference *inference,
                             const msgpack_object *info);

/* Makes the response, whose binary tensors stay in the reply. With a zeroed writer it only tells
 * how much memory the writer needs, at most. */
opd_status inference_encode(const struct inference *inference, const char *model,
                            const msgpack_object *reply, struct json_writer *writer,
                            struct http_response *response, opd_error *error);

#endif
