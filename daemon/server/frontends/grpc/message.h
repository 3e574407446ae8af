/* One message to a client, as a list of parts, so that its tensors stay where they lie. Any thread
 * may call these. */
#ifndef SERVER_FRONTENDS_GRPC_MESSAGE_H
#define SERVER_FRONTENDS_GRPC_MESSAGE_H

#include "daemon/server/frontends/grpc/wire.h"
#include "proto/msgpack/pack.h"

enum {
    MESSAGE_PREFIX = 5, /* whether it is compressed, and its size, big-endian */
};

/* Zeroed, it is no message. It must not move once it is one. */
struct grpc_message {
    struct byte_span *parts; /* the first is the prefix */
    size_t count;
    size_t size;            /* without the prefix */
    struct json_writer own; /* on the heap */
    char prefix[MESSAGE_PREFIX];
};

void message_clear(struct grpc_message *message);

/* Makes the message from a pack's one map, whose keys name the schema's fields, and finishes the
 * pack. An enum is written as its name. It leaves room for so many calls of message_append(). */
opd_status message_from_document(struct grpc_message *message,
                                 const ProtobufCMessageDescriptor *descriptor, struct pack *pack,
                                 size_t appended, opd_error *error);

/* Adds a field whose bytes outlast the message. */
void message_append(struct grpc_message *message, uint32_t number, struct byte_span bytes);

/* Makes all of it a field of another message. It may be called once. */
void message_nest(struct grpc_message *message, uint32_t number);

/* Puts its compressed form, which outlasts it, in the place of its parts. */
void message_replace(struct grpc_message *message, struct byte_span compressed);

static inline bool message_is_begun(const struct grpc_message *message)
{
    return message->parts && message->parts[0].size < MESSAGE_PREFIX;
}

/* Copies bytes from the prefix on, and drops them from the parts. `next` starts at 0, and the
 * message is all taken once that equals message->count. */
size_t message_take(struct grpc_message *message, size_t *next, char *to, size_t capacity);

#endif
