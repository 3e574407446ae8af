/* A message from the other end of a remote link, as each thing that it could be. */
#include <string.h>

#include "daemon/remote/cargo.h"
#include "daemon/remote/parcel.h"
#include "daemon/remote/trunk.h"
#include "proto/fit.h"
#include "tests/fuzz/fuzz.h"

enum {
    ROOM = 100,
    GAP = 20,
    MEMORY = 2 * (ROOM + GAP),
};

static struct letter *make_job(void)
{
    struct pack pack;
    opd_error error;

    message_begin(&pack, "job");
    pack_array(&pack, "items");
    pack_ints(&pack, NULL, ITEM_PLACES, (int64_t[]){0, 1, 0, ROOM});
    pack_ints(&pack, NULL, ITEM_PLACES, (int64_t[]){0, 1, ROOM + GAP, ROOM});
    pack_end(&pack);
    pack_end(&pack);

    struct letter *job = letter_from_pack(&pack);
    REQUIRE(!letter_parse(job, &error));
    return job;
}

/* Replies stay in their rooms, whatever their sizes are said to be. */
static void as_job_answer(const struct letter *answer)
{
    static const char untouched[GAP];
    struct letter *chunk = letter_new(FRAME_CARGO, 7);
    struct letter *job = make_job();
    char memory[MEMORY] = {0};
    struct cargo cargo;
    opd_error error;

    REQUIRE(chunk);
    memset(chunk->body, 1, chunk->size);
    if (!cargo_of_replies(&cargo, job, answer, (struct span){memory, MEMORY}, &error)) {
        while (cargo.left > 0) {
            chunk->size -= cargo_write(&cargo, chunk, &error) != OPD_OK;
        }
    }
    REQUIRE(!memcmp(memory + ROOM, untouched, GAP) &&
            !memcmp(memory + MEMORY - GAP, untouched, GAP));
    cargo_fini(&cargo);
    letter_free(job);
    letter_free(chunk);
}

static void as_job(const struct letter *job)
{
    char memory[MEMORY] = {0};
    struct cargo cargo;
    opd_error error;

    if (!cargo_of_requests(&cargo, job, (struct span){memory, MEMORY}, &error)) {
        while (cargo.left > 0) {
            letter_free(cargo_read(&cargo));
        }
    }
    cargo_fini(&cargo);
}

/* opd describes the model from it, and checks requests against it. */
static void as_load_answer(const struct letter *answer)
{
    const msgpack_object *message = letter_field(answer, "request");
    struct interface interface;
    struct request request;
    struct pack pack;
    opd_error error;

    if (interface_unpack(&interface, letter_field(answer, "interface"), answer->unpacked.zone,
                         &error)) {
        return;
    }
    message_begin(&pack, NULL);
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

static void as_offer(const struct letter *offer)
{
    struct parcel parcel;
    opd_error error;

    if (!parcel_unpack(&parcel, offer, &error)) {
        for (size_t i = 0; i < parcel.count; i++) {
            REQUIRE(!strchr(parcel.files[i].name, '/') && parcel.files[i].name[0] != '.');
        }
    }
    parcel_fini(&parcel);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct letter *letter = letter_from_bytes(data, size);
    opd_error error;

    if (!letter_parse(letter, &error)) {
        (void)trunk_check_greeting(letter, "it", "we", &error);
        (void)letter_failure(letter, &error);
        as_job_answer(letter);
        as_job(letter);
        as_load_answer(letter);
        as_offer(letter);
    }
    letter_free(letter);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed)
{
    return seed % 2 ? fuzz_mutate_message(data, size, capacity, seed)
                    : LLVMFuzzerMutate(data, size, capacity);
}
