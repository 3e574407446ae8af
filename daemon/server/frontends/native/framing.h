/* The REP side of nng's framing, without I/O. Bodies are the caller's to read, so that they can go
 * straight to where they are needed. */
#ifndef SERVER_FRONTENDS_NATIVE_FRAMING_H
#define SERVER_FRONTENDS_NATIVE_FRAMING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "daemon/server/core/reply_address.h"

enum {
    FRAMING_HANDSHAKE_SIZE = 8,
    FRAMING_MAX_ROUTE = 4 * 16, /* the id and 15 hops, the most that nng allows */
    FRAMING_MAX_HEADER = 1 + 8 + FRAMING_MAX_ROUTE,
};

extern const char framing_handshake[FRAMING_HANDSHAKE_SIZE];

_Static_assert(FRAMING_MAX_ROUTE <= sizeof((struct reply_address *)0)->bytes,
               "a reply address holds a route");

enum framing_state {
    FRAMING_HANDSHAKE,
    FRAMING_LENGTH,
    FRAMING_ROUTE,
    FRAMING_BODY,   /* `route` is whole, and `left` bytes of body are to come; maybe 0 */
    FRAMING_BROKEN, /* for good; `fault` says why */
};

struct framing {
    bool ipc;
    enum framing_state state;
    unsigned char field[9];
    size_t filled;
    struct reply_address route; /* the routing words and the id, which a reply repeats */
    uint64_t left;
    const char *fault;
};

void framing_init(struct framing *framing, bool ipc);

/* Takes bytes until a body starts or the stream breaks. Returns how many it took. */
size_t framing_feed(struct framing *framing, const char *bytes, size_t size);

/* Counts at most `left` bytes of body. True if that ends the frame. */
bool framing_advance(struct framing *framing, size_t size);

/* Whether the peer owes the rest of a handshake or a frame. */
bool framing_is_partway(const struct framing *framing);

/* Writes what comes before a reply's body, and returns its size. */
size_t framing_header(const struct framing *framing, const struct reply_address *route,
                      size_t body_size, char header[static FRAMING_MAX_HEADER]);

#endif
