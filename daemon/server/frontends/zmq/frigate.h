/* The messages of Frigate's ZeroMQ detector, and the native ones that they become. Nothing here
 * uses the server or libzmq. */
#ifndef SERVER_FRONTENDS_ZMQ_FRIGATE_H
#define SERVER_FRONTENDS_ZMQ_FRIGATE_H

#include "daemon/server/frontends/oip/span.h"
#include "proto/messages/interface.h"

enum {
    FRIGATE_ROWS = 20,
};

enum frigate_kind {
    FRIGATE_FRAME,
    FRIGATE_MODEL_REQUEST,
    FRIGATE_MODEL_DATA,
};

struct frigate_header {
    enum frigate_kind kind; /* set even if the rest is malformed */
    char model[256];        /* the file's name without .onnx */

    /* Of a frame, which Frigate has cropped, resized and scaled. */
    char model_type[SETTING_TEXT_BYTES];
    opd_tensor frame; /* dense, without data, and with its axes in the order N,C,H,W */
};

/* Class, score, y1, x1, y2 and x2, the last four as fractions. Unused rows are zero. */
struct frigate_rows {
    float values[FRIGATE_ROWS][6];
};

/* `payload` is the size of the message's second part. */
opd_status frigate_read_header(struct byte_span text, size_t payload, struct frigate_header *header,
                               opd_error *error);

/* Fills and ends the open map of a `detect` request, in fixed memory. */
void frigate_pack_request(const struct frigate_header *header, struct byte_span payload,
                          const struct interface *interface, struct pack *pack);

void frigate_read_reply(const struct frigate_header *header, const msgpack_object *reply,
                        struct frigate_rows *rows);

#endif
