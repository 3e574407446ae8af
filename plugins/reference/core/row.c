/* Rows of elements, with one dispatch on the dtype for each row. */
#include "plugins/reference/core/iterate.h"

#define LOAD(constant, type, number, from_real, from_int)                                          \
    case constant:                                                                                 \
        for (int64_t i = 0; i < length; i++) {                                                     \
            type e = ((const type *)row->data)[i * stride];                                        \
            values[i] = (number);                                                                  \
        }                                                                                          \
        break;

#define STORE(constant, type, wide, element)                                                       \
    case constant:                                                                                 \
        for (int64_t i = 0; i < length; i++) {                                                     \
            wide v = values[i];                                                                    \
            ((type *)data)[i * stride] = (type)(element);                                          \
        }                                                                                          \
        break;
#define STORE_REAL(constant, type, number, from_real, from_int)                                    \
    STORE(constant, type, double, from_real)
#define STORE_INT(constant, type, number, from_real, from_int)                                     \
    STORE(constant, type, int64_t, from_int)

void row_load(const struct row *row, double *values)
{
    int64_t stride = row->stride;
    int64_t length = row->length;

    switch (row->dtype) {
        ELEMENT_LIST(LOAD)
    default:
        break;
    }
}

void row_load_ints(const struct row *row, int64_t *values)
{
    int64_t stride = row->stride;
    int64_t length = row->length;

    switch (row->dtype) {
        ELEMENT_INTEGER_LIST(LOAD) /* NOLINT(bugprone-signed-char-misuse): int8 is a number */
    default:
        for (int64_t i = 0; i < length; i++) {
            values[i] = element_get_int(row->dtype, row->data, i * stride);
        }
    }
}

void row_store(const struct row *row, const double *values)
{
    void *data = row->data;
    int64_t stride = row->stride;
    int64_t length = row->length;

    switch (row->dtype) {
        ELEMENT_LIST(STORE_REAL)
    default:
        break;
    }
}

void row_store_ints(const struct row *row, const int64_t *values)
{
    void *data = row->data;
    int64_t stride = row->stride;
    int64_t length = row->length;

    switch (row->dtype) {
        ELEMENT_LIST(STORE_INT)
    default:
        break;
    }
}

/* Inlined with a constant size, each memcpy is one load and one store. */
static inline void move_elements(struct row to, struct row from, int64_t size)
{
    for (int64_t i = 0; i < to.length; i++) {
        memcpy((char *)to.data + i * to.stride * size,
               (const char *)from.data + i * from.stride * size, (size_t)size);
    }
}

static void row_move(const struct row *to, const struct row *from)
{
    size_t size = opd_dtype_size(to->dtype);

    if (to->data == from->data && to->stride == from->stride) {
        return;
    }
    if (to->stride == 1 && from->stride == 1) {
        memcpy(to->data, from->data, (size_t)to->length * size);
    } else if (size == 1) {
        move_elements(*to, *from, 1);
    } else if (size == 2) {
        move_elements(*to, *from, 2);
    } else if (size == 4) {
        move_elements(*to, *from, 4);
    } else {
        move_elements(*to, *from, 8);
    }
}

void row_copy(const struct row *to, const struct row *from)
{
    if (to->dtype == from->dtype) {
        row_move(to, from);
    } else if (dtype_is_float(from->dtype) ||
               (from->dtype == OPD_UINT64 && dtype_is_float(to->dtype))) {
        double values[ROW_MAX] = {0};

        row_load(from, values);
        row_store(to, values);
    } else {
        int64_t values[ROW_MAX] = {0};

        row_load_ints(from, values);
        row_store_ints(to, values);
    }
}

static struct row row_piece(struct row row, int64_t start)
{
    row.data = (char *)row.data + start * row.stride * (int64_t)opd_dtype_size(row.dtype);
    row.length = row.length - start < ROW_MAX ? row.length - start : ROW_MAX;
    return row;
}

double row_dot(struct row left, struct row right)
{
    double values[2][ROW_MAX];
    double sum = 0;

    for (int64_t start = 0; start < left.length; start += ROW_MAX) {
        const struct row pieces[] = {row_piece(left, start), row_piece(right, start)};

        row_load(&pieces[0], values[0]);
        row_load(&pieces[1], values[1]);
        for (int64_t i = 0; i < pieces[0].length; i++) {
            /* NOLINTNEXTLINE(clang-analyzer-core.Undefined*): row_load() fills any valid dtype */
            sum += values[0][i] * values[1][i];
        }
    }
    return sum;
}

uint64_t row_dot_ints(struct row left, struct row right)
{
    uint64_t sum = 0;

    for (int64_t i = 0; i < left.length; i++) {
        sum += (uint64_t)element_get_int(left.dtype, left.data, i * left.stride) *
               (uint64_t)element_get_int(right.dtype, right.data, i * right.stride);
    }
    return sum;
}
