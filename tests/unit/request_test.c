#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "proto/messages/request_check.h"
#include "proto/msgpack/unpack.h"

#define LIST(...) ((const int64_t[]){__VA_ARGS__})

enum {
    LIMIT = 1 << 20
};

/* A uint8 tensor as a client would write it; NULL and 0 leave keys out. */
struct wire {
    int rank;
    const int64_t *shape;
    const int64_t *strides;
    const char *format;
    int64_t offset;
    size_t bytes;
};

struct message {
    struct pack pack;
    struct request request;
    opd_error error;
};

static void begin(struct message *message, const char *method)
{
    pack_init(&message->pack);
    pack_map(&message->pack, NULL);
    pack_int(&message->pack, "v", 1);
    pack_string(&message->pack, "method", method);
}

static void pack_wire(struct pack *pack, const char *key, const struct wire *wire)
{
    pack_map(pack, key);
    pack_string(pack, "dtype", "uint8");
    pack_ints(pack, "shape", wire->rank, wire->shape);
    pack_string(pack, "format", wire->format);
    if (wire->strides) {
        pack_ints(pack, "strides", wire->rank, wire->strides);
        pack_int(pack, "offset", wire->offset);
    }
    unsigned char *data = pack_bin(pack, "data", wire->bytes);
    for (size_t i = 0; i < wire->bytes; i++) {
        data[i] = (unsigned char)i;
    }
    pack_end(pack);
}

static opd_status parse(struct message *message)
{
    pack_end(&message->pack);
    return request_parse(&message->request, message->pack.data, message->pack.size, LIMIT,
                         &message->error);
}

static void finish(struct message *message)
{
    request_fini(&message->request);
    pack_fini(&message->pack);
}

/* Leaves the request's map open. The inputs are b and then a. */
static void begin_infer(struct message *message, const struct wire *a, const struct wire *b)
{
    begin(message, "infer");
    pack_string(&message->pack, "model", "net");
    pack_map(&message->pack, "inputs");
    if (b) {
        pack_wire(&message->pack, "b", b);
    }
    pack_wire(&message->pack, "a", a);
    pack_end(&message->pack);
}

static struct wire dense(int rank, const int64_t *shape, const char *format)
{
    return (struct wire){rank, shape, .format = format, .bytes = opd_shape_count(rank, shape)};
}

static bool lies_inside(const struct wire *wire)
{
    for (int64_t element = 0; element < opd_shape_count(wire->rank, wire->shape); element++) {
        int64_t address = wire->offset;
        int64_t rest = element;

        for (int axis = 0; axis < wire->rank; axis++) {
            address += rest % wire->shape[axis] * wire->strides[axis];
            rest /= wire->shape[axis];
        }
        if (address < 0 || address >= (int64_t)wire->bytes) {
            return false;
        }
    }
    return true;
}

static void a_view_is_taken_exactly_if_it_lies_inside_its_data(void **state)
{
    unsigned seed = 1;
    int taken = 0;

    (void)state;
    for (int round = 0; round < 10000; round++) {
        int64_t shape[5];
        int64_t strides[5];
        struct wire wire = {rand_r(&seed) % 6, shape, strides, .offset = rand_r(&seed) % 30 - 2};
        struct message message;

        wire.bytes = rand_r(&seed) % 60;
        for (int axis = 0; axis < wire.rank; axis++) {
            shape[axis] = rand_r(&seed) % 20 == 0 ? 0 : 1 + rand_r(&seed) % 3;
            strides[axis] = rand_r(&seed) % 17 - 8;
            if (shape[axis] == 1 && rand_r(&seed) % 2) {
                strides[axis] = rand_r(&seed) % 2 ? INT64_MAX : INT64_MIN;
            }
        }
        begin_infer(&message, &wire, NULL);
        bool inside = lies_inside(&wire);
        assert_int_equal(parse(&message), inside ? OPD_OK : OPD_INVALID_ARGUMENT);
        if (inside && opd_shape_count(wire.rank, shape) > 0) {
            const opd_tensor *tensor = &message.request.inputs[0].tensor;

            assert_int_equal(*(unsigned char *)tensor->data, wire.offset);
            for (int axis = 0; axis < wire.rank; axis++) {
                assert_true(shape[axis] == 1 ? llabs(tensor->strides[axis]) < 1000
                                             : tensor->strides[axis] == strides[axis]);
            }
            taken++;
        }
        finish(&message);
    }
    assert_in_range(taken, 2000, 8000);
}

static void formats_follow_the_rules(void **state)
{
    const struct {
        struct wire wire;
        opd_format input;
    } cases[] = {
        {dense(4, LIST(2, 3, 4, 5), NULL), OPD_CONTIGUOUS},
        {dense(4, LIST(2, 1, 4, 5), "channels_last"), OPD_CHANNELS_LAST},
        {dense(4, LIST(2, 3, 4, 5), "column_major"), OPD_COLUMN_MAJOR},
        {{4, LIST(2, 1, 4, 5), LIST(20, 1, 5, 1), .bytes = 40}, OPD_CHANNELS_LAST},
        {{4, LIST(2, 1, 4, 5), LIST(20, 20, 5, 1), .bytes = 40}, OPD_CONTIGUOUS},
        {{4, LIST(1, 3, 4, 5), LIST(-9, 1, 15, 3), "channels_last", 0, 60}, OPD_CHANNELS_LAST},
        {{4, LIST(1, 3, 2, 2), LIST(0, -1, 15, 3), NULL, 2, 60}, OPD_CHANNELS_LAST},
    };

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        bool last = cases[i].input == OPD_CHANNELS_LAST;
        struct message message;

        begin_infer(&message, &cases[i].wire, NULL);
        assert_int_equal(parse(&message), OPD_OK);
        assert_int_equal(message.request.inputs[0].tensor.format, cases[i].input);
        assert_int_equal(request_output_format(&message.request, 4),
                         last ? OPD_CHANNELS_LAST : OPD_CONTIGUOUS);
        assert_int_equal(request_output_format(&message.request, 3), OPD_CONTIGUOUS);
        message.request.format = OPD_CHANNELS_LAST_1D;
        assert_int_equal(request_output_format(&message.request, 3), OPD_CHANNELS_LAST_1D);
        assert_int_equal(request_output_format(&message.request, 4), OPD_CONTIGUOUS);
        finish(&message);
    }
}

static void a_broadcast_may_reach_the_limit_and_not_pass_it(void **state)
{
    (void)state;
    for (int over = 0; over < 2; over++) {
        struct message message;

        begin_infer(&message, &(struct wire){1, LIST(LIMIT + over), LIST(0), .bytes = 1}, NULL);
        assert_int_equal(parse(&message), over ? OPD_TOO_LARGE : OPD_OK);
        finish(&message);
    }
}

static void run_op_keeps_nil_inputs_and_drops_nil_attributes(void **state)
{
    struct wire scalar = {.bytes = 1};
    struct message message;

    (void)state;
    begin(&message, "run_op");
    pack_string(&message.pack, "op", "Clip");
    pack_nil(&message.pack, "opset");
    pack_int(&message.pack, "priority", -3);
    pack_array(&message.pack, "inputs");
    pack_nil(&message.pack, NULL);
    pack_wire(&message.pack, NULL, &scalar);
    pack_end(&message.pack);
    pack_map(&message.pack, "attrs");
    pack_nil(&message.pack, "min");
    pack_int(&message.pack, "max", 6);
    pack_end(&message.pack);
    assert_int_equal(parse(&message), OPD_OK);
    assert_string_equal(message.request.op, "Clip");
    assert_int_equal(message.request.opset, 0);
    assert_int_equal(message.request.priority, -3);
    assert_int_equal(message.request.input_count, 2);
    assert_int_equal(message.request.inputs[0].tensor.dtype, OPD_DTYPE_NONE);
    assert_int_equal(message.request.inputs[1].tensor.dtype, OPD_UINT8);
    assert_int_equal(message.request.attrs->via.map.size, 1);
    assert_non_null(unpack_find(message.request.attrs, "max"));
    finish(&message);
}

static struct port port_of(const char *name, int rank, const int64_t *shape)
{
    struct port port = {.name = name, .dtype = OPD_UINT8, .rank = rank, .prefers = OPD_CONTIGUOUS};

    for (int axis = 0; axis < rank; axis++) {
        port.shape[axis] = shape[axis];
        port.axis_names[axis] = shape[axis] != PORT_FREE ? NULL : axis == 0 ? "N" : "?";
    }
    return port;
}

static void a_shape_that_fits_in_another_order_gets_advice(void **state)
{
    const int64_t *planes = LIST(PORT_FREE, 3, 4, 5);
    const int64_t *pixels = LIST(PORT_FREE, 4, 5, 3);
    const struct {
        const int64_t *model;
        struct wire sent;
        const char *ending;
    } cases[] = {
        {planes, dense(4, LIST(2, 4, 5, 3), NULL), "[2,3,4,5] with format \"channels_last\""},
        {planes, dense(3, LIST(4, 5, 3), NULL), "[1,3,4,5] with format \"channels_last\""},
        {planes, dense(3, LIST(3, 4, 5), NULL), "[1,3,4,5] with format \"contiguous\""},
        {planes, dense(4, LIST(2, 3, 5, 4), NULL), "[2,3,4,5] with strides [60,20,1,4]"},
        {planes, dense(4, LIST(2, 3, 4, 6), NULL), "[2,3,4,6] does not fit [N,3,4,5]"},
        {LIST(1, 1, 4, 5), dense(4, LIST(1, 4, 5, 1), NULL), "with format \"channels_last\""},
        {pixels, dense(4, LIST(2, 3, 4, 5), NULL), "[2,4,5,3] with strides [60,5,1,20]"},
        {pixels, dense(4, LIST(2, 3, 4, 5), "channels_last"),
         "[2,4,5,3] with format \"contiguous\""},
    };

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        struct port port = port_of("a", 4, cases[i].model);
        struct interface interface = {.inputs = &port, .input_count = 1};
        struct message message;

        begin_infer(&message, &cases[i].sent, NULL);
        assert_int_equal(parse(&message), OPD_OK);
        assert_int_equal(interface_check(&interface, &message.request, &message.error),
                         OPD_INVALID_ARGUMENT);
        const char *text = message.error.message;
        assert_string_equal(text + strlen(text) - strlen(cases[i].ending), cases[i].ending);
        assert_int_equal(message.request.fault == REQUEST_FAULT_CHANNELS_LAST,
                         strstr(cases[i].ending, "channels_last") != NULL);
        finish(&message);
    }
}

/* Checks against the interface as the daemon has it: packed and read again. */
static opd_status check_pair(const struct interface *original, const int64_t *a, const int64_t *b)
{
    struct wire wires[] = {dense(2, a, NULL), dense(2, b, NULL)};
    struct interface interface;
    msgpack_unpacked unpacked;
    struct message message;
    struct pack pack;

    pack_init(&pack);
    pack_map(&pack, NULL);
    interface_pack(original, &pack);
    pack_end(&pack);
    assert_int_equal(unpack_message(&unpacked, pack.data, pack.size, 1000, NULL), OPD_OK);
    assert_int_equal(interface_unpack(&interface, &unpacked.data, unpacked.zone, NULL), OPD_OK);
    pack_fini(&pack);

    begin_infer(&message, &wires[0], &wires[1]);
    assert_int_equal(parse(&message), OPD_OK);
    opd_status status = interface_check(&interface, &message.request, &message.error);
    assert_string_equal(message.request.inputs[0].name, "a");
    finish(&message);
    msgpack_unpacked_destroy(&unpacked);
    return status;
}

static void free_axes_need_not_agree_whatever_their_names(void **state)
{
    const int64_t *shape = LIST(PORT_FREE, PORT_FREE);
    struct port ports[] = {port_of("a", 2, shape), port_of("b", 2, shape)};
    struct interface interface = {.inputs = ports, .input_count = 2};

    (void)state;
    assert_int_equal(check_pair(&interface, LIST(2, 3), LIST(2, 4)), OPD_OK);
    assert_int_equal(check_pair(&interface, LIST(2, 3), LIST(1, 3)), OPD_OK);
    ports[1].rank = PORT_FREE;
    assert_int_equal(check_pair(&interface, LIST(2, 3), LIST(1, 3)), OPD_OK);
}

static void any_batch_frees_the_first_axis(void **state)
{
    struct port ports[] = {port_of("a", 2, LIST(1, 3)), port_of("b", 2, LIST(1, 4))};
    struct interface interface = {.inputs = ports, .input_count = 2};

    (void)state;
    assert_int_equal(check_pair(&interface, LIST(5, 3), LIST(5, 4)), OPD_INVALID_ARGUMENT);
    interface.any_batch = true;
    assert_int_equal(check_pair(&interface, LIST(5, 3), LIST(5, 4)), OPD_OK);
    assert_int_equal(check_pair(&interface, LIST(5, 3), LIST(1, 4)), OPD_INVALID_ARGUMENT);
}

static void requests_merge_across_sizes_and_formats_only(void **state)
{
    const struct {
        struct wire wire;
        const char *flag;
        bool merges;
    } cases[] = {
        {dense(3, LIST(1, 3, 4), NULL), "strict", true},
        {dense(3, LIST(5, 3, 4), "channels_last_1d"), NULL, true},
        {dense(3, LIST(1, 3, 4), NULL), "profile", false},
        {dense(3, LIST(1, 4, 3), NULL), NULL, false},
        {dense(2, LIST(1, 3), NULL), NULL, false},
        {dense(3, LIST(0, 3, 4), NULL), NULL, false},
    };
    struct message first;

    (void)state;
    begin_infer(&first, &cases[0].wire, NULL);
    assert_int_equal(parse(&first), OPD_OK);
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        struct message other;

        begin_infer(&other, &cases[i].wire, NULL);
        if (cases[i].flag) {
            pack_bool(&other.pack, cases[i].flag, true);
        }
        assert_int_equal(parse(&other), OPD_OK);
        assert_int_equal(request_samples(&other.request), cases[i].wire.shape[0]);
        assert_int_equal(requests_merge(&first.request, &other.request), cases[i].merges);
        assert_int_equal(requests_merge(&other.request, &first.request), cases[i].merges);
        finish(&other);
    }
    finish(&first);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_view_is_taken_exactly_if_it_lies_inside_its_data),
        cmocka_unit_test(formats_follow_the_rules),
        cmocka_unit_test(a_broadcast_may_reach_the_limit_and_not_pass_it),
        cmocka_unit_test(run_op_keeps_nil_inputs_and_drops_nil_attributes),
        cmocka_unit_test(a_shape_that_fits_in_another_order_gets_advice),
        cmocka_unit_test(free_axes_need_not_agree_whatever_their_names),
        cmocka_unit_test(any_batch_frees_the_first_axis),
        cmocka_unit_test(requests_merge_across_sizes_and_formats_only),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
