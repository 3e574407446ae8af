#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "proto/msgpack/pack.h"
#include "proto/msgpack/unpack.h"

enum {
    MANY_ITEMS = 1 << 20
};

static const msgpack_object *read_back(msgpack_unpacked *unpacked, const struct pack *pack)
{
    assert_false(pack->failed);
    assert_int_equal(unpack_message(unpacked, pack->data, pack->size, MANY_ITEMS, NULL), OPD_OK);
    return &unpacked->data;
}

static void integers_are_as_msgpack_writes_them(void **state)
{
    (void)state;
    for (int shift = 0; shift < 64; shift++) {
        for (int variant = 0; variant < 6; variant++) {
            uint64_t magnitude = ((uint64_t)1 << shift) + variant / 2 - 1;
            int64_t value = (int64_t)(variant % 2 ? -magnitude : magnitude);
            msgpack_sbuffer expected;
            msgpack_packer packer;
            struct pack pack;

            msgpack_sbuffer_init(&expected);
            msgpack_packer_init(&packer, &expected, msgpack_sbuffer_write);
            assert_int_equal(msgpack_pack_int64(&packer, value), 0);
            pack_init(&pack);
            pack_int(&pack, NULL, value);
            assert_int_equal(pack.size, expected.size);
            assert_memory_equal(pack.data, expected.data, expected.size);
            pack_fini(&pack);
            msgpack_sbuffer_destroy(&expected);
        }
    }
}

static void bad_utf8_is_replaced(void **state)
{
    msgpack_unpacked unpacked;
    struct pack pack;

    (void)state;
    pack_init(&pack);
    pack_map(&pack, NULL);
    pack_string(&pack, "k\xff", "\x80 caf\xc3\xa9 \xed\xa0\x80 \xc3");
    pack_end(&pack);
    assert_true(unpack_equals(unpack_find(read_back(&unpacked, &pack), "k\uFFFD"),
                              "\uFFFD caf\u00e9 \uFFFD\uFFFD\uFFFD \uFFFD"));
    msgpack_unpacked_destroy(&unpacked);
    pack_fini(&pack);
}

static void pack_random(struct pack *pack, const char *key, unsigned *seed)
{
    static const size_t sizes[] = {0, 1, 15, 16, 31, 32, 255, 256, 65535, 65536};
    static const int64_t integers[256] = {1, -200, INT64_MAX};
    static char text[65537];
    size_t size = sizes[rand_r(seed) % 10];
    int kind = pack->depth == 0 ? 0 : rand_r(seed) % 8;

    if (kind < 2 && pack->depth < 4) {
        (kind == 0 ? pack_map : pack_array)(pack, key);
        for (int count = rand_r(seed) % 6; count > 0; count--) {
            pack_random(pack, kind == 0 ? "key" : NULL, seed);
        }
        pack_end(pack);
    } else if (kind < 3) {
        pack_patch(pack, pack_placeholder(pack, key), size);
    } else if (kind == 3) {
        char *data = pack_bin(pack, key, size);
        if (data) {
            memset(data, 7, size);
        }
    } else if (kind == 4) {
        memset(text, 'a', size);
        text[size] = '\0';
        pack_string(pack, key, text);
    } else if (kind == 5) {
        pack_ints(pack, key, size % 257, integers);
    } else if (kind == 6) {
        pack_double(pack, key, 0.5);
    } else {
        pack_bool(pack, key, size > 20);
    }
}

static void fixed_memory_gives_the_same_message_or_its_size(void **state)
{
    (void)state;
    for (unsigned round = 0; round < 300; round++) {
        msgpack_unpacked unpacked;
        unsigned seed = round;
        struct pack grown;

        pack_init(&grown);
        pack_random(&grown, NULL, &seed);
        (void)read_back(&unpacked, &grown);
        msgpack_unpacked_destroy(&unpacked);

        size_t capacities[] = {grown.size, grown.size - 1, 1 + rand_r(&seed) % (grown.size - 1)};
        for (size_t i = 0; i < 3; i++) {
            char *memory = test_malloc(capacities[i]);
            struct pack fixed;

            seed = round;
            pack_init_fixed(&fixed, memory, capacities[i]);
            pack_random(&fixed, NULL, &seed);
            assert_int_equal(fixed.size, grown.size);
            assert_int_equal(fixed.failed, i > 0);
            assert_true(fixed.failed || memcmp(memory, grown.data, grown.size) == 0);
            test_free(memory);
        }
        pack_fini(&grown);
    }
}

static void a_dense_tensor_reads_back(void **state)
{
    const int64_t strides[] = {3072, 1, 96, 3};
    msgpack_unpacked unpacked;
    struct pack pack;
    opd_tensor tensor;

    (void)state;
    assert_int_equal(opd_tensor_init(&tensor, NULL, OPD_INT16, 4, (int64_t[]){10, 3, 32, 32},
                                     OPD_CHANNELS_LAST, NULL),
                     OPD_OK);
    pack_init(&pack);
    void *data = pack_dense_tensor(&pack, NULL, &tensor);
    assert_int_equal(
        unpack_tensor(read_back(&unpacked, &pack), TENSOR_IN_REPLY, SIZE_MAX, &tensor, NULL),
        OPD_OK);
    assert_ptr_equal(tensor.data, data);
    assert_int_equal(tensor.format, OPD_CHANNELS_LAST);
    assert_memory_equal(tensor.strides, strides, sizeof strides);
    msgpack_unpacked_destroy(&unpacked);
    pack_fini(&pack);
}

static opd_status try_unpack(const void *message, size_t size, size_t max_items)
{
    msgpack_unpacked unpacked;
    opd_status status = unpack_message(&unpacked, message, size, max_items, NULL);

    msgpack_unpacked_destroy(&unpacked);
    return status;
}

/* Covers every marker, and every length at which its value could end. */
static void the_scan_agrees_with_msgpack(void **state)
{
    (void)state;
    for (int marker = 0; marker < 256; marker++) {
        for (size_t length_at = 3; length_at < 7; length_at++) {
            char message[48] = {'\x81', 0, (char)marker};

            message[length_at] = 2;
            /* msgpack-c would allocate for a huge count. */
            bool huge = (marker == 0xdd || marker == 0xdf) && length_at < 5;
            for (size_t size = 1; size <= sizeof message; size++) {
                msgpack_unpacked unpacked;
                size_t offset = 0;

                msgpack_unpacked_init(&unpacked);
                bool whole = !huge &&
                             msgpack_unpack_next(&unpacked, message, size, &offset) ==
                                 MSGPACK_UNPACK_SUCCESS &&
                             offset == size;
                msgpack_unpacked_destroy(&unpacked);
                assert_int_equal(try_unpack(message, size, MANY_ITEMS),
                                 whole ? OPD_OK : OPD_INVALID_ARGUMENT);
            }
        }
    }
}

static void depth_and_items_are_limited(void **state)
{
    char nested[UNPACK_MAX_DEPTH + 3] = {'\x81'};

    (void)state;
    memset(nested + 2, '\x91', UNPACK_MAX_DEPTH);
    assert_int_equal(try_unpack(nested, sizeof nested, MANY_ITEMS), OPD_INVALID_ARGUMENT);
    nested[sizeof nested - 2] = 0;
    assert_int_equal(try_unpack(nested, sizeof nested - 1, UNPACK_MAX_DEPTH + 2), OPD_OK);
    assert_int_equal(try_unpack(nested, sizeof nested - 1, UNPACK_MAX_DEPTH + 1), OPD_TOO_LARGE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(integers_are_as_msgpack_writes_them),
        cmocka_unit_test(bad_utf8_is_replaced),
        cmocka_unit_test(fixed_memory_gives_the_same_message_or_its_size),
        cmocka_unit_test(a_dense_tensor_reads_back),
        cmocka_unit_test(the_scan_agrees_with_msgpack),
        cmocka_unit_test(depth_and_items_are_limited),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
