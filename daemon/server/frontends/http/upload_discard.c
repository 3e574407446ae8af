#include "daemon/server/frontends/http/upload_discard.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/size.h"
#include "daemon/server/core/list.h"

struct upload_discard {
    int descriptor;
    uv_poll_t poll;
    uv_timer_t watch;
    size_t progress; /* bytes since the watch last looked */
    size_t left;     /* more than any body that was to be taken */
    struct connection_slot slot;
    unsigned open_handles;
    LIST_ENTRY(upload_discard) link;
};

static void on_closed(uv_handle_t *handle)
{
    struct upload_discard *discard = handle->data;

    if (--discard->open_handles == 0) {
        (void)close(discard->descriptor);
        free(discard);
    }
}

static void upload_discard_close(void *context)
{
    struct upload_discard *discard = context;

    connection_slot_release(&discard->slot);
    LIST_REMOVE(discard, link);
    uv_close((uv_handle_t *)&discard->poll, on_closed);
    uv_close((uv_handle_t *)&discard->watch, on_closed);
}

static void on_readable(uv_poll_t *poll, int status, int events)
{
    static char discarded[256 << 10];
    struct upload_discard *discard = poll->data;
    ssize_t size = recv(discard->descriptor, discarded, sizeof discarded, MSG_DONTWAIT);

    (void)events;
    if (size > 0 && (size_t)size < discard->left) {
        discard->progress += (size_t)size;
        discard->left -= (size_t)size;
    } else if (size >= 0 || status < 0 || errno != EAGAIN) {
        upload_discard_close(discard);
    }
}

static void on_watch(uv_timer_t *timer)
{
    struct upload_discard *discard = timer->data;

    if (discard->progress < CONFIG_LEAST_PROGRESS) {
        upload_discard_close(discard);
    }
    discard->progress = 0;
}

void upload_discard_start(struct upload_discards *all, struct frontend *frontend, int descriptor)
{
    const struct config *config = frontend->api->config;
    struct upload_discard *discard = calloc(1, sizeof *discard);

    if (!discard) {
        return;
    }
    discard->descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (discard->descriptor < 0 ||
        uv_poll_init(frontend->api->loop, &discard->poll, discard->descriptor)) {
        if (discard->descriptor >= 0) {
            (void)close(discard->descriptor);
        }
        free(discard);
        return;
    }
    (void)uv_timer_init(frontend->api->loop, &discard->watch);
    discard->poll.data = discard;
    discard->watch.data = discard;
    discard->open_handles = 2;
    discard->left = size_multiply(config->max_message_bytes, 2);
    LIST_INSERT_HEAD(all, discard, link);
    if (!connection_slot_take(&discard->slot, frontend->limit, upload_discard_close, discard)) {
        upload_discard_close(discard);
        return;
    }
    connection_slot_update(&discard->slot, CONNECTION_SENDING);
    (void)uv_poll_start(&discard->poll, UV_READABLE, on_readable);
    (void)uv_timer_start(&discard->watch, on_watch, config->stall_timeout_ms,
                         config->stall_timeout_ms);
}

void upload_discards_close(struct upload_discards *all)
{
    FOR_EACH_IN_LIST (discard, all, link) {
        upload_discard_close(discard);
    }
}
