/* The host's casts against the plugins' scalar rounding, on every kind of number and of layout. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "daemon/engine/graph/cast.h"
#include "plugins/common/element.h"

enum {
    HALVES = 1 << 16
};

static const opd_dtype narrow_dtypes[] = {OPD_FLOAT16, OPD_BFLOAT16};

static void cast_all(const opd_tensor *to, const opd_tensor *from, size_t parts)
{
    struct cast cast;

    cast_init(&cast, to, from);
    for (size_t part = 0; part < parts; part++) {
        cast_run(&cast, to->data, from->data, part, parts);
    }
}

static void assert_cast(const opd_tensor *to, int64_t at, double source)
{
    double element[1];

    element_set(to->dtype, element, 0, source);
    double wanted = element_get(to->dtype, element, 0);
    double got = tensor_get(to, at);
    if (isnan(wanted) ? !isnan(got) : got != wanted || !signbit(got) != !signbit(wanted)) {
        fail_msg("%a became %a in %s, not %a", source, got, opd_dtype_name(to->dtype), wanted);
    }
}

static void cast_and_check(opd_dtype to_dtype, opd_dtype from_dtype, void *data)
{
    static float result[HALVES];
    opd_tensor from = {data, from_dtype, .rank = 1, .shape = {HALVES}, .strides = {1}};
    opd_tensor to = {result, to_dtype, .rank = 1, .shape = {HALVES}, .strides = {1}};

    cast_all(&to, &from, 1);
    for (int64_t i = 0; i < HALVES; i++) {
        assert_cast(&to, i, tensor_get(&from, i));
    }
}

static void every_half_widens_exactly(void **state)
{
    static uint16_t halves[HALVES];

    (void)state;
    for (uint32_t i = 0; i < HALVES; i++) {
        halves[i] = (uint16_t)i;
    }
    cast_and_check(OPD_FLOAT32, OPD_FLOAT16, halves);
    cast_and_check(OPD_FLOAT32, OPD_BFLOAT16, halves);
}

/* The low bits lie at and around the ties of both formats. */
static void narrowing_rounds_to_nearest_even(void **state)
{
    static const uint32_t lows[] = {0,      1,      0xfff,  0x1000, 0x1001, 0x2000, 0x3000,
                                    0x4000, 0x7fff, 0x8000, 0x8001, 0xefff, 0xf000, 0xffff};
    static float floats[HALVES];

    (void)state;
    for (size_t low = 0; low < sizeof lows / sizeof *lows; low++) {
        for (uint32_t i = 0; i < HALVES; i++) {
            floats[i] = float_from_bits(i << 16 | lows[low]);
        }
        cast_and_check(OPD_FLOAT16, OPD_FLOAT32, floats);
        cast_and_check(OPD_BFLOAT16, OPD_FLOAT32, floats);
    }
}

static int64_t draw(uint64_t *seed, int64_t count)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(*seed >> 33) % count;
}

/* Gives it strides in any order, some with gaps or reversed, and memory of the returned count. */
static int64_t lay_out(uint64_t *seed, opd_tensor *tensor, void **memory)
{
    int start = (int)draw(seed, 4);
    int64_t stride = 1;
    int64_t origin = 0;

    for (int i = tensor->rank; i-- > 0;) {
        int axis = (start + i) % tensor->rank;
        bool reversed = draw(seed, 6) == 0;

        tensor->strides[axis] = reversed ? -stride : stride;
        origin += reversed ? (tensor->shape[axis] - 1) * stride : 0;
        stride = stride * tensor->shape[axis] + (draw(seed, 4) == 0);
    }
    *memory = calloc(1, (size_t)stride * opd_dtype_size(tensor->dtype) + 1);
    assert_non_null(*memory);
    tensor->data = (char *)*memory + origin * (int64_t)opd_dtype_size(tensor->dtype);
    return stride;
}

static int64_t offset_of(const opd_tensor *tensor, int64_t index)
{
    int64_t offset = 0;

    for (int axis = tensor->rank; axis-- > 0; index /= tensor->shape[axis]) {
        offset += index % tensor->shape[axis] * tensor->strides[axis];
    }
    return offset;
}

static void any_layout_casts_to_any_other_and_spares_the_gaps(void **state)
{
    static const int64_t longest[] = {1, 9000, 150, 30, 14};

    (void)state;
    for (uint64_t round = 0, seed = 1; round < 400; round++) {
        opd_dtype narrow = narrow_dtypes[round % 2];
        opd_tensor from = {.dtype = round & 2 ? narrow : OPD_FLOAT32, .rank = (int)draw(&seed, 5)};
        void *memory[2];

        for (int axis = 0; axis < from.rank; axis++) {
            from.shape[axis] = draw(&seed, 5) ? 1 + draw(&seed, longest[from.rank]) : 1;
        }
        opd_tensor to = from;
        to.dtype = round & 2 ? OPD_FLOAT32 : narrow;
        int64_t sources = lay_out(&seed, &from, &memory[0]);
        int64_t written = 0;
        for (int64_t i = 0; i < sources; i++) {
            element_set(from.dtype, memory[0], i, 1 + (double)draw(&seed, 100000) / 7);
        }
        int64_t room = lay_out(&seed, &to, &memory[1]);
        cast_all(&to, &from, 1 + (size_t)draw(&seed, 5));
        for (int64_t i = 0; i < opd_shape_count(to.rank, to.shape); i++) {
            assert_cast(&to, offset_of(&to, i), tensor_get(&from, offset_of(&from, i)));
        }
        for (int64_t i = 0; i < room; i++) {
            written += element_get(to.dtype, memory[1], i) != 0;
        }
        assert_int_equal(written, opd_shape_count(to.rank, to.shape));
        free(memory[0]);
        free(memory[1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_widens_exactly),
        cmocka_unit_test(narrowing_rounds_to_nearest_even),
        cmocka_unit_test(any_layout_casts_to_any_other_and_spares_the_gaps),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
