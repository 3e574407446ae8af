/* Bytes from the other end of a link: as a stream of frames, and as each message that they could
 * be. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/link/manifest.h"
#include "daemon/link/pair.h"
#include "daemon/worker/job_message.h"
#include "proto/messages/request_check.h"
#include "tests/fuzz/fuzz.h"

enum {
    SHARED_BYTES = 2 * LINK_MIN_REPLY_CAPACITY,
    MOST_TOUCHED = 1 << 20,
    MOST_STREAMED = 64 << 10, /* fits into a socket */
};

/* The sanitizer sees a payload that reaches beyond its memory. */
static void touch_payloads(const struct job_message *job)
{
    for (size_t i = 0; !job->failure.status && i < job->job.item_count; i++) {
        const struct job_item *item = &job->job.items[i];

        ((char *)item->message)[item->message_size - 1] = 1;
        item->reply[item->reply_capacity - 1] = 1;
    }
}

/* The sanitizer takes a vast allocation for a fault, though it costs nothing until it is touched.
 */
static bool has_large_number(const msgpack_object *array)
{
    for (uint32_t i = 0; array && array->type == MSGPACK_OBJECT_ARRAY && i < array->via.array.size;
         i++) {
        const msgpack_object *row = &array->via.array.ptr[i];

        for (uint32_t j = 1; row->type == MSGPACK_OBJECT_ARRAY && j < row->via.array.size; j += 2) {
            const msgpack_object *size = &row->via.array.ptr[j];

            if (size[-1].type == MSGPACK_OBJECT_NIL &&
                size->type == MSGPACK_OBJECT_POSITIVE_INTEGER && size->via.u64 > MOST_TOUCHED) {
                return true;
            }
        }
    }
    return false;
}

static void as_job(const struct link_message *message)
{
    static char requests[SHARED_BYTES];
    static char replies[SHARED_BYTES];
    static const struct shared_ranges shared = {{requests, SHARED_BYTES}, {replies, SHARED_BYTES}};
    struct job_message job = {0};
    opd_error error;

    if (has_large_number(message_field(message, "items"))) {
        return;
    }
    job_message_init(&job, message, &shared);
    while (!job_message_take_data(&job, message, &error)) {
    }
    if (job.job.item_count > 0 && message_count(message, "capacity") <= MOST_TOUCHED) {
        (void)job_message_take_space(&job, 0, message, &error);
    }
    touch_payloads(&job);
    job_message_fini(&job);
}

static void as_data(const struct link_message *message)
{
    char space[20];
    size_t filled = 0;
    opd_error error;

    while (!message_read_data(message, space, sizeof space, &filled, &error)) {
        REQUIRE(filled <= sizeof space);
    }
}

/* opd describes the model from it, and checks requests against it. */
static void as_load_answer(const struct link_message *answer)
{
    const msgpack_object *message = message_field(answer, "request");
    struct interface interface;
    struct request request;
    struct pack pack;
    opd_error error;

    if (interface_unpack(&interface, message_field(answer, "interface"), answer->unpacked.zone,
                         &error)) {
        return;
    }
    message_begin(&pack, NULL, 0);
    interface_pack(&interface, &pack);
    pack_end(&pack);
    pack_fini(&pack);
    if (message && message->type == MSGPACK_OBJECT_BIN) {
        if (!request_parse(&request, message->via.bin.ptr, message->via.bin.size, 1 << 16,
                           &error) &&
            request.method == METHOD_INFER && !interface_check(&interface, &request, &error)) {
            (void)request_samples(&request);
            (void)(interface.batchable && requests_merge(&request, &request));
        }
        request_fini(&request);
    }
}

static void as_offer(const struct link_message *offer)
{
    struct manifest manifest;
    opd_error error;

    if (!manifest_unpack(&manifest, offer, &error)) {
        for (size_t i = 0; i < manifest.count; i++) {
            REQUIRE(!strchr(manifest.files[i].name, '/') && manifest.files[i].name[0] != '.');
        }
    }
    manifest_fini(&manifest);
}

static opd_status on_message(void *context, const struct link_message *message, opd_error *error)
{
    (void)context;
    (void)message_check_greeting(message, "it", "we", error);
    (void)unpack_failure(&message->unpacked.data, error);
    as_job(message);
    as_data(message);
    as_load_answer(message);
    as_offer(message);
    return OPD_OK;
}

static void on_lost(void *lost, enum pair_stage stage, const opd_error *error)
{
    (void)stage;
    REQUIRE(error->status != OPD_OK);
    *(bool *)lost = true;
}

static void as_stream(const uint8_t *data, size_t size)
{
    static const struct pair_events events = {.message = on_message, .lost = on_lost};
    static const char greeting[8] = {0, 'S', 'P', 0, 0, 0x10, 0, 0};
    uv_loop_t *loop = uv_default_loop();
    bool lost = false;
    struct pair *pair = pair_new(loop, NULL, &events, &lost);
    int ends[2];

    REQUIRE(pair && socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    REQUIRE(write(ends[1], greeting, sizeof greeting) > 0 && write(ends[1], data, size) >= 0);
    REQUIRE(shutdown(ends[1], SHUT_WR) == 0);
    pair_adopt(pair, ends[0]);
    (void)uv_run(loop, UV_RUN_DEFAULT);
    REQUIRE(lost);
    pair_close(pair);
    (void)uv_run(loop, UV_RUN_DEFAULT);
    (void)close(ends[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct link_message message;
    opd_error error;

    if (!message_parse(&message, data, size, &error)) {
        (void)on_message(NULL, &message, &error);
    } else if (size <= MOST_STREAMED) {
        as_stream(data, size);
    }
    message_fini(&message);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed)
{
    return seed % 2 ? fuzz_mutate_message(data, size, capacity, seed)
                    : LLVMFuzzerMutate(data, size, capacity);
}
