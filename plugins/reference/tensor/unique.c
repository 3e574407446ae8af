/* Unique, of elements or of the slices along an axis. */
#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

#include <stdlib.h>

enum {
    VALUES,
    FIRST_PLACES,
    INVERSE,
    COUNTS,
};

struct slices {
    int64_t count;
    int64_t length;
    int64_t *keys; /* of each one's elements */
};

static opd_status infer_unique(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const opd_value *input = node->inputs[0];
    int64_t count = value_count(input);
    int axis = 0;

    value_set(outputs[VALUES], input->dtype, 1, &count);
    if (node_attribute(node, "axis")) {
        TRY(check_axis(node, 0, &axis, error));
        if (count == 0 && input->shape[axis] > 0) {
            return OPD_FAIL(error, OPD_UNSUPPORTED, "the slices of %s along axis %d are empty",
                            SHAPE_OF(input), axis);
        }
        value_set_like(outputs[VALUES], input);
        count = input->shape[axis];
    }
    for (size_t i = FIRST_PLACES; i < node->output_count; i++) {
        value_set(outputs[i], OPD_INT64, 1, &count);
    }
    return OPD_OK;
}

static opd_status bind_unique(opd_call *call, opd_error *error)
{
    double count = (double)call->outputs[VALUES]->shape[node_axis(call->node, 0)];

    return reserve_doubles(call, (double)tensor_count(call->inputs[0]) + 4 * count, error);
}

/* A slice, or one element of a tensor that is taken as flat. */
static opd_tensor slice_at(const opd_node *node, const opd_tensor *tensor, int64_t position)
{
    opd_tensor slice = *tensor;
    int64_t index[OPD_MAX_RANK] = {0};

    if (node_attribute(node, "axis")) {
        index[node_axis(node, 0)] = position;
        slice.shape[node_axis(node, 0)] = 1;
    } else {
        index_from_position(tensor->rank, tensor->shape, position, index);
        slice.rank = 0;
    }
    slice.data = tensor_at(tensor, tensor_offset(tensor, index));
    return slice;
}

static void read_keys(const opd_call *call, const struct slices *slices)
{
    const opd_tensor *input = call->inputs[0];
    int axis = node_attribute(call->node, "axis") ? node_axis(call->node, 0) : 0;
    opd_tensor ordered = *input;
    int64_t index[OPD_MAX_RANK] = {0};
    int64_t *key = slices->keys;

    for (int i = 0; i <= axis; i++) {
        ordered.shape[i] = input->shape[i == 0 ? axis : i - 1];
        ordered.strides[i] = input->strides[i == 0 ? axis : i - 1];
    }
    do {
        *key++ = tensor_sort_key(&ordered, tensor_offset(&ordered, index));
    } while (index_next(ordered.rank, ordered.shape, index));
}

static int compare_slices(const struct slices *slices, int64_t a, int64_t b)
{
    const int64_t *left = slices->keys + a * slices->length;
    const int64_t *right = slices->keys + b * slices->length;

    for (int64_t i = 0; i < slices->length; i++) {
        if (left[i] != right[i]) {
            return left[i] < right[i] ? -1 : 1;
        }
    }
    return 0;
}

static int compare_places(const void *a, const void *b, void *slices)
{
    return compare_slices(slices, *(const int64_t *)a, *(const int64_t *)b);
}

/* Sets each slice's first equal, through a hash table of twice as many entries, and lists those
 * that are their own. A segmentation map has few, so little is left to sort. */
static int64_t find_firsts(const struct slices *slices, int64_t *table, int64_t *first_of,
                           int64_t *firsts)
{
    uint64_t size = 2 * (uint64_t)slices->count;
    int64_t found = 0;

    memset(table, -1, size * sizeof *table);
    for (int64_t i = 0; i < slices->count; i++) {
        uint64_t hash = 0;

        for (int64_t j = 0; j < slices->length; j++) {
            hash ^= (uint64_t)slices->keys[i * slices->length + j];
            hash = (hash ^ hash >> 32) * UINT64_C(0x9e3779b97f4a7c15);
            hash ^= hash >> 29;
        }
        uint64_t slot = hash % size;
        while (table[slot] >= 0 && compare_slices(slices, table[slot], i) != 0) {
            slot = (slot + 1) % size;
        }
        if (table[slot] < 0) {
            table[slot] = firsts[found++] = i;
        }
        first_of[i] = table[slot];
    }
    return found;
}

static void write_list(const opd_call *call, size_t output, const int64_t *items, int64_t count)
{
    if (output < call->output_count) {
        struct row row = tensor_row(call->outputs[output], 0);

        row.length = call->outputs[output]->shape[0] = count;
        row_store_ints(&row, items);
    }
}

static opd_status run_unique(const opd_call *call, opd_error *error)
{
    const opd_node *node = call->node;
    opd_tensor *values = call->outputs[VALUES];
    int64_t count = values->shape[node_axis(node, 0)];
    int64_t *firsts = call->workspace;
    int64_t *inverse = firsts + count;
    int64_t *numbers = inverse + count; /* the hash table, and then each first slice's output */
    int64_t *counts = numbers + count;
    struct slices slices = {count, tensor_count(values) / count, counts + count};

    (void)error;
    read_keys(call, &slices);
    int64_t found = find_firsts(&slices, numbers, inverse, firsts);

    if (node_int(node, "sorted", 1)) {
        qsort_r(firsts, (size_t)found, sizeof *firsts, compare_places, &slices);
    }
    for (int64_t i = 0; i < found; i++) {
        opd_tensor from = slice_at(node, call->inputs[0], firsts[i]);
        opd_tensor to = slice_at(node, values, i);

        tensor_copy(NULL, &to, &from);
        numbers[firsts[i]] = i;
        counts[i] = 0;
    }
    for (int64_t i = 0; i < count; i++) {
        inverse[i] = numbers[inverse[i]];
        counts[inverse[i]]++;
    }
    values->shape[node_axis(node, 0)] = found;
    write_list(call, FIRST_PLACES, firsts, found);
    write_list(call, INVERSE, inverse, count);
    write_list(call, COUNTS, counts, found);
    return OPD_OK;
}

static const opd_operator operators[] = {
    {OPERATOR("Unique", 11, 0), ARITY(1, 1, 1, 4), ATTRIBUTES(INT("axis"), INT("sorted")),
     .flags = OPD_OPERATOR_DATA_DEPENDENT, .infer = infer_unique},
};

static const opd_kernel kernels[] = {
    {KERNEL("Unique", strided_any), .supports = supports_any, .bind = bind_unique,
     .run = run_unique},
};

const opd_table unique_table = TABLE(operators, kernels);
