#include "client/libopd/call.h"

#include "client/libopd/message.h"

#include <search.h>
#include <stdlib.h>

static int64_t time_after(int64_t milliseconds)
{
    return milliseconds > 0 && milliseconds < NEVER / 2000 ? monotonic_us() + milliseconds * 1000
                                                           : NEVER;
}

static void open_message(struct client_call *call, struct pack *pack)
{
    pack_init_fixed(pack, call->frame->data + FRAME_HEAD_SIZE, call->frame->size - FRAME_HEAD_SIZE);
}

/* Packs twice, first only to count, so that elements are copied once. */
static opd_status encode(struct client_call *call, const opd_request *request, const char *token,
                         opd_error *error)
{
    struct pack pack;

    pack_init_fixed(&pack, NULL, 0);
    (void)message_pack(request, token, &pack);
    call->frame = frame_new(pack.size);
    if (!call->frame) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "out of memory for a request of %zu bytes",
                        pack.size);
    }
    open_message(call, &pack);
    call->timeout_at = message_pack(request, token, &pack);
    call->daemon_deadline = time_after(message_timeout_ms(request));
    return pack.failed ? OPD_FAIL(error, OPD_TOO_LARGE, "an item is past msgpack's limit of 4 GiB")
                       : OPD_OK;
}

opd_status call_new(struct client_call **call, const opd_request *request, const char *token,
                    opd_error *error)
{
    opd_status status = message_check(request, error);

    *call = NULL;
    if (status != OPD_OK) {
        return status;
    }
    struct client_call *made = calloc(1, sizeof *made);
    if (!made) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "out of memory for the request");
    }
    status = encode(made, request, token, error);
    if (status != OPD_OK) {
        call_free(made);
        return status;
    }
    *call = made;
    return OPD_OK;
}

void call_free(struct client_call *call)
{
    if (call) {
        opd_reply_free(call->reply);
        free(call->frame);
        free(call);
    }
}

void call_set_limit(struct client_call *call, int64_t milliseconds)
{
    call->limit_ms = milliseconds;
    call->deadline = time_after(milliseconds);
}

void call_shorten_timeout(struct client_call *call, int64_t now)
{
    if (call->daemon_deadline != NEVER) {
        int64_t left_ms = (call->daemon_deadline - now) / 1000;
        struct pack pack;

        open_message(call, &pack);
        pack_patch(&pack, call->timeout_at, left_ms > 1 ? (uint64_t)left_ms : 1);
    }
}

void call_move(struct client_call *call, struct call_list *list)
{
    if (call->list) {
        TAILQ_REMOVE(call->list, call, entry);
    }
    if (list) {
        TAILQ_INSERT_TAIL(list, call, entry);
    }
    call->list = list;
}

/* Each side is an id, or a call, which starts with its id. */
static int compare_ids(const void *left, const void *right)
{
    return (int)(*(const uint64_t *)left & FRAME_ID_MASK) -
           (int)(*(const uint64_t *)right & FRAME_ID_MASK);
}

bool call_table_add(struct call_table *table, struct client_call *call)
{
    /* Ids wrap around on the wire, perhaps while a slow call still has its own. */
    do {
        call->id = ++table->last_id;
    } while (call_table_find(table, call->id));
    return tsearch(call, &table->root, compare_ids) != NULL;
}

void call_table_remove(struct call_table *table, const struct client_call *call)
{
    (void)tdelete(call, &table->root, compare_ids);
}

struct client_call *call_table_find(const struct call_table *table, uint64_t id)
{
    struct client_call **node = tfind(&id, &table->root, compare_ids);

    return node ? *node : NULL;
}
