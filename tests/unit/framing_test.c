#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/base/size.h"
#include "daemon/server/frontends/native/framing.h"

#define HANDSHAKE "\0SP\0\0\x30\0\0"

enum {
    FRAMES = 20
};

static void a_header_is_as_nng_writes_it(void **state)
{
    static const char expected[] = "\1\0\0\0\1\0\0\0\6\x80\0\0\7";
    const struct reply_address route = {{0x80, 0, 0, 7}, 4};
    char header[FRAMING_MAX_HEADER];
    struct framing framing;

    (void)state;
    for (int ipc = 0; ipc < 2; ipc++) {
        framing_init(&framing, ipc);
        assert_int_equal(framing_header(&framing, &route, ((size_t)1 << 32) + 2, header), 12 + ipc);
        assert_memory_equal(header, expected + !ipc, 12 + ipc);
    }
}

static void frames_survive_any_cutting(void **state)
{
    (void)state;
    for (unsigned round = 0; round < 300; round++) {
        char stream[FRAMES * (FRAMING_MAX_HEADER + 8)] = HANDSHAKE;
        size_t size = FRAMING_HANDSHAKE_SIZE;
        struct reply_address routes[FRAMES] = {0};
        size_t ends[FRAMES];
        struct framing framing;
        unsigned seed = round;

        framing_init(&framing, round % 2);
        for (size_t i = 0; i < FRAMES; i++) {
            size_t body = rand_r(&seed) % 5;

            routes[i].size = 4 * (1 + rand_r(&seed) % (FRAMING_MAX_ROUTE / 4));
            for (size_t at = 0; at < routes[i].size; at++) {
                routes[i].bytes[at] = rand_r(&seed) % (at % 4 ? 256 : 128);
            }
            routes[i].bytes[routes[i].size - 4] |= 0x80;
            size += framing_header(&framing, &routes[i], body, stream + size) + body;
            ends[i] = size;
        }
        for (size_t at = 0, frame = 0; frame < FRAMES;) {
            size_t piece = size_min(1 + rand_r(&seed) % 30, size - at);

            if (framing.state != FRAMING_BODY) {
                at += framing_feed(&framing, stream + at, piece);
                assert_int_not_equal(framing.state, FRAMING_BROKEN);
                assert_int_equal(framing_is_partway(&framing), at != FRAMING_HANDSHAKE_SIZE);
                continue;
            }
            piece = size_min(piece, framing.left);
            at += piece;
            if (framing_advance(&framing, piece)) {
                assert_int_equal(at, ends[frame]);
                assert_int_equal(framing.route.size, routes[frame].size);
                assert_memory_equal(framing.route.bytes, routes[frame].bytes, routes[frame].size);
                assert_false(framing_is_partway(&framing));
                frame++;
            }
        }
    }
}

static void a_broken_stream_says_why(void **state)
{
    static const struct {
        char bytes[100];
        const char *fault;
    } cases[] = {
        {"GET /", "greeting"},
        {"\0SP\0\0\x31\0\0", "greeting"},
        {HANDSHAKE "\2", "byte 01"},
        {HANDSHAKE "\1\0\0\0\0\0\0\0\3", "before its request id"},
        {HANDSHAKE "\1\0\0\0\0\0\0\0\7", "before its request id"},
        {HANDSHAKE "\1\0\0\0\0\0\0\1\0", "routing words"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct framing framing;

        framing_init(&framing, true);
        (void)framing_feed(&framing, cases[i].bytes, sizeof cases[i].bytes);
        assert_int_equal(framing.state, FRAMING_BROKEN);
        assert_non_null(strstr(framing.fault, cases[i].fault));
        assert_int_equal(framing_feed(&framing, HANDSHAKE, FRAMING_HANDSHAKE_SIZE), 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_header_is_as_nng_writes_it),
        cmocka_unit_test(frames_survive_any_cutting),
        cmocka_unit_test(a_broken_stream_says_why),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
