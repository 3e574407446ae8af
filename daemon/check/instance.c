/* Lays out and fills the tensors of an attempt. */
#include "daemon/trial/attempt.h"

#include <opd/tensor.h>

#include "plugins/common/element.h"

static opd_dtype pick_dtype(const opd_call *call, const opd_operand *operand,
                            const opd_value *value, struct random *random)
{
    bool narrow = value->dtype == OPD_FLOAT32 && call->precision != OPD_FLOAT32 &&
                  (operand->held & OPD_BIT(call->precision));
    bool wide = operand->held & OPD_BIT(OPD_FLOAT32);

    if (narrow && wide) {
        narrow = !(value->flags & OPD_VALUE_CONSTANT) && !random_one_in(random, 3);
    }
    return narrow ? call->precision : value->dtype;
}

static void pick_alignments(struct attempt *attempt, struct random random)
{
    size_t output = attempt->region.input_count;
    bool inside = random_one_in(&random, 3);

    for (size_t i = 0; i < operand_count(attempt); i++) {
        bool least = (inside && random_one_in(&random, 2)) ||
                     (attempt->values[i] && (operand_of(attempt, i)->flags & OPD_OPERAND_HOST));

        attempt->alignments[i] =
            least ? (uint32_t)opd_dtype_size(attempt->layouts[i].dtype) : OPD_DEVICE_ALIGNMENT;
    }
    if (attempt->in_place < MAX_OPERANDS) {
        attempt->alignments[attempt->in_place] = attempt->alignments[output];
    }
}

/* Dense, in the order that the signature asks for unless `format` names another. */
static void plain_strides(const opd_operand *operand, const opd_value *value, opd_format format,
                          int64_t *strides)
{
    struct need need = need_of(operand, value->rank, order_contiguous(OPD_MAX_RANK), OPD_MAX_RANK);

    if (format != OPD_FORMAT_NONE) {
        format = format == OPD_CHANNELS_LAST ? opd_format_channels_last(value->rank) : format;
        need.order = order_of_format(format, value->rank);
    }
    order_strides(need.order, value->rank, value->shape, strides);
}

static bool same_strides(const opd_value *value, const int64_t *a, const int64_t *b)
{
    bool same = true;

    for (int axis = 0; axis < value->rank; axis++) {
        same &= value->shape[axis] == 1 || a[axis] == b[axis];
    }
    return same;
}

void attempt_lay_out(struct attempt *attempt, struct random random, bool dense, opd_format format)
{
    size_t inputs = attempt->region.input_count;
    const opd_value *output = attempt->values[inputs];
    struct order shared = random_order(&random, output->rank);
    bool wild = random_one_in(&random, 2);

    attempt->in_place = MAX_OPERANDS;
    attempt->plain = true;
    for (size_t i = operand_count(attempt); i-- > 0;) {
        const opd_value *value = attempt->values[i];
        opd_tensor *layout = &attempt->layouts[i];

        if (!value) {
            continue;
        }
        *layout = value_tensor(value_of(value), NULL);
        if (is_packed(attempt, i)) {
            continue;
        }
        const opd_operand *operand = operand_of(attempt, i);
        struct need need = need_of(operand, value->rank, shared, output->rank);
        uint32_t repeats = i < inputs ? attempt->sample->repeats[value_of(value)->id] : 0;

        layout->dtype = pick_dtype(&attempt->call, operand, value, &random);
        random_strides(&random, need, value, wild, repeats, layout->strides);
        if (dense) {
            plain_strides(operand, value, format, layout->strides);
        }
        int64_t plain[OPD_MAX_RANK];
        plain_strides(operand, value, OPD_FORMAT_NONE, plain);
        attempt->plain &= same_strides(value, layout->strides, plain);
        if (i < inputs && (operand->flags & OPD_OPERAND_IN_PLACE) &&
            value->dtype == output->dtype && layout->dtype == attempt->layouts[inputs].dtype &&
            value->rank == output->rank &&
            memcmp(value->shape, output->shape, sizeof value->shape) == 0 &&
            (dense ? same_strides(value, layout->strides, attempt->layouts[inputs].strides)
                   : need_met(need, value, attempt->layouts[inputs].strides)) &&
            random_one_in(&random, 2)) {
            *layout = attempt->layouts[inputs];
            attempt->in_place = i;
        }
    }
    pick_alignments(attempt, random);
}

void attempt_reset(struct attempt *attempt)
{
    for (size_t i = 0; i < operand_count(attempt); i++) {
        buffer_fini(&attempt->buffers[i]);
        attempt->tensors[i] = attempt->layouts[i];
        attempt->pointers[i] = attempt->values[i] ? &attempt->tensors[i] : NULL;
    }
}

opd_tensor attempt_contents(const struct attempt *attempt, size_t operand, struct buffer *buffer)
{
    const opd_tensor *contents = contents_of(attempt, operand);
    opd_tensor held = *contents;

    *buffer = (struct buffer){0};
    held.dtype = attempt->layouts[operand].dtype;
    if (held.dtype != contents->dtype) {
        buffer_init_tensor(buffer, &held, FILL_NAN);
        for (int64_t i = 0; i < opd_shape_count(held.rank, held.shape); i++) {
            tensor_set(&held, i, tensor_get(contents, i));
        }
    }
    return held;
}

void attempt_load(struct attempt *attempt, bool packed, int fill)
{
    for (size_t i = 0; i < attempt->region.input_count; i++) {
        if (attempt->values[i] && is_packed(attempt, i) == packed) {
            struct buffer scratch;
            opd_tensor contents = attempt_contents(attempt, i, &scratch);

            buffer_init_tensor(&attempt->buffers[i], &attempt->tensors[i], fill);
            copy_elements(&attempt->tensors[i], &contents);
            buffer_fini(&scratch);
        }
    }
}
