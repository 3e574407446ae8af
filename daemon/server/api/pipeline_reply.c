#include "daemon/server/api/pipeline_reply.h"

#include <stdlib.h>

#include "daemon/base/memory.h"
#include "proto/util/text.h"

enum {
    MOST_ON_LOOP = 256 << 10, /* bytes; to hand fewer to a thread costs more than their copy */
};

struct tensor_copy {
    opd_tensor to;
    opd_tensor from;
    struct shm_block *held; /* where that lies */
};

struct pipeline_reply {
    struct pipeline_run *run; /* NULL once it has ended */
    struct rpc_reply whole;
    reply_filled *filled; /* set once the copies have begun */
    uv_work_t work;
    opd_error error;

    size_t bytes;
    size_t count;
    struct tensor_copy copies[];
};

opd_status pipeline_reply_new(struct pipeline_run *run, size_t size, struct pack *pack,
                              opd_error *error)
{
    struct memory_budget *memory = run->api->memory;
    size_t limit = memory->config->max_message_bytes;

    if (size > limit) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the reply would have %zu bytes; the limit is %zu (--max-message-bytes)",
                        size, limit);
    }
    struct pipeline_reply *reply =
        calloc(1, sizeof *reply + run->pipeline->output_count * sizeof *reply->copies);
    /* The steps' replies are about to go, so their memory counts as free. */
    struct shm_block *block =
        reply && memory_fits(size) ? shm_block_new(&memory->replies, size) : NULL;
    if (!block) {
        free(reply);
        return budget_exhausted(memory, error);
    }
    shm_block_charge(block, &run->call->caller->usage.replies);
    reply->whole = (struct rpc_reply){.data = block->data, .size = size, .block = block};
    reply->run = run;
    run->reply = reply;
    pack_init_fixed(pack, block->data, size);
    return OPD_OK;
}

bool pipeline_reply_copy(const struct pipeline_run *run, const opd_tensor *to,
                         const opd_tensor *from)
{
    struct pipeline_reply *reply = run->reply;
    struct shm_block *block = run_find_block(run, from->data, 1);

    if (block) {
        reply->copies[reply->count++] = (struct tensor_copy){*to, *from, shm_block_hold(block)};
        reply->bytes += opd_tensor_bytes(to);
    }
    return block != NULL;
}

static void free_reply(struct pipeline_reply *reply)
{
    for (size_t i = 0; i < reply->count; i++) {
        shm_block_free(reply->copies[i].held);
    }
    reply_release(&reply->whole);
    free(reply);
}

static void copy_tensors(uv_work_t *work)
{
    struct pipeline_reply *reply = work->data;
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < reply->count; i++) {
        status = opd_tensor_copy(&reply->copies[i].to, &reply->copies[i].from, &reply->error);
    }
}

static void after_copying(uv_work_t *work, int status)
{
    struct pipeline_reply *reply = work->data;

    (void)status; /* it is only cancelled when its run ends */
    if (reply->run) {
        struct rpc_reply whole = {0};

        if (!reply->error.status) {
            whole = reply->whole;
            reply->whole = (struct rpc_reply){0};
        }
        reply->run->reply = NULL;
        reply->filled(reply->run, whole, &reply->error);
    }
    free_reply(reply);
}

void pipeline_reply_fill(struct pipeline_run *run, reply_filled *filled)
{
    struct pipeline_reply *reply = run->reply;

    reply->filled = filled;
    reply->work.data = reply;
    if (reply->bytes > MOST_ON_LOOP) {
        (void)uv_queue_work(run->api->loop, &reply->work, copy_tensors, after_copying);
    } else {
        copy_tensors(&reply->work);
        after_copying(&reply->work, 0);
    }
}

void pipeline_reply_drop(struct pipeline_run *run)
{
    struct pipeline_reply *reply = run->reply;

    if (reply && reply->filled) {
        reply->run = NULL;
        (void)uv_cancel((uv_req_t *)&reply->work);
    } else if (reply) {
        free_reply(reply);
    }
}
