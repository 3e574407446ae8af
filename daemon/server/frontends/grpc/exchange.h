/* One request message, from its first byte to its answer.
 *
 *     receive -> expand -> unpack -> the method's steps -> compress -> answered
 *
 * Each step either fails, or ends in exactly one of grpc_work(), grpc_call() and grpc_send(). */
#ifndef SERVER_FRONTENDS_GRPC_EXCHANGE_H
#define SERVER_FRONTENDS_GRPC_EXCHANGE_H

#include "daemon/server/frontends/grpc/message.h"
#include "daemon/server/frontends/oip/compression.h"
#include "daemon/server/frontends/oip/native_call.h"

struct grpc_exchange;

/* Runs on the loop, while the client is there. `error` is exchange->error. */
typedef opd_status grpc_step(struct grpc_exchange *exchange, opd_error *error);

/* May run on any thread. It uses neither the api nor the client, and makes no buffer. */
typedef grpc_step grpc_task;

enum grpc_method_kind {
    GRPC_UNARY,
    GRPC_STREAMING, /* an answer for each request, in their order; a failure is an answer too */
    GRPC_WATCHING,  /* one request, which is served again and again */
};

struct grpc_method {
    const char *path;
    enum access_right right;
    enum grpc_method_kind kind;
    const ProtobufCMessageDescriptor *request; /* NULL for an inference, which unpacks its own */
    grpc_step *serve;
};

TAILQ_HEAD(grpc_exchange_list, grpc_exchange);

/* What one connection's exchanges share. They use the thread pool one at a time, so that other
 * clients get their turns. */
struct grpc_client {
    struct rpc_caller caller;
    struct api *api;
    size_t exchange_count;
    struct grpc_exchange_list workers; /* the first has the thread pool, and the others wait */
};

/* What the headers of a call say. */
struct grpc_headers {
    const struct grpc_method *method;
    char *token;
    enum coding coding;
    int64_t deadline_ns; /* 0 for none */
};

enum grpc_exchange_state {
    GRPC_RECEIVING,
    GRPC_STEPPING,
    GRPC_WORKING,
    GRPC_CALLING,
    GRPC_ANSWERED,  /* by its response, or by its error if there is none */
    GRPC_UNCHANGED, /* a watch has nothing new to say */
};

struct grpc_exchange {
    struct api *api;
    struct grpc_client *client; /* NULL once it is gone, which only the thread pool outlasts */
    struct grpc_headers headers;
    enum grpc_exchange_state state;
    bool counted; /* as an inference, by its call or otherwise */
    bool released;

    void (*on_answer)(void *owner); /* must not release it */
    void *owner;
    TAILQ_ENTRY(grpc_exchange) link; /* for that owner */

    bool compressed;
    size_t length; /* of the message as it is sent */
    struct body_buffer body;
    struct body_buffer spare; /* what a task makes of the body, or of the response */

    uv_work_t work;
    TAILQ_ENTRY(grpc_exchange) work_link;
    grpc_task *task;
    grpc_step *next;
    opd_status outcome;
    opd_error error;

    ProtobufCMessage *request;
    int64_t version;
    struct inference *inference;
    const char *reported; /* the last status that a watch sent */
    bool saw_warm;        /* the daemon's health when it last looked */
    struct rpc_reply reply;
    msgpack_unpacked unpacked; /* of the reply */
    struct body_buffer classes;
    struct grpc_message response;
};

void grpc_client_init(struct grpc_client *client, struct api *api);
/* Once all its exchanges are released. */
void grpc_client_fini(struct grpc_client *client);

/* The bytes of requests that it may still take from the budget. */
size_t grpc_client_room(const struct grpc_client *client);

/* A buffer out of that share. */
opd_status grpc_client_buffer(struct grpc_client *client, struct body_buffer *buffer,
                              size_t capacity, opd_error *error);

/* For a message that its prefix describes. It may be answered at once, with a refusal. NULL if out
 * of memory. */
struct grpc_exchange *grpc_exchange_new(struct grpc_client *client,
                                        const struct grpc_headers *headers, bool compressed,
                                        size_t length, void (*on_answer)(void *owner), void *owner);

/* Takes the message's next bytes, which may lie in their place at the body's end already. */
void grpc_exchange_receive(struct grpc_exchange *exchange, const char *bytes, size_t size);

/* Once the message is whole. Like the above, it does nothing after a refusal. */
void grpc_exchange_start(struct grpc_exchange *exchange);

/* For a watch, whose response has been sent. */
void grpc_exchange_repeat(struct grpc_exchange *exchange);

/* Stops its work, for the reason given, and frees it once the thread pool has done with it. */
void grpc_exchange_release(struct grpc_exchange *exchange, opd_status reason);

/* Runs the task, on the thread pool if it is heavy, and then `next` unless it failed. */
opd_status grpc_work(struct grpc_exchange *exchange, bool heavy, grpc_task *task, grpc_step *next,
                     opd_error *error);

/* Submits the call, and runs `next` when exchange->reply has come. */
void grpc_call(struct grpc_exchange *exchange, struct rpc_call *call, grpc_step *next);

/* Sends exchange->response. */
grpc_step grpc_send;

/* Ends the pack's open map, and sends it as this message. */
opd_status grpc_send_document(struct grpc_exchange *exchange,
                              const ProtobufCMessageDescriptor *descriptor, struct pack *pack,
                              opd_error *error);

#endif
