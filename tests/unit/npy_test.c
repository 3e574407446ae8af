#include "client/opctl/io/npy.h"
#include "tests/unit/views.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

struct file {
    char *bytes;
    size_t size;
};

static struct file written(const opd_tensor *tensor)
{
    struct file file;
    FILE *stream = open_memstream(&file.bytes, &file.size);

    assert_int_equal(npy_write(stream, tensor, NULL), OPD_OK);
    assert_int_equal(fclose(stream), 0);
    return file;
}

static opd_status read_bytes(char *bytes, size_t size, opd_tensor *tensor, opd_error *error)
{
    FILE *stream = fmemopen(bytes, size, "rb");
    opd_status status = npy_read(stream, tensor, error);

    assert_int_equal(fclose(stream), 0);
    return status;
}

/* A file with this header, whose elements are the bytes 1 to 16. */
static opd_status read_header(int version, const char *header, opd_tensor *tensor, opd_error *error)
{
    char bytes[300] = "\x93NUMPY";
    size_t size = version == 1 ? 10 : 12;

    bytes[6] = (char)version;
    bytes[8] = (char)strlen(header);
    size += (size_t)snprintf(bytes + size, sizeof bytes - size, "%s", header);
    for (char byte = 1; byte <= 16; byte++) {
        bytes[size++] = byte;
    }
    return read_bytes(bytes, size, tensor, error);
}

static void any_view_comes_back(void **state)
{
    (void)state;
    for (int round = 0; round < 1000; round++) {
        opd_tensor shape = random_shape(6);
        opd_tensor back;

        shape.dtype = shape.dtype == OPD_BFLOAT16 ? OPD_INT16 : shape.dtype;
        struct view view = view_random(&shape, true);
        if (opd_tensor_is_dense(&view.tensor, OPD_COLUMN_MAJOR)) {
            view.tensor.format = OPD_COLUMN_MAJOR;
        }
        struct file file = written(&view.tensor);
        assert_int_equal((file.size - opd_tensor_bytes(&shape)) % 64, 0);
        assert_int_equal(read_bytes(file.bytes, file.size, &back, NULL), OPD_OK);
        assert_true(same_elements(&back, &view.tensor));
        assert_int_equal(back.format, view.tensor.format ? OPD_COLUMN_MAJOR : OPD_CONTIGUOUS);
        opd_tensor_free(&back);
        free(file.bytes);
        view_free(&view);
    }
}

static void bfloat16_is_saved_as_float32(void **state)
{
    uint16_t bits[] = {0x3fc0, 0xc000};
    opd_tensor tensor = {
        .data = bits, .dtype = OPD_BFLOAT16, .rank = 1, .shape = {2}, .strides = {1}};
    struct file file = written(&tensor);

    (void)state;
    assert_int_equal(read_bytes(file.bytes, file.size, &tensor, NULL), OPD_OK);
    assert_int_equal(tensor.dtype, OPD_FLOAT32);
    assert_memory_equal(tensor.data, ((float[]){1.5F, -2}), 2 * sizeof(float));
    opd_tensor_free(&tensor);
    free(file.bytes);
}

static void reads_headers_as_others_write_them(void **state)
{
    static const char *const headers[] = {
        "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 4), }   \n",
        "{\"shape\":(2,4,),\"fortran_order\":True,\"descr\":\">i2\"}",
        "{'descr': '>i2', 'fortran_order': True, 'shape': (2L, 4L), }",
    };

    (void)state;
    for (int i = 0; i < 3; i++) {
        opd_tensor tensor;

        assert_int_equal(read_header(i + 1, headers[i], &tensor, NULL), OPD_OK);
        assert_int_equal(tensor.rank, 2);
        assert_int_equal(*(int16_t *)element_at(&tensor, 1), 0x0506);
        opd_tensor_free(&tensor);
    }
}

static void says_what_is_wrong(void **state)
{
    static const struct {
        int version;
        const char *header;
        const char *words;
    } cases[] = {
        {4, "{}", "version"},
        {1, "{}", "damaged"},
        {1, "{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}", "damaged"},
        {1, "{'descr': '<f4', 'fortran_order': False, 'shape': (99999999999999999999,)}",
         "damaged"},
        {1, "{'descr': '<f4', 'fortran_order': False, 'shape': (9999999999, 9999999999)}", "limit"},
        {1, "{'descr': '<f4', 'fortran_order': False, 'shape': (1,1,1,1,1,1,1,1,1)}", "rank 9"},
        {1, "{'descr': '<f4', 'fortran_order': False, 'shape': (5,)}", "cut off"},
        {1, "{'descr': '<c8', 'fortran_order': False, 'shape': (1,)}", "astype"},
        {1, "{'descr': '', 'fortran_order': False, 'shape': (1,)}", "astype"},
        {1, "{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': (1,)}", "structured"},
    };

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        opd_error error = {0};
        opd_tensor tensor;

        assert_int_not_equal(read_header(cases[i].version, cases[i].header, &tensor, &error),
                             OPD_OK);
        assert_non_null(strstr(error.message, cases[i].words));
    }
}

static void survives_any_damage(void **state)
{
    float data[6] = {0};
    opd_tensor tensor = {
        .data = data, .dtype = OPD_FLOAT32, .rank = 2, .shape = {2, 3}, .strides = {3, 1}};
    struct file file = written(&tensor);

    (void)state;
    for (size_t size = 1; size < file.size; size++) {
        assert_int_equal(read_bytes(file.bytes, size, &tensor, NULL), OPD_INVALID_ARGUMENT);
    }
    for (int round = 0; round < 20000; round++) {
        char *byte = &file.bytes[random_below(80)];
        char before = *byte;

        *byte = (char)random_below(256);
        if (read_bytes(file.bytes, file.size, &tensor, NULL) == OPD_OK) {
            assert_int_equal(opd_tensor_check(&tensor, NULL), OPD_OK);
            assert_true(opd_tensor_bytes(&tensor) < file.size);
            opd_tensor_free(&tensor);
        }
        *byte = before;
    }
    free(file.bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_view_comes_back),
        cmocka_unit_test(bfloat16_is_saved_as_float32),
        cmocka_unit_test(reads_headers_as_others_write_them),
        cmocka_unit_test(says_what_is_wrong),
        cmocka_unit_test(survives_any_damage),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
