#include "daemon/worker/job_message.h"

#include <stdlib.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"

enum {
    REQUEST_OFFSET,
    REQUEST_SIZE,
    REPLY_OFFSET,
    REPLY_CAPACITY,
    QUEUE_US,
    ITEM_FIELDS,
    KEEPS_PIXELS = ITEM_FIELDS /* only in a pipeline's item */
};

static bool is_inline(const msgpack_object *offset)
{
    return !offset || offset->type == MSGPACK_OBJECT_NIL;
}

/* Finds a payload in the shared memory, or allocates it. As there, pages cost nothing until they
 * are touched, and a kernel may read a little past the end. */
static opd_status place(const struct shared_range *shared, const msgpack_object *offset_field,
                        int64_t size, char **data, opd_error *error)
{
    int64_t offset;

    if (is_inline(offset_field)) {
        *data = aligned_alloc(OPD_ALIGNMENT, size_align((size_t)size + OPD_PADDING, OPD_ALIGNMENT));
        return *data ? OPD_OK : FAIL_NO_MEMORY(error);
    }
    if (!shared->data || !unpack_int(offset_field, &offset) || (uint64_t)offset > shared->size ||
        (uint64_t)size > shared->size - (size_t)offset) {
        return OPD_FAIL(error, OPD_INTERNAL, "a job's item lies outside the shared memory");
    }
    *data = shared->data + offset;
    return OPD_OK;
}

static opd_status place_reply(struct job_message *job, size_t index, const msgpack_object *offset,
                              const msgpack_object *capacity_field, opd_error *error)
{
    int64_t capacity;
    char *data = NULL;

    if (!unpack_int(capacity_field, &capacity) || capacity < LINK_MIN_REPLY_CAPACITY) {
        return OPD_FAIL(error, OPD_INTERNAL, "a job's item has too little space for its reply");
    }
    if (place(&job->shared->replies, offset, capacity, &data, error)) {
        return error->status;
    }
    free(job->inlined[index].reply);
    job->inlined[index].reply = is_inline(offset) ? data : NULL;
    job->job.items[index].reply = data;
    job->job.items[index].reply_capacity = (size_t)capacity;
    return OPD_OK;
}

static opd_status read_item(struct job_message *job, size_t index, const msgpack_object *entry,
                            opd_error *error)
{
    struct job_item *item = &job->job.items[index];
    struct inline_payloads *inlined = &job->inlined[index];
    const msgpack_object *fields =
        unpack_item(entry, ITEM_FIELDS - 1) ? entry->via.array.ptr : NULL;
    char *request = NULL;
    int64_t size;

    if (!fields || !unpack_int(&fields[REQUEST_SIZE], &size) || size <= 0 ||
        !unpack_int(&fields[QUEUE_US], &item->queue_us)) {
        return OPD_FAIL(error, OPD_INTERNAL, "a job's item is malformed");
    }
    opd_status status =
        place(&job->shared->requests, &fields[REQUEST_OFFSET], size, &request, error);
    if (is_inline(&fields[REQUEST_OFFSET])) {
        inlined->request = request;
        inlined->request_due = (size_t)size;
        job->incomplete++;
    }
    if (unpack_bool(unpack_item(entry, KEEPS_PIXELS), &item->keeps_pixels)) {
        item->memories = job->memories;
    }
    item->message = request;
    item->message_size = (size_t)size;
    return status ? status
                  : place_reply(job, index, &fields[REPLY_OFFSET], &fields[REPLY_CAPACITY], error);
}

void job_message_init(struct job_message *job, const struct link_message *message,
                      const struct shared_ranges *shared)
{
    const msgpack_object *items = message_field(message, "items");
    size_t count = items && items->type == MSGPACK_OBJECT_ARRAY ? items->via.array.size : 0;

    job->shared = shared;
    job->memories[REFERENCE_REQUESTS] =
        (struct bytes){(const uint8_t *)shared->requests.data, shared->requests.size};
    job->memories[REFERENCE_REPLIES] =
        (struct bytes){(const uint8_t *)shared->replies.data, shared->replies.size};
    (void)unpack_int(message_field(message, "max_batch"), &job->job.max_batch);
    (void)unpack_int(message_field(message, "progress_ns"), &job->job.progress_ns);
    (void)unpack_bool(message_field(message, "beside"), &job->beside);
    (void)unpack_int(message_field(message, "max_run_ms"), &job->job.max_run_ms);
    (void)unpack_int(message_field(message, "tunings"), &job->job.tunings);
    if (count == 0 || count > LINK_MAX_JOB_ITEMS) {
        opd_error_set(&job->failure, OPD_INTERNAL, "a job must have 1 to %d items",
                      LINK_MAX_JOB_ITEMS);
        return;
    }
    job->job.items = calloc(count, sizeof *job->job.items);
    job->inlined = calloc(count, sizeof *job->inlined);
    if (!job->job.items || !job->inlined) {
        (void)FAIL_NO_MEMORY(&job->failure);
        return;
    }
    job->job.item_count = count;
    /* It goes on after a failure, since the answer must wait for all inline requests. */
    for (size_t i = 0; i < count; i++) {
        (void)read_item(job, i, &items->via.array.ptr[i], &job->failure);
    }
}

void job_message_fini(struct job_message *job)
{
    for (size_t i = 0; i < job->job.item_count; i++) {
        free(job->inlined[i].request);
        free(job->inlined[i].reply);
    }
    free(job->inlined);
    free(job->job.items);
}

opd_status job_message_take_data(struct job_message *job, const struct link_message *data,
                                 opd_error *error)
{
    size_t index = (size_t)message_count(data, "item");

    if (index >= job->job.item_count) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "bytes came for an item that the job lacks");
    }
    struct inline_payloads *inlined = &job->inlined[index];
    if (message_read_data(data, inlined->request, inlined->request_due, &inlined->request_filled,
                          error)) {
        return error->status;
    }
    job->incomplete -= inlined->request_filled == inlined->request_due;
    return OPD_OK;
}

opd_status job_message_take_space(struct job_message *job, size_t item,
                                  const struct link_message *reserved, opd_error *error)
{
    if (unpack_failure(&reserved->unpacked.data, error)) {
        return error->status;
    }
    return place_reply(job, item, message_field(reserved, "offset"),
                       message_field(reserved, "capacity"), error);
}

void job_message_pack_results(const struct job_message *job, struct pack *answer)
{
    pack_int(answer, "compute_us", job->job.compute_us);
    pack_int(answer, "runs", job->job.runs);
    pack_int(answer, "private_bytes", (int64_t)job->job.model_bytes.own);
    pack_int(answer, "shared_bytes", (int64_t)job->job.model_bytes.shared);
    if (job->job.lacked_memory) {
        pack_bool(answer, "lacked_memory", true);
    }
    pack_array(answer, "items");
    for (size_t i = 0; i < job->job.item_count; i++) {
        const struct job_item *item = &job->job.items[i];
        int64_t numbers[] = {item->status, (int64_t)item->reply_size, item->served_samples,
                             (int64_t)item->conversions,
                             (int64_t)size_min(item->conversion_bytes, INT64_MAX)};

        pack_ints(answer, NULL, COUNT_OF(numbers), numbers);
    }
    pack_end(answer);
}
