#include "daemon/server/frontends/grpc/frame_filter.h"

#include <endian.h>
#include <string.h>

#include "daemon/base/size.h"

enum {
    TYPE_OFFSET = 3,
    STREAM_OFFSET = 5,
    RESET_SIZE = 4,
};

void frame_filter_init(struct frame_filter *filter)
{
    *filter = (struct frame_filter){.left = NGHTTP2_CLIENT_MAGIC_LEN};
}

static uint32_t read_word(const uint8_t *bytes)
{
    uint32_t word;

    memcpy(&word, bytes, sizeof word);
    return be32toh(word);
}

static void begin_frame(struct frame_filter *filter)
{
    uint32_t stream = read_word(filter->head + STREAM_OFFSET) & INT32_MAX;
    uint8_t type = filter->head[TYPE_OFFSET];
    bool is_new = stream > filter->last_opened;

    filter->frames++;
    filter->head_size = 0;
    filter->left = read_word(filter->head) >> 8;
    filter->drops = is_new && type == NGHTTP2_RST_STREAM && filter->left == RESET_SIZE;
    filter->last_opened = is_new && type == NGHTTP2_HEADERS ? stream : filter->last_opened;
}

int frame_filter_pass(struct frame_filter *filter, nghttp2_session *http2, const uint8_t *bytes,
                      size_t size)
{
    ssize_t result = 0;

    for (size_t step; size > 0 && result >= 0; bytes += step, size -= step) {
        if (filter->left > 0) {
            step = size_min(size, filter->left);
            filter->left -= step;
            result = filter->drops ? 0 : nghttp2_session_mem_recv(http2, bytes, step);
            continue;
        }
        step = size_min(size, FRAME_HEAD - filter->head_size);
        memcpy(filter->head + filter->head_size, bytes, step);
        filter->head_size += step;
        if (filter->head_size == FRAME_HEAD) {
            begin_frame(filter);
            result = filter->drops ? 0 : nghttp2_session_mem_recv(http2, filter->head, FRAME_HEAD);
        }
    }
    return result < 0 ? (int)result : 0;
}
