#include "daemon/server/http/buffer.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/server/server.h"

enum {
    SMALL_BUFFER = 16 << 10,
    END_ALIGNMENT = 64,
};

opd_status buffer_new(struct buffer *buffer, struct server *server, enum buffer_use use,
                      size_t capacity, opd_error *error)
{
    size_t room = (use == FOR_REQUEST ? budget_for_request : budget_for_reply)(server, NULL);
    size_t lead = BUFFER_LEAD + -capacity % END_ALIGNMENT;
    size_t size = size_add(lead, capacity);

    *buffer = (struct buffer){0};
    if (slot_cost(size) <= room) {
        buffer->slot = slot_new(&server->requests, size);
    }
    if (!buffer->slot && capacity <= SMALL_BUFFER) {
        buffer->heap = malloc(size);
    }
    if (!buffer->slot && !buffer->heap) {
        (void)server_memory_refusal(server, error);
        return OPD_OVERLOADED;
    }
    buffer->data = (buffer->slot ? buffer->slot->data : buffer->heap) + lead;
    buffer->capacity = capacity;
    return OPD_OK;
}

/* As in the native protocol, a length is taken on trust only while that leaves half of the budget
 * free. Past that, memory is given as bytes arrive. */
static size_t next_capacity(const struct server *server, size_t needed, size_t most, bool likely)
{
    if (likely &&
        size_add(most, server->config->max_memory_bytes / 2) < server_memory_left(server)) {
        return most;
    }
    return size_min(size_max(2 * needed, SMALL_BUFFER), most);
}

opd_status buffer_append(struct buffer *buffer, struct server *server, const char *bytes,
                         size_t size, size_t most, bool likely, opd_error *error)
{
    size_t needed = buffer->size + size;

    if (needed > buffer->capacity) {
        struct buffer larger;
        opd_status status = buffer_new(&larger, server, FOR_REQUEST,
                                       next_capacity(server, needed, most, likely), error);

        if (status != OPD_OK) {
            return status;
        }
        if (buffer->size > 0) {
            memcpy(larger.data, buffer->data, buffer->size);
        }
        larger.size = buffer->size;
        buffer_free(buffer);
        *buffer = larger;
    }
    memcpy(buffer->data + buffer->size, bytes, size);
    buffer->size = needed;
    return OPD_OK;
}

void buffer_trim(struct buffer *buffer)
{
    if (buffer->slot) {
        slot_shrink(buffer->slot, (size_t)(buffer->data - buffer->slot->data) + buffer->size);
        buffer->capacity = buffer->size;
    }
}

void buffer_free(struct buffer *buffer)
{
    slot_free(buffer->slot);
    free(buffer->heap);
    *buffer = (struct buffer){0};
}
