/* A client's bytes, as opd reads them. The input is taken as one message, and also as a stream on
 * each transport, which must give the same frames however it is cut. */
#include <stdlib.h>
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/server/frontends/native/framing.h"
#include "proto/messages/request_check.h"
#include "proto/msgpack/unpack.h"
#include "tests/fuzz/fuzz.h"

enum {
    MOST_TENSOR_BYTES = 1 << 16
};

static struct port ports[] = {
    {.name = "x",
     .dtype = OPD_FLOAT32,
     .rank = 4,
     .shape = {PORT_FREE, 3, PORT_FREE, PORT_FREE},
     .axis_names = {"N", NULL, "H", "W"}},
    {.name = "y", .dtype = OPD_FLOAT32, .rank = PORT_FREE},
};
static const struct interface interface = {.inputs = &ports[0],
                                           .input_count = 1,
                                           .outputs = &ports[1],
                                           .output_count = 1,
                                           .batchable = true};

/* Reads the first and the last byte that the tensor can reach, which ASan then judges. */
static void touch(const opd_tensor *tensor)
{
    const volatile char *data = tensor->data;
    int64_t size = (int64_t)opd_dtype_size(tensor->dtype);
    int64_t ends[2] = {0, 0};

    if (!data || opd_tensor_bytes(tensor) == 0) {
        return;
    }
    REQUIRE(opd_tensor_bytes(tensor) <= MOST_TENSOR_BYTES);
    for (int axis = 0; axis < tensor->rank; axis++) {
        ends[tensor->strides[axis] > 0] += (tensor->shape[axis] - 1) * tensor->strides[axis];
    }
    (void)data[ends[0] * size];
    (void)data[ends[1] * size + size - 1];
}

static void check_refusal(const opd_error *refusal)
{
    msgpack_unpacked unpacked;
    struct pack reply;
    opd_error error;

    pack_init(&reply);
    pack_failure(&reply, refusal);
    REQUIRE(!unpack_message(&unpacked, reply.data, reply.size, REQUEST_MAX_ITEMS, &error));
    msgpack_unpacked_destroy(&unpacked);
    pack_fini(&reply);
}

static void read_message(const uint8_t *data, size_t size)
{
    void *message = fuzz_copy(data, size);
    struct request request;
    opd_error error;

    opd_status status = request_parse(&request, message, size, MOST_TENSOR_BYTES, &error);
    for (size_t i = 0; !status && i < request.input_count; i++) {
        touch(&request.inputs[i].tensor);
    }
    if (!status && (request.method == METHOD_INFER || request.method == METHOD_EXPLAIN)) {
        status = interface_check(&interface, &request, &error);
        if (!status) {
            REQUIRE(request_samples(&request) >= 0);
            (void)requests_merge(&request, &request);
            (void)request_output_format(&request, 4);
        }
    }
    if (fuzz_check(status, &error)) {
        check_refusal(&error);
    }
    request_fini(&request);
    free(message);
}

/* Returns a sum over where the frames lie. A whole body is read only if the stream is not cut. */
static size_t read_stream(const uint8_t *data, size_t size, bool ipc, size_t step)
{
    char header[FRAMING_MAX_HEADER];
    struct framing framing;
    size_t sum = 0;

    framing_init(&framing, ipc);
    for (size_t at = 0; at < size && framing.state != FRAMING_BROKEN;) {
        at += framing_feed(&framing, (const char *)data + at, size_min(step, size - at));
        if (framing.state != FRAMING_BODY) {
            continue;
        }
        size_t length = framing_header(&framing, &framing.route, framing.left, header);
        REQUIRE(length <= at && memcmp(header, data + at - length, length) == 0);
        sum = 31 * sum + at;
        if (step == SIZE_MAX && framing.left <= size - at) {
            read_message(data + at, framing.left);
        }
        for (bool ended = false; !ended && (at < size || framing.left == 0);) {
            size_t piece = size_min(size_min(step, size - at), framing.left);

            ended = framing_advance(&framing, piece);
            at += piece;
        }
    }
    REQUIRE(framing.state != FRAMING_BROKEN || framing.fault);
    return 31 * sum + 2 * (size_t)framing.state + framing_is_partway(&framing);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    read_message(data, size);
    for (int ipc = 0; ipc < 2; ipc++) {
        REQUIRE(read_stream(data, size, ipc, SIZE_MAX) ==
                read_stream(data, size, ipc, 1 + size % 7));
    }
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed)
{
    return seed % 2 ? fuzz_mutate_message(data, size, capacity, seed)
                    : LLVMFuzzerMutate(data, size, capacity);
}
