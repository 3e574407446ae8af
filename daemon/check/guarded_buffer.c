#include "daemon/check/guarded_buffer.h"

#include <opd/tensor.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/check/sample.h"
#include "proto/tensor/copy.h"

#define MARGIN 64 /* checked bytes on the side that touches no guard page */

struct mapping {
    struct mapping *next;  /* among the spare ones */
    struct mapping *older; /* among all */
    unsigned char *start;  /* after the first guard page */
    size_t bytes;
};

/* Mappings are reused until the process ends. */
static struct mapping *spare;
static struct mapping *newest;

static struct mapping *take_mapping(size_t least)
{
    size_t page = (size_t)getpagesize();
    size_t bytes = page;

    while (bytes < least) {
        bytes *= 2;
    }
    for (struct mapping **link = &spare; *link; link = &(*link)->next) {
        struct mapping *found = *link;

        if (found->bytes == bytes) {
            *link = found->next;
            return found;
        }
    }
    struct mapping *mapping = must(malloc(sizeof *mapping));
    unsigned char *all =
        mmap(NULL, bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    must(all == MAP_FAILED || mprotect(all + page, bytes, PROT_READ | PROT_WRITE) ? NULL : all);
    *mapping = (struct mapping){.older = newest, .start = all + page, .bytes = bytes};
    newest = mapping;
    return mapping;
}

bool buffers_in_guard_page(const void *address)
{
    size_t page = (size_t)getpagesize();

    for (const struct mapping *mapping = newest; mapping; mapping = mapping->older) {
        if ((uintptr_t)address - ((uintptr_t)mapping->start - page) < mapping->bytes + 2 * page) {
            return true;
        }
    }
    return false;
}

void *buffer_init(struct guarded_buffer *buffer, size_t bytes, size_t alignment, int fill)
{
    size_t room = (bytes + alignment - 1) & ~(alignment - 1);
    size_t margin = fill == FILL_NAN ? MARGIN : 0;

    buffer->bytes = margin + room + OPD_PADDING;
    buffer->mapping = take_mapping(buffer->bytes);
    buffer->start = buffer->mapping->start;
    buffer->start += fill == FILL_NAN ? buffer->mapping->bytes - buffer->bytes : 0;
    buffer->fill = fill;
    memset(buffer->start, fill, buffer->bytes);
    return buffer->start + margin;
}

void buffer_init_tensor(struct guarded_buffer *buffer, opd_tensor *tensor, int fill)
{
    size_t size = opd_dtype_size(tensor->dtype);
    int64_t first;
    int64_t end;

    opd_tensor_span(tensor, &first, &end);
    tensor->data = (char *)buffer_init(buffer, (end - first) * size, size, fill) + -first * size;
}

void buffer_fini(struct guarded_buffer *buffer)
{
    if (buffer->mapping) {
        memset(buffer->start, FILL_NAN, buffer->bytes);
        buffer->mapping->next = spare;
        spare = buffer->mapping;
    }
    *buffer = (struct guarded_buffer){0};
}

void copy_elements(const opd_tensor *to, const opd_tensor *from)
{
    struct copy copy;
    opd_tensor distinct = *to;
    opd_tensor source = *from;

    if (opd_shape_count(to->rank, to->shape) == 0) {
        return;
    }
    for (int axis = 0; axis < to->rank; axis++) {
        if (to->strides[axis] == 0) {
            distinct.shape[axis] = source.shape[axis] = 1;
        }
    }
    copy_init(&copy, &distinct, &source);
    copy_run(&copy, to->data, from->data, 0, 1);
}

void buffer_wipe(const struct guarded_buffer *buffer, const opd_tensor *tensor)
{
    uint64_t element;
    opd_tensor from = *tensor;

    memset(&element, buffer->fill, sizeof element);
    memset(from.strides, 0, sizeof from.strides);
    from.data = &element;
    copy_elements(tensor, &from);
}

bool buffer_is_clean(const struct guarded_buffer *buffer, size_t offset)
{
    const unsigned char *bytes = buffer->start + offset;

    return bytes[0] == buffer->fill && memcmp(bytes, bytes + 1, buffer->bytes - offset - 1) == 0;
}

struct order random_order(struct random *random, int rank)
{
    struct order order = order_contiguous(rank);

    switch (random_between(random, 0, 2)) {
    case 0:
        return order;
    case 1:
        return order_of_format(opd_format_channels_last(rank), rank);
    default:
        for (int i = 1; i < rank; i++) {
            int64_t other = random_between(random, 0, i);

            order.axes[i] = order.axes[other];
            order.axes[other] = (uint8_t)i;
        }
        return order;
    }
}

void random_strides(struct random *random, struct need need, const opd_value *value,
                    bool any_strides, uint32_t repeats, int64_t *strides)
{
    int rank = value->rank;
    bool view = any_strides && need.density == OPD_STRIDED;
    bool pitched = need.density != OPD_DENSE && !random_one_in(random, 3);
    struct order order = view ? random_order(random, rank) : need.order;
    int64_t stride = view && random_one_in(random, 3) ? 2 : 1;

    for (int i = rank - 1; i >= 0; i--) {
        int axis = order.axes[i];

        strides[axis] = view && random_one_in(random, 4) ? -stride : stride;
        if (view && (repeats & OPD_BIT(axis))) {
            strides[axis] = 0;
        }
        stride *= value->shape[axis] ? value->shape[axis] : 1;
        if (view ? random_one_in(random, 3) : pitched && i == rank - 1) {
            stride += random_between(random, 1, 19);
        }
    }
    need_regular_strides(need, value, strides);
}
