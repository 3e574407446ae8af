/* A message from Frigate: its header, a NUL, and its payload. Any frame that is accepted makes a
 * well-formed native request, whatever the model's layout. */
#include <stdlib.h>
#include <string.h>

#include "daemon/server/frontends/zmq/frigate.h"
#include "tests/fuzz/fuzz.h"

static void pack_request(const struct frigate_header *header, struct byte_span payload,
                         const struct interface *interface, struct pack *pack)
{
    pack_map(pack, NULL);
    pack_int(pack, "v", PROTOCOL_VERSION);
    pack_string(pack, "method", "detect");
    pack_string(pack, "model", "net");
    frigate_pack_request(header, payload, interface, pack);
}

static void translate(const struct frigate_header *header, struct byte_span payload,
                      enum axes layout, opd_dtype dtype)
{
    struct preprocess preprocess = {.layout = layout};
    struct port port = {.name = "x", .dtype = dtype, .rank = PORT_FREE};
    struct interface interface = {&port, 1, .task_preprocess = layout ? &preprocess : NULL};
    struct request request;
    struct pack pack;
    opd_error error;

    pack_init_fixed(&pack, NULL, 0);
    pack_request(header, payload, &interface, &pack);
    char *message = malloc(pack.size);
    pack_init_fixed(&pack, message, pack.size);
    pack_request(header, payload, &interface, &pack);
    REQUIRE(!pack.failed);
    REQUIRE(request_parse(&request, message, pack.size, SIZE_MAX, &error) == OPD_OK);
    request_fini(&request);
    free(message);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct byte_span text = {(const char *)data, strnlen((const char *)data, size)};
    size_t start = text.size + (text.size < size);
    struct byte_span payload = {text.data + start, size - start};
    struct frigate_header header;
    opd_error error;

    if (fuzz_check(frigate_read_header(text, payload.size, &header, &error), &error)) {
        return 0;
    }
    REQUIRE(header.kind == FRIGATE_FRAME || header.model[0]);
    for (enum axes layout = AXES_NONE; header.kind == FRIGATE_FRAME && layout <= AXES_NHW;
         layout++) {
        translate(&header, payload, layout, OPD_UINT8);
        translate(&header, payload, layout, OPD_FLOAT32);
    }
    return 0;
}
