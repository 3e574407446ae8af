/* Memory for a body, out of the daemon's budget. It lies where workers can read it, so a request's
 * body can become its native message without moving. Only the loop's thread may call these. */
#ifndef SERVER_FRONTENDS_OIP_BODY_BUFFER_H
#define SERVER_FRONTENDS_OIP_BODY_BUFFER_H

#include "daemon/server/api/api_state.h"

enum {
    BUFFER_LEAD = 1024, /* bytes before `data` that are the buffer's too */
};

/* Requests must leave room for replies. */
enum buffer_use {
    FOR_REQUEST,
    FOR_REPLY,
};

/* A zeroed buffer is empty. */
struct body_buffer {
    char *data;
    size_t size;
    size_t capacity;
    struct shm_block *block; /* holds `data`; */
    char *heap;              /* or this does, for a small buffer when the budget is spent */
};

/* For an empty buffer. Its end is aligned, as kernels like a message's last tensor to be. */
opd_status buffer_new(struct body_buffer *buffer, struct memory_budget *memory, enum buffer_use use,
                      size_t capacity, opd_error *error);

/* For a request. `most` is what the size will at most come to, and `likely` whether it will. */
opd_status buffer_append(struct body_buffer *buffer, struct memory_budget *memory,
                         const char *bytes, size_t size, size_t most, bool likely,
                         opd_error *error);

/* Gives back what lies past `size`. */
void buffer_trim(struct body_buffer *buffer);
void buffer_free(struct body_buffer *buffer);

#endif
