/* One connection that speaks nng's PAIR0 protocol on the libuv loop, as nng does over ipc:// or,
 * with a TLS session, over tls+tcp://.
 *
 * Only workers use nng itself. In nng 1.5, closing a socket whose peer died in mid-message can hang
 * that close and every later one, a listener can stop accepting after an early disconnect, and all
 * faults of TLS give one error. A worker can be killed and replaced; opd and the relay cannot. */
#ifndef LINK_PAIR_H
#define LINK_PAIR_H

#include <uv.h>

#include "daemon/link/messages.h"

struct pair;
struct tls_session;

enum pair_stage {
    PAIR_CONNECTING,
    PAIR_HANDSHAKE, /* of TLS */
    PAIR_GREETING,  /* the eight bytes that name the peer's protocol are due */
    PAIR_OPEN,
};

/* None comes from inside one of the calls below, except from pair_drain(). */
struct pair_events {
    /* A failure ends the connection. */
    opd_status (*message)(void *context, const struct link_message *message, opd_error *error);

    /* The last event. The status is OPD_UNAVAILABLE if the peer has merely gone, and
     * OPD_DEADLINE_EXCEEDED if it fell silent. */
    void (*lost)(void *context, enum pair_stage stage, const opd_error *error);

    /* After pair_await_writable(), whenever all has been sent, until it returns false. */
    bool (*writable)(void *context);
};

/* Takes over `tls`, which may be NULL. NULL if out of memory. */
struct pair *pair_new(uv_loop_t *loop, struct tls_session *tls, const struct pair_events *events,
                      void *context);
void pair_set_events(struct pair *pair, const struct pair_events *events, void *context);

/* Hangs up and frees it. No event follows. Takes NULL. */
void pair_close(struct pair *pair);

/* Gives it its socket: a new one, or an accepted one that it takes over. */
void pair_connect(struct pair *pair, const struct sockaddr *address, socklen_t size);
void pair_adopt(struct pair *pair, int descriptor);

/* Ends the connection after that much silence, and sends five heartbeats in that time. */
void pair_set_timeout(struct pair *pair, int64_t timeout_ms);

/* Each of the two reads only while the other keeps up with sending. That bounds the memory of
 * whoever forwards between them. */
void pair_couple(struct pair *pair, struct pair *other);

/* These send a whole message, now or once connected. The second finishes the pack. */
void pair_send_bytes(struct pair *pair, const void *data, size_t size);
void pair_send(struct pair *pair, struct pack *pack);

void pair_await_writable(struct pair *pair);

/* Sends no more, and soon reports `lost` with this error. */
__attribute__((format(printf, 3, 4))) void pair_fail(struct pair *pair, opd_status status,
                                                     const char *format, ...);

/* Delivers what has arrived and has not been read. */
void pair_drain(struct pair *pair);

#endif
