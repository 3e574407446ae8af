/* One HTTP request, from its headers to its one answer.
 *
 *     headers -> body -> expand -> the resource's steps -> compress -> answer
 *
 * Each step ends in exactly one of exchange_work(), exchange_call(), exchange_send() and
 * exchange_fail(), or in a function that is named after one. The connection is suspended meanwhile.
 * A request that is refused early is still read to its end: clients write all of it before they
 * read, and would see a broken pipe in place of the reason. */
#ifndef SERVER_HTTP_EXCHANGE_H
#define SERVER_HTTP_EXCHANGE_H

#include "daemon/server/http/answer.h"
#include "daemon/server/http/peer.h"
#include "daemon/server/http/route.h"

enum {
    /* More than this is a task for the thread pool; either takes about 0.1 ms. */
    LIGHT_TEXT = 8 << 10,
    LIGHT_COPY = 512 << 10,
};

/* May run on any thread. It uses neither the server nor the client, and makes no buffer. */
typedef opd_status exchange_task(struct exchange *exchange, opd_error *error);

enum exchange_state {
    EXCHANGE_RECEIVING,
    EXCHANGE_STEPPING,
    EXCHANGE_WORKING, /* the thread pool has it */
    EXCHANGE_CALLING,
    EXCHANGE_ANSWERED,
};

struct exchange {
    struct server *server;
    struct peer *peer; /* NULL once it is gone, which only the thread pool outlasts */
    enum exchange_state state;
    bool counted; /* as an inference, by its call or otherwise */

    struct target target;
    char *token;
    enum coding coding;
    size_t length; /* of the body as it is sent; SIZE_MAX if that is not known */
    struct buffer body;
    struct buffer spare; /* what a task makes of the body */

    uv_work_t work;
    exchange_task *task;
    exchange_step *next;
    opd_status outcome;
    opd_error error;

    struct inference *inference;
    struct reply reply;
    msgpack_unpacked unpacked; /* of the reply */
    struct answer answer;
};

/* NULL if the request has none. */
const char *exchange_header(const struct exchange *exchange, const char *name);
const char *exchange_query(const struct exchange *exchange, const char *key);

/* Runs the task, on the thread pool if it is heavy, and then `next` unless it failed. */
void exchange_work(struct exchange *exchange, bool heavy, exchange_task *task, exchange_step *next);

/* Opens the map of a native request, with the token and what the path names. */
void exchange_pack_request(const struct exchange *exchange, const char *method, struct pack *pack);

/* Submits the call, and runs `next` when exchange->reply has come. */
void exchange_call(struct exchange *exchange, struct call *call, exchange_step *next);

/* The same for a method that takes no more than exchange_pack_request() gives. */
void exchange_call_method(struct exchange *exchange, const char *method, exchange_step *next);

/* A task: fills exchange->unpacked, and fails if the reply is a failure. */
exchange_task exchange_read_reply;

/* Sends exchange->answer. */
exchange_step exchange_send;

/* Sends the pack's one item as JSON, and finishes the pack. */
void exchange_send_document(struct exchange *exchange, struct pack *pack);

/* `code` is the HTTP status, in place of the error's own. */
void exchange_fail(struct exchange *exchange, const opd_error *error);
void exchange_fail_with(struct exchange *exchange, unsigned code, const opd_error *error);
void exchange_fail_for_memory(struct exchange *exchange);

/* The client has left: drops what still waits. */
void exchange_abandon(struct exchange *exchange);

/* For struct caller, and for libmicrohttpd. */
void exchange_deliver(struct caller *caller, const struct route *route, struct reply reply);
enum MHD_Result exchange_on_request(void *unused, struct MHD_Connection *connection,
                                    const char *path, const char *method, const char *version,
                                    const char *bytes, size_t *size, void **context);
void exchange_on_completed(void *unused, struct MHD_Connection *connection, void **context,
                           enum MHD_RequestTerminationCode why);

#endif
