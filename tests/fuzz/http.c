/* The body of an HTTP inference request, translated to a native message. Its JSON ends at the first
 * NUL, after which come the binary tensors. */
#include <stdlib.h>
#include <string.h>

#include "daemon/server/frontends/http/inference_body.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/inference.h"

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
        fuzz_translate(inference);
    }
    inference_free(inference);
    free(body);
    return 0;
}
