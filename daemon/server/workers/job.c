#include "daemon/server/workers/job.h"

#include "daemon/base/clock.h"
#include "daemon/base/size.h"
#include "daemon/server/server.h"
#include "proto/channel.h"
#include "proto/unpack.h"

enum {
    JOB_ROOM = 4 << 20,   /* shared among a job's replies, on top of what their inputs suggest */
    ENVELOPE_ROOM = 4096, /* a reply's bytes beside its tensors, which vary from run to run */
    MAX_RESIZES = 3,
    LEEWAY = 4, /* the most that a guess multiplies the inputs, or the largest reply so far, by */
};

/* No true count of one job comes near this, which keeps false ones from overflowing the sums. */
static const int64_t most_count = (int64_t)1 << 36;

/* One call's part of a worker's answer. */
enum {
    STATUS,
    REPLY_SIZE,
    SAMPLES,
    CONVERSIONS,
    CONVERSION_BYTES,
    ITEM_FIELDS
};

/* Untouched pages are free, whereas too little room costs a second run. But room counts against the
 * budget, so a whole batch gets a quarter of what is `left` on a mere hunch, and the ratio that one
 * tiny input has set is believed only as far as replies have borne it out. */
static size_t guess_reply(const struct call *call, size_t batch, size_t left)
{
    const struct lane *lane = call->lane;
    size_t input_bytes = request_has_data(&call->request) ? call->input_bytes : 0;
    size_t hunch = size_min(LEEWAY * input_bytes, left / 4 / batch);
    double scaled = 1.25 * lane->reply_ratio * (double)input_bytes;
    size_t most = LEEWAY * lane->largest_reply;

    return hunch + (scaled < (double)most ? (size_t)scaled : most) + JOB_ROOM / batch;
}

static bool reserve_reply(struct call *call, size_t batch)
{
    struct server *server = call->server;
    size_t limit = server->config->max_message_bytes;
    size_t left = budget_for_reply(server, &call->caller->holdings);
    size_t least = size_min(call->reply_needs + CHANNEL_MIN_REPLY_CAPACITY, limit);

    /* A guess leaves most of the budget to others. The smallest reply may overdraw it: otherwise a
     * budget full of requests could never drain. */
    if (call->reply_needs > 0 && slot_cost(call->reply_needs) > left) {
        return false;
    }
    size_t wanted = size_min(size_min(guess_reply(call, batch, left), limit), left / 4);
    call->reply_capacity = size_max(wanted, least);
    call->reply_slot = slot_new(&server->replies, call->reply_capacity);
    slot_charge(call->reply_slot, &call->caller->holdings.replies);
    return call->reply_slot != NULL;
}

bool job_take(struct job *job, struct server *server, unsigned worker, uint64_t idle)
{
    struct ticket *tickets[CONFIG_MAX_BATCH];
    int64_t now_ns = clock_ns();
    opd_error error;

    while (job->count == 0) {
        size_t count =
            batcher_take(&server->batcher, now_ns, worker, idle, tickets, COUNT_OF(tickets));

        if (count == 0) {
            return false;
        }
        for (size_t i = 0; i < count; i++) {
            struct call *call = call_of(tickets[i]);

            if (call_expire(call, now_ns)) {
                continue;
            }
            if (!reserve_reply(call, count)) {
                (void)budget_refusal(server, &call->caller->holdings, call->reply_needs,
                                     budget_for_reply(server, NULL), &error);
                call_fail(call, &error);
                continue;
            }
            call->queue_us = (now_ns - call->ticket.arrived_ns) / 1000;
            job->lane = call->lane;
            job->worker = worker;
            tickets[job->count] = &call->ticket;
            job->calls[job->count++] = call;
        }
    }
    job->bill = queue_open_bill(&job->lane->queue, tickets, job->count, now_ns);
    return true;
}

size_t job_batches(const struct job *job)
{
    size_t batch = job->lane->queue.max_batch;

    return size_min(((size_t)job->bill.work.samples + batch - 1) / batch,
                    size_min(job->count, BATCHER_DEVICE_BATCHES));
}

void job_pack(const struct job *job, struct pack *pack)
{
    const struct server *server = job->calls[0]->server;

    pack_int(pack, "model", job->lane->model_id);
    pack_int(pack, "max_batch", (int64_t)job->lane->queue.max_batch);
    pack_array(pack, "items");
    for (size_t i = 0; i < job->count; i++) {
        const struct call *call = job->calls[i];
        int64_t item[] = {
            call->message - server->requests.base,
            (int64_t)call->size,
            (int64_t)call->reply_slot->offset,
            (int64_t)call->reply_capacity,
            call->queue_us,
        };

        pack_ints(pack, NULL, COUNT_OF(item), item);
    }
    pack_end(pack);
}

/* Takes a call back from its worker. False if nobody awaits it any more, and it is gone. */
static bool reclaim(struct call *call)
{
    slot_free(call->reply_slot);
    call->reply_slot = NULL;
    if (call->caller) {
        return true;
    }
    call_free(call);
    return false;
}

static void try_alone(struct call *call)
{
    call->crashes++;
    call->ticket.alone = true;
    queue_add(&call->lane->queue, &call->ticket);
}

static void resize(struct call *call, size_t needs)
{
    size_t limit = call->server->config->max_message_bytes;
    opd_error error;

    if (needs > limit) {
        opd_error_set(&error, OPD_TOO_LARGE,
                      "the reply would have %zu bytes; the limit is %zu (--max-message-bytes)",
                      needs, limit);
        call_fail(call, &error);
    } else if (call->resizes++ == MAX_RESIZES) {
        opd_error_set(&error, OPD_INTERNAL, "the reply grew each time that the request ran");
        call_fail(call, &error);
    } else {
        call->reply_needs = needs;
        queue_add(&call->lane->queue, &call->ticket);
    }
}

static void remember_size(const struct call *call, size_t size)
{
    bool typical = call->request.method == METHOD_INFER && !call->request.profile;

    if (typical && size > ENVELOPE_ROOM && size <= call->server->config->max_message_bytes) {
        double ratio = (double)size / (double)size_max(call->input_bytes, 1);

        call->lane->reply_ratio = ratio > call->lane->reply_ratio ? ratio : call->lane->reply_ratio;
        call->lane->largest_reply = size_max(call->lane->largest_reply, size);
    }
}

/* Workers may differ in their plugins. True if the call waits for one that may have its operator.
 */
static bool pass_on(struct call *call, unsigned worker, opd_status status)
{
    if (call->request.method != METHOD_RUN_OP ||
        (status != OPD_NOT_FOUND && status != OPD_UNSUPPORTED)) {
        return false;
    }
    call->ticket.barred |= supervisor_twins(&call->server->supervisor, worker);
    if (!queue_has_taker(&call->lane->queue, &call->ticket)) {
        return false;
    }
    if (reclaim(call)) {
        queue_add(&call->lane->queue, &call->ticket);
    }
    return true;
}

static void finish_call(struct call *call, unsigned worker, const int64_t *item)
{
    struct counters *counters = call->lane->counters;
    size_t size = (size_t)item[REPLY_SIZE];
    struct slot *slot = call->reply_slot;

    if (item[STATUS] == OPD_WORKER_CRASHED && call->crashes == 0) {
        if (reclaim(call)) {
            try_alone(call);
        }
        return;
    }
    remember_size(call, size);
    if (size > call->reply_capacity) {
        if (reclaim(call)) {
            resize(call, size);
        }
        return;
    }
    if (pass_on(call, worker, (opd_status)item[STATUS])) {
        return;
    }
    if (request_has_data(&call->request)) {
        counters->samples += item[SAMPLES];
        counters->conversions += item[CONVERSIONS];
        counters->conversion_bytes += item[CONVERSION_BYTES];
        histogram_add(&counters->queue, call->queue_us);
    }
    call->reply_slot = NULL;
    slot_shrink(slot, size);
    call_answer(call, (opd_status)item[STATUS],
                (struct reply){.data = slot->data, .size = size, .slot = slot});
}

static bool read_count(const msgpack_object *object, int64_t most, int64_t *value)
{
    if (!unpack_int(object, value) || *value < 0) {
        return false;
    }
    *value = *value < most ? *value : most;
    return true;
}

static bool read_item(const msgpack_object *object, int64_t *item)
{
    if (object->type != MSGPACK_OBJECT_ARRAY || object->via.array.size != ITEM_FIELDS) {
        return false;
    }
    for (int field = 0; field < ITEM_FIELDS; field++) {
        int64_t most = field == REPLY_SIZE ? INT64_MAX : most_count;

        if (!read_count(&object->via.array.ptr[field], most, &item[field])) {
            return false;
        }
    }
    return item[STATUS] <= OPD_INTERNAL && item[REPLY_SIZE] > 0;
}

bool job_finish(struct job *job, const msgpack_object *answer)
{
    const msgpack_object *items = unpack_find(answer, "items");
    int64_t item[ITEM_FIELDS];
    int64_t took_us = (clock_ns() - job->bill.started_ns) / 1000;
    int64_t compute_us;
    int64_t runs;
    int64_t samples = 0;

    if (!items || items->type != MSGPACK_OBJECT_ARRAY || items->via.array.size != job->count ||
        !read_count(unpack_find(answer, "compute_us"), took_us, &compute_us) ||
        !read_count(unpack_find(answer, "runs"), most_count, &runs)) {
        return false;
    }
    for (size_t i = 0; i < job->count; i++) {
        if (!read_item(&items->via.array.ptr[i], item)) {
            return false;
        }
        samples += item[SAMPLES];
    }
    job->calls[0]->server->supervisor.slots[job->worker]->compute_us += compute_us;
    queue_close_bill(&job->lane->queue, &job->bill, clock_ns());
    if (request_has_data(&job->calls[0]->request)) {
        count_runs(job->lane->counters, runs, samples, compute_us);
        job->lane->counters->request_compute_us += compute_us * (int64_t)job->count;
    }
    for (size_t i = 0; i < job->count && read_item(&items->via.array.ptr[i], item); i++) {
        finish_call(job->calls[i], job->worker, item);
    }
    job->count = 0;
    return true;
}

void job_fail(struct job *job, const opd_error *error)
{
    for (size_t i = 0; i < job->count; i++) {
        if (reclaim(job->calls[i])) {
            call_fail(job->calls[i], error);
        }
    }
    job->count = 0;
}

void job_retry(struct job *job, const opd_error *verdict)
{
    for (size_t i = 0; i < job->count; i++) {
        struct call *call = job->calls[i];

        if (!reclaim(call)) {
            continue;
        }
        if (call->crashes > 0 && verdict) {
            call_fail(call, verdict);
        } else {
            try_alone(call);
        }
    }
    job->count = 0;
}
