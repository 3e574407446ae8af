#include "tests/unit/views.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define VIEW(n, ...) (&(opd_tensor){.dtype = OPD_FLOAT32, .rank = (n), __VA_ARGS__})

static void names_go_both_ways(void **state)
{
    (void)state;
    for (opd_status status = OPD_OK; status <= OPD_CANCELLED; status++) {
        assert_int_equal(opd_status_from_name(opd_status_name(status)), status);
    }
    for (opd_format format = OPD_FORMAT_NONE; format <= OPD_CHANNELS_LAST_3D; format++) {
        assert_int_equal(opd_format_from_name(opd_format_name(format)), format);
    }
    for (opd_dtype dtype = OPD_FLOAT32; dtype <= OPD_UINT64; dtype++) {
        assert_int_equal(opd_dtype_from_name(opd_dtype_name(dtype)), dtype);
    }
    assert_int_equal(opd_status_from_name("newer"), OPD_INTERNAL);
    assert_int_equal(opd_format_from_name("nhwc"), OPD_FORMAT_NONE);
    assert_int_equal(opd_dtype_from_name(NULL), OPD_DTYPE_NONE);
}

static void gives_the_standard_strides(void **state)
{
    static const struct {
        opd_format format;
        int rank;
        int64_t shape[5];
        int64_t strides[5];
    } cases[] = {
        {OPD_CONTIGUOUS, 4, {10, 3, 32, 32}, {3072, 1024, 32, 1}},
        {OPD_CHANNELS_LAST, 4, {10, 3, 32, 32}, {3072, 1, 96, 3}},
        {OPD_CHANNELS_LAST, 4, {10, 3, 16, 16}, {768, 1, 48, 3}},
        {OPD_CHANNELS_LAST, 4, {1, 3, 200, 200}, {120000, 1, 600, 3}},
        {OPD_CHANNELS_LAST_1D, 3, {2, 3, 5}, {15, 1, 3}},
        {OPD_CHANNELS_LAST_3D, 5, {2, 3, 4, 5, 6}, {360, 1, 90, 18, 3}},
        {OPD_COLUMN_MAJOR, 3, {2, 3, 5}, {1, 2, 6}},
        {OPD_CONTIGUOUS, 3, {2, 0, 5}, {0, 5, 1}},
    };

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        int64_t strides[5] = {0};

        assert_int_equal(
            opd_format_strides(cases[i].format, cases[i].rank, cases[i].shape, strides, NULL),
            OPD_OK);
        assert_memory_equal(strides, cases[i].strides, sizeof strides);
    }
}

static void classifies_by_the_four_rules(void **state)
{
    static const struct {
        int64_t shape[4];
        int64_t strides[4];
        opd_format given;
        opd_format expected;
    } cases[] = {
        /* An explicit format decides. */
        {{2, 1, 4, 4}, {16, 16, 4, 1}, OPD_CHANNELS_LAST, OPD_CHANNELS_LAST},
        {{2, 1, 1, 1}, {1, 1, 1, 1}, OPD_CHANNELS_LAST, OPD_CHANNELS_LAST},
        {{2, 3, 1, 1}, {3, 1, 3, 3}, OPD_CONTIGUOUS, OPD_CONTIGUOUS},
        /* Dense in one, whatever the axes of size 1 say. */
        {{1, 3, 4, 4}, {-7, 1, 12, 3}, OPD_FORMAT_NONE, OPD_CHANNELS_LAST},
        {{2, 3, 1, 4}, {12, 4, 0, 1}, OPD_FORMAT_NONE, OPD_CONTIGUOUS},
        /* Dense in both. */
        {{2, 1, 4, 4}, {16, 1, 4, 1}, OPD_FORMAT_NONE, OPD_CHANNELS_LAST},
        {{2, 1, 4, 4}, {16, 2, 4, 1}, OPD_FORMAT_NONE, OPD_CONTIGUOUS},
        {{2, 3, 1, 1}, {3, 1, 3, 3}, OPD_FORMAT_NONE, OPD_CHANNELS_LAST},
        {{2, 3, 1, 1}, {3, 1, 1, 1}, OPD_FORMAT_NONE, OPD_CONTIGUOUS},
        {{2, 1, 1, 1}, {1, 1, 1, 1}, OPD_FORMAT_NONE, OPD_CONTIGUOUS},
        {{0, 3, 4, 4}, {48, 1, 12, 3}, OPD_FORMAT_NONE, OPD_CHANNELS_LAST},
        /* Views: a crop, reversed channels, broadcasts, H inside W, one channel of three. */
        {{2, 3, 2, 2}, {48, 1, 12, 3}, OPD_FORMAT_NONE, OPD_CHANNELS_LAST},
        {{2, 3, 4, 4}, {48, -1, 12, 3}, OPD_FORMAT_NONE, OPD_CHANNELS_LAST},
        {{2, 3, 4, 4}, {0, 1, 12, 3}, OPD_FORMAT_NONE, OPD_CHANNELS_LAST},
        {{2, 3, 4, 4}, {16, 0, 4, 1}, OPD_FORMAT_NONE, OPD_CONTIGUOUS},
        {{2, 3, 4, 4}, {48, 1, 3, 12}, OPD_FORMAT_NONE, OPD_CONTIGUOUS},
        {{2, 1, 4, 4}, {48, 1, 12, 3}, OPD_FORMAT_NONE, OPD_CONTIGUOUS},
        {{2, 3, 4, 4}, {1, 2, 6, 24}, OPD_FORMAT_NONE, OPD_CONTIGUOUS},
    };

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        opd_tensor tensor = {.dtype = OPD_FLOAT32, .rank = 4, .format = cases[i].given};

        memcpy(tensor.shape, cases[i].shape, sizeof cases[i].shape);
        memcpy(tensor.strides, cases[i].strides, sizeof cases[i].strides);
        assert_int_equal(opd_tensor_check(&tensor, NULL), OPD_OK);
        if (opd_tensor_format(&tensor) != cases[i].expected) {
            fail_msg("case %zu is %s", i, opd_format_name(opd_tensor_format(&tensor)));
        }
    }
}

static void check_refusal(const opd_tensor *tensor, opd_status status, const char *words)
{
    opd_error error = {0};

    assert_int_equal(opd_tensor_check(tensor, &error), status);
    assert_non_null(strstr(error.message, words));
}

static void refuses_what_cannot_be(void **state)
{
    (void)state;
    check_refusal(&(opd_tensor){0}, OPD_INVALID_ARGUMENT, "dtype");
    check_refusal(VIEW(9, .shape = {1}), OPD_INVALID_ARGUMENT, "rank 9");
    check_refusal(VIEW(2, .shape = {2, -1}), OPD_INVALID_ARGUMENT, "negative");
    check_refusal(VIEW(2, .shape = {1LL << 31, 1LL << 31}), OPD_TOO_LARGE, "limit");
    check_refusal(VIEW(3, .shape = {0, 1LL << 40, 1LL << 40}), OPD_TOO_LARGE, "limit");
    check_refusal(VIEW(1, .shape = {2}, .strides = {INT64_MIN}), OPD_INVALID_ARGUMENT, "outside");
    check_refusal(VIEW(1, .shape = {2}, .strides = {INT64_MAX / 2}), OPD_INVALID_ARGUMENT,
                  "outside");
    check_refusal(VIEW(2, .shape = {2, 3}, .strides = {3, 1}, .format = OPD_CHANNELS_LAST),
                  OPD_INVALID_ARGUMENT, "rank 2");
    check_refusal(VIEW(2, .shape = {2, 3}, .strides = {4, 1}, .format = OPD_CONTIGUOUS),
                  OPD_INVALID_ARGUMENT, "[3,1]");
    check_refusal(VIEW(1, .shape = {2}, .strides = {1}, .format = OPD_FORMAT_ANY),
                  OPD_INVALID_ARGUMENT, "any");
    assert_int_equal(opd_tensor_check(VIEW(2, .shape = {1, 2}, .strides = {INT64_MIN, 1}), NULL),
                     OPD_OK);

    float data[6] = {0};
    assert_int_equal(opd_tensor_copy(VIEW(1, .data = data, .shape = {2}, .strides = {1}),
                                     VIEW(1, .data = data + 2, .shape = {3}, .strides = {1}), NULL),
                     OPD_INVALID_ARGUMENT);
    assert_int_equal(opd_tensor_clone(&(opd_tensor){0}, VIEW(1, .shape = {2}), NULL),
                     OPD_INVALID_ARGUMENT);
}

static void check_standard(const opd_tensor *tensor, opd_format format)
{
    int64_t strides[OPD_MAX_RANK] = {0};

    assert_int_equal(opd_format_strides(format, tensor->rank, tensor->shape, strides, NULL),
                     OPD_OK);
    assert_memory_equal(tensor->strides, strides, sizeof strides);
    assert_int_equal(tensor->format, format);
}

/* Dense means that each element is where a dense copy has it. */
static bool lies_as(const opd_tensor *view, const opd_tensor *dense)
{
    for (int64_t i = 0; i < opd_shape_count(view->rank, view->shape); i++) {
        if (element_at(view, i) - (char *)view->data !=
            element_at(dense, i) - (char *)dense->data) {
            return false;
        }
    }
    return true;
}

static void check_format(const opd_tensor *view, opd_format format)
{
    opd_tensor dense;
    opd_tensor lazy;
    bool copied;

    if (!opd_format_fits(format, view->rank)) {
        assert_false(opd_tensor_is_dense(view, format));
        assert_int_equal(opd_tensor_to(&dense, view, format, NULL), OPD_INVALID_ARGUMENT);
        return;
    }
    assert_int_equal(opd_tensor_to(&dense, view, format, NULL), OPD_OK);
    check_standard(&dense, format);
    assert_true(same_elements(&dense, view));
    assert_int_equal(opd_tensor_is_dense(view, format), lies_as(view, &dense));

    assert_int_equal(opd_tensor_contiguous(&lazy, view, format, &copied, NULL), OPD_OK);
    check_standard(&lazy, format);
    assert_true(same_elements(&lazy, view));
    assert_int_equal(copied, !lies_as(view, &dense));
    assert_int_equal(copied, lazy.data != view->data);
    if (copied) {
        opd_tensor_free(&lazy);
    }
    opd_tensor_free(&dense);
}

static void check_span(const opd_tensor *view)
{
    int64_t element = (int64_t)opd_dtype_size(view->dtype);
    int64_t lowest = 0;
    int64_t past = 0;
    int64_t first;
    int64_t end;

    assert_true(element > 0);
    for (int64_t i = 0; element > 0 && i < opd_shape_count(view->rank, view->shape); i++) {
        int64_t offset = (element_at(view, i) - (char *)view->data) / element;

        lowest = offset < lowest ? offset : lowest;
        past = offset >= past ? offset + 1 : past;
    }
    opd_tensor_span(view, &first, &end);
    assert_int_equal(first, lowest);
    assert_int_equal(end, past);
}

static void any_view_obeys_the_rules(void **state)
{
    (void)state;
    for (int round = 0; round < 3000; round++) {
        opd_tensor shape = random_shape(4);
        struct view view = view_random(&shape, true);
        opd_tensor clone;
        opd_tensor empty;

        assert_int_equal(opd_tensor_check(&view.tensor, NULL), OPD_OK);
        check_span(&view.tensor);
        for (opd_format format = OPD_CONTIGUOUS; format <= OPD_CHANNELS_LAST_3D; format++) {
            check_format(&view.tensor, format);
        }
        assert_int_equal(opd_tensor_clone(&clone, &view.tensor, NULL), OPD_OK);
        assert_int_equal(opd_tensor_empty_like(&empty, &clone, NULL), OPD_OK);
        assert_true(same_elements(&clone, &view.tensor));
        check_standard(&clone, opd_tensor_format(&view.tensor));
        check_standard(&empty, opd_tensor_format(&view.tensor));
        opd_tensor_free(&clone);
        opd_tensor_free(&empty);
        view_free(&view);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names_go_both_ways),
        cmocka_unit_test(gives_the_standard_strides),
        cmocka_unit_test(classifies_by_the_four_rules),
        cmocka_unit_test(refuses_what_cannot_be),
        cmocka_unit_test(any_view_obeys_the_rules),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
