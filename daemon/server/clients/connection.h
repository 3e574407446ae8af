/* The front end for the native protocol: one client's stream of frames. */
#ifndef SERVER_CLIENTS_CONNECTION_H
#define SERVER_CLIENTS_CONNECTION_H

#include <opd/types.h>
#include <sys/queue.h>
#include <uv.h>

struct server;

struct connections {
    LIST_HEAD(connection_list, connection) all;
    size_t unsent;      /* replies */
    size_t unsent_heap; /* their bytes, where no other limit counts them */
    char scratch[4096]; /* for headers, and for what comes with them; used up within each read */
};

/* Takes a waiting client from a listener, which is a pipe or a TCP handle. */
void connection_accept(struct server *server, uv_stream_t *listener);

/* For a stop, when no reply is due. Closes those whose clients have all that was sent, and takes no
 * more requests from the others. True if there are no others; call it again until then. */
bool connections_dismiss(struct connections *connections);

/* Fails their calls and closes them. What their sockets do not take at once is dropped. */
void connections_close(struct connections *connections, const opd_error *error);

#endif
