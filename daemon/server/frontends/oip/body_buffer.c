#include "daemon/server/frontends/oip/body_buffer.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/size.h"

enum {
    SMALL_BUFFER = 16 << 10,
    END_ALIGNMENT = 64,
};

opd_status buffer_new(struct body_buffer *buffer, struct memory_budget *memory, enum buffer_use use,
                      size_t capacity, opd_error *error)
{
    size_t room = (use == FOR_REQUEST ? budget_for_request : budget_for_reply)(memory, NULL);
    size_t lead = BUFFER_LEAD + -capacity % END_ALIGNMENT;
    size_t size = size_add(lead, capacity);

    *buffer = (struct body_buffer){0};
    if (shm_block_cost(size) <= room) {
        opd_status status = budget_check_memory(memory, size, error);

        if (status != OPD_OK) {
            return status;
        }
        buffer->block = shm_block_new(&memory->requests, size);
    }
    if (!buffer->block && capacity <= SMALL_BUFFER) {
        buffer->heap = malloc(size);
    }
    if (!buffer->block && !buffer->heap) {
        (void)budget_exhausted(memory, error);
        return OPD_OVERLOADED;
    }
    buffer->data = (buffer->block ? buffer->block->data : buffer->heap) + lead;
    buffer->capacity = capacity;
    return OPD_OK;
}

/* As in the native protocol, a length is taken on trust only while that leaves half of the budget
 * free. Past that, memory is given as bytes arrive. */
static size_t next_capacity(const struct memory_budget *memory, size_t needed, size_t most,
                            bool likely)
{
    if (likely && size_add(most, memory->config->max_memory_bytes / 2) < budget_left(memory)) {
        return most;
    }
    return size_min(size_max(2 * needed, SMALL_BUFFER), most);
}

opd_status buffer_append(struct body_buffer *buffer, struct memory_budget *memory,
                         const char *bytes, size_t size, size_t most, bool likely, opd_error *error)
{
    size_t needed = buffer->size + size;

    if (needed > buffer->capacity) {
        struct body_buffer larger;
        opd_status status = buffer_new(&larger, memory, FOR_REQUEST,
                                       next_capacity(memory, needed, most, likely), error);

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

void buffer_trim(struct body_buffer *buffer)
{
    if (buffer->block) {
        shm_block_shrink(buffer->block,
                         (size_t)(buffer->data - buffer->block->data) + buffer->size);
        buffer->capacity = buffer->size;
    }
}

void buffer_free(struct body_buffer *buffer)
{
    shm_block_free(buffer->block);
    free(buffer->heap);
    *buffer = (struct body_buffer){0};
}
