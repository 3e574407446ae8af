/* The body of an HTTP inference request, translated to a native message. Its JSON ends at the first
 * NUL, after which come the binary tensors. */
#include <stdlib.h>
#include <string.h>

#include "daemon/server/frontends/http/inference_body.h"
#include "tests/fuzz/fuzz.h"

enum {
    MOST_BYTES = 1 << 20
};

/* Returns the size that the message needs, or 0. */
static size_t translate(const struct inference *inference, char *message, size_t capacity)
{
    struct pack pack;
    opd_error error;

    pack_init_fixed(&pack, message, capacity);
    pack_map(&pack, NULL);
    pack_int(&pack, "v", PROTOCOL_VERSION);
    pack_string(&pack, "method", "infer");
    pack_string(&pack, "model", "net");
    return fuzz_check(inference_pack(inference, &pack, &error), &error) ? 0 : pack.size;
}

static void pass_on(const struct inference *inference)
{
    size_t size = translate(inference, NULL, 0);
    struct request request;
    opd_error error;

    if (size == 0 || size > MOST_BYTES) {
        return;
    }
    char *message = malloc(size);
    REQUIRE(message);
    size_t written = translate(inference, message, size);
    REQUIRE(written == 0 || written == size);
    if (written > 0) {
        (void)fuzz_check(request_parse(&request, message, size, MOST_BYTES, &error), &error);
        request_fini(&request);
    }
    free(message);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct inference *inference = inference_new();
    size_t json_size = strnlen((const char *)data, size);
    size_t body_size = size - (json_size < size);
    char *body = fuzz_copy(data, body_size);
    opd_error error;

    REQUIRE(inference);
    memcpy(body + json_size, data + size - (body_size - json_size), body_size - json_size);
    inference->body = (struct byte_span){body, body_size};
    inference->json_size = json_size;
    inference->batches = true;
    if (!fuzz_check(inference_decode(inference, &error), &error)) {
        pass_on(inference);
    }
    inference_free(inference);
    free(body);
    return 0;
}
