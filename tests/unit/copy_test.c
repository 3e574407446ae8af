#include "proto/tensor/copy.h"
#include "proto/tensor/copy_plane.h"
#include "tests/unit/views.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

/* Compares all of the destination's memory, so that a write into a gap shows too. */
static void check_copy(struct view *to, const struct view *from, size_t parts, bool portable)
{
    opd_tensor expected = to->tensor;
    char *memory = test_malloc(to->size);
    struct copy copy;

    memcpy(memory, to->memory, to->size);
    expected.data = memory + ((char *)to->tensor.data - to->memory);
    for (int64_t i = 0; i < opd_shape_count(expected.rank, expected.shape); i++) {
        memcpy(element_at(&expected, i), element_at(&from->tensor, i),
               opd_dtype_size(expected.dtype));
    }
    copy_init(&copy, &to->tensor, &from->tensor);
    if (portable && copy.rank > 0) {
        copy.plane =
            copy_plane_portable(copy.axes[copy.rank - 2], copy.axes[copy.rank - 1], copy.element);
    }
    for (size_t part = parts; part-- > 0;) {
        copy_run(&copy, to->tensor.data, from->tensor.data, part, parts);
    }
    assert_true(memcmp(memory, to->memory, to->size) == 0);
    test_free(memory);
}

static void copies_between_any_views(void **state)
{
    (void)state;
    for (int round = 0; round < 4000; round++) {
        opd_tensor shape = random_shape(70);
        struct view from = view_random(&shape, true);
        struct view to = view_random(&shape, false);

        check_copy(&to, &from, (size_t)(1 + random_below(5)), round % 2);
        view_free(&from);
        view_free(&to);
    }
}

static void check_conversion(opd_dtype dtype, int64_t channels, int64_t pixels, int64_t gap)
{
    int64_t pitch = channels + gap;
    opd_tensor planes = {.dtype = dtype, .rank = 3, .shape = {2, channels, pixels}};
    opd_tensor last = planes;

    memcpy(planes.strides, (int64_t[]){channels * pixels, pixels, 1}, 3 * sizeof(int64_t));
    memcpy(last.strides, (int64_t[]){pitch * pixels, 1, pitch}, 3 * sizeof(int64_t));
    for (int variant = 0; variant < 4; variant++) {
        struct view from = view_make(variant & 1 ? &planes : &last);
        struct view to = view_make(variant & 1 ? &last : &planes);

        check_copy(&to, &from, (size_t)(1 + random_below(3)), variant & 2);
        view_free(&from);
        view_free(&to);
    }
}

static void converts_around_every_tile_edge(void **state)
{
    static const opd_dtype dtypes[] = {OPD_UINT8, OPD_FLOAT16, OPD_FLOAT32, OPD_INT64};
    static const int64_t sizes[] = {2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65};

    (void)state;
    for (size_t d = 0; d < sizeof dtypes / sizeof *dtypes; d++) {
        for (size_t c = 0; c < sizeof sizes / sizeof *sizes; c++) {
            for (size_t p = 0; p < sizeof sizes / sizeof *sizes; p++) {
                check_conversion(dtypes[d], sizes[c], sizes[p], 0);
            }
            check_conversion(dtypes[d], sizes[c], 257, 0);
            check_conversion(dtypes[d], sizes[c], 35, 1);
        }
        check_conversion(dtypes[d], 3, 1029, 0);
        check_conversion(dtypes[d], 17, 1029, 0);
    }
    check_conversion(OPD_FLOAT32, 67, 16001, 0); /* large enough to be fetched ahead */
}

static void copies_runs_of_every_length(void **state)
{
    (void)state;
    for (int64_t length = 1; length <= 140; length++) {
        opd_tensor layout = {.dtype = OPD_UINT8, .rank = 2, .shape = {150, length}};

        layout.strides[0] = length + 3;
        layout.strides[1] = 1;
        struct view to = view_make(&layout);
        layout.strides[0] = length;
        struct view from = view_make(&layout);
        check_copy(&to, &from, 2, false);
        view_free(&from);
        view_free(&to);
    }
}

/* Every element has one writer, since parts run at once, and none has much more than its share. */
static void check_parts(const int64_t *shape, opd_format to_format, opd_format from_format)
{
    size_t count = (size_t)opd_shape_count(4, shape);
    float *ones = test_malloc(count * sizeof *ones);
    float *written = test_malloc(count * sizeof *written);
    opd_tensor from;
    opd_tensor to;
    struct copy copy;

    assert_int_equal(opd_tensor_init(&from, ones, OPD_FLOAT32, 4, shape, from_format, NULL),
                     OPD_OK);
    assert_int_equal(opd_tensor_init(&to, written, OPD_FLOAT32, 4, shape, to_format, NULL), OPD_OK);
    for (size_t i = 0; i < count; i++) {
        ones[i] = 1;
    }
    copy_init(&copy, &to, &from);
    for (size_t parts = 2; parts <= 7; parts += 5) {
        size_t total = 0;

        for (size_t part = 0; part < parts; part++) {
            size_t share = 0;

            memset(written, 0, count * sizeof *written);
            copy_run(&copy, written, ones, part, parts);
            for (size_t i = 0; i < count; i++) {
                share += written[i] != 0;
            }
            assert_in_range(share, count / parts * 9 / 10, count / parts * 11 / 10);
            total += share;
        }
        assert_int_equal(total, count);
    }
    test_free(ones);
    test_free(written);
}

static void parts_are_even_and_disjoint(void **state)
{
    static const int64_t shapes[][4] = {
        {1, 3, 101, 99}, {3, 3, 50, 50}, {1, 2048, 7, 7}, {1, 40, 57, 57}, {1, 1280, 20, 20}};

    (void)state;
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        check_parts(shapes[i], OPD_CHANNELS_LAST, OPD_CONTIGUOUS);
        check_parts(shapes[i], OPD_CONTIGUOUS, OPD_CHANNELS_LAST);
        check_parts(shapes[i], OPD_CONTIGUOUS, OPD_CONTIGUOUS);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(copies_between_any_views),
        cmocka_unit_test(converts_around_every_tile_edge),
        cmocka_unit_test(copies_runs_of_every_length),
        cmocka_unit_test(parts_are_even_and_disjoint),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
