/* One connection to the daemon, which carries frames both ways and never blocks. */
#ifndef LIBOPD_LINK_H
#define LIBOPD_LINK_H

#include "client/libopd/dial.h"

#include <sys/queue.h>

enum {
    FRAME_HEAD_SIZE = 1 + 8 + 4, /* type, length and id */
    FRAME_ID_MASK = INT32_MAX,   /* the bits of an id that the client chooses */
};

struct frame {
    TAILQ_ENTRY(frame) entry;
    bool queued;
    bool owned;   /* by the link, which frees it once it is sent */
    size_t start; /* of what is still to be sent */
    size_t size;
    char data[];
};

/* The caller writes the message at data + FRAME_HEAD_SIZE, and frees the frame with free(). */
struct frame *frame_new(size_t message_size);

struct client_link {
    const struct client_endpoint *endpoint;
    struct watch watch;
    struct client_dial dial;
    TAILQ_HEAD(frame_list, frame) unsent;
    bool write_closed; /* a write has failed, but replies may still wait to be read */
    bool greeted;      /* by the daemon */
    char *input;
    size_t capacity;
    size_t filled;
    size_t taken;
    size_t wanted; /* the size of the frame at `taken`, once that is known */
};

/* A reply, which holds until the next link_advance(). */
struct received_frame {
    uint32_t id;
    const char *message; /* NULL if no whole reply is left */
    size_t size;
};

/* Starts to connect. The link's events in `epoll` carry `key`. Call link_fini() whatever the
 * result. After any failure, here or below, the link can only be ended. */
opd_status link_init(struct client_link *link, const struct client_endpoint *endpoint, int epoll,
                     uint64_t key, opd_error *error);
void link_fini(struct client_link *link);

/* Borrows the frame until link_withdraw() or link_fini(). A failure shows in link_advance(). */
void link_send(struct client_link *link, struct frame *frame, uint32_t id);
void link_withdraw(struct client_link *link, struct frame *frame);

/* Withdraws the frame, and if any of it has gone, asks the daemon to cancel it. The `cancel` has
 * the same id, so its reply is dropped with the request's, even if an older daemon refuses it. */
void link_cancel(struct client_link *link, struct frame *frame, uint32_t id);

/* Connects, writes and reads as far as `events` allow. Call link_next() until it gives nothing. */
opd_status link_advance(struct client_link *link, uint32_t events, opd_error *error);
opd_status link_next(struct client_link *link, struct received_frame *received, opd_error *error);

/* Whether the peer has hung up, although no event has been handled that says so. */
bool link_is_stale(const struct client_link *link);

#endif
