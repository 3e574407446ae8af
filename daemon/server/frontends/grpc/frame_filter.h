/* Passes a client's bytes to nghttp2, except for resets of streams that were never opened. gRPC's
 * own library sends one when a call is cancelled before its headers have left. nghttp2 would end
 * the connection for that, as HTTP/2 says, and with it the client's other calls. */
#ifndef SERVER_FRONTENDS_GRPC_FRAME_FILTER_H
#define SERVER_FRONTENDS_GRPC_FRAME_FILTER_H

#include <nghttp2/nghttp2.h>
#include <stdbool.h>

enum {
    FRAME_HEAD = 9
};

struct frame_filter {
    uint8_t head[FRAME_HEAD]; /* held back until it is whole */
    size_t head_size;
    size_t left; /* of the preface, or of a frame's payload */
    bool drops;  /* those bytes */
    uint32_t last_opened;
    unsigned frames; /* counts them all. The owner may reset it */
};

void frame_filter_init(struct frame_filter *filter);

/* Takes all the bytes. Returns 0, or nghttp2's error. */
int frame_filter_pass(struct frame_filter *filter, nghttp2_session *http2, const uint8_t *bytes,
                      size_t size);

#endif
