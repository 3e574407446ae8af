#include "daemon/check/instance.h"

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

static void pick_alignments(struct kernel_instance *instance, struct random random)
{
    size_t output = instance->region.input_count;
    bool inside = random_one_in(&random, 3);

    for (size_t i = 0; i < operand_count(instance); i++) {
        bool least = (inside && random_one_in(&random, 2)) ||
                     (instance->values[i] && (operand_of(instance, i)->flags & OPD_OPERAND_HOST));

        instance->alignments[i] =
            least ? (uint32_t)opd_dtype_size(instance->layouts[i].dtype) : OPD_DEVICE_ALIGNMENT;
    }
    if (instance->in_place < MAX_OPERANDS) {
        instance->alignments[instance->in_place] = instance->alignments[output];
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

void instance_lay_out(struct kernel_instance *instance, struct random random, bool dense,
                      opd_format format)
{
    size_t inputs = instance->region.input_count;
    const opd_value *output = instance->values[inputs];
    struct order shared = random_order(&random, output->rank);
    bool any_strides = random_one_in(&random, 2);

    instance->in_place = MAX_OPERANDS;
    instance->plain = true;
    for (size_t i = operand_count(instance); i-- > 0;) {
        const opd_value *value = instance->values[i];
        opd_tensor *layout = &instance->layouts[i];

        if (!value) {
            continue;
        }
        *layout = value_tensor(value_of(value), NULL);
        if (is_packed(instance, i)) {
            layout->dtype = contents_of(instance, i)->dtype;
            continue;
        }
        const opd_operand *operand = operand_of(instance, i);
        struct need need = need_of(operand, value->rank, shared, output->rank);
        uint32_t repeats = i < inputs ? instance->sample->repeats[value_of(value)->id] : 0;

        layout->dtype = pick_dtype(&instance->call, operand, value, &random);
        random_strides(&random, need, value, any_strides, repeats, layout->strides);
        if (dense) {
            plain_strides(operand, value, format, layout->strides);
        }
        int64_t plain[OPD_MAX_RANK];
        plain_strides(operand, value, OPD_FORMAT_NONE, plain);
        instance->plain &= same_strides(value, layout->strides, plain);
        if (i < inputs && (operand->flags & OPD_OPERAND_IN_PLACE) &&
            value->dtype == output->dtype && layout->dtype == instance->layouts[inputs].dtype &&
            value->rank == output->rank &&
            memcmp(value->shape, output->shape, sizeof value->shape) == 0 &&
            (dense ? same_strides(value, layout->strides, instance->layouts[inputs].strides)
                   : need_met(need, value, instance->layouts[inputs].strides)) &&
            random_one_in(&random, 2)) {
            *layout = instance->layouts[inputs];
            instance->in_place = i;
        }
    }
    pick_alignments(instance, random);
}

void instance_reset(struct kernel_instance *instance)
{
    for (size_t i = 0; i < operand_count(instance); i++) {
        buffer_fini(&instance->buffers[i]);
        instance->tensors[i] = instance->layouts[i];
        instance->pointers[i] = instance->values[i] ? &instance->tensors[i] : NULL;
    }
}

opd_tensor instance_contents(const struct kernel_instance *instance, size_t operand,
                             struct guarded_buffer *buffer)
{
    const opd_tensor *contents = contents_of(instance, operand);
    opd_tensor held = *contents;

    *buffer = (struct guarded_buffer){0};
    held.dtype = instance->layouts[operand].dtype;
    if (held.dtype != contents->dtype) {
        buffer_init_tensor(buffer, &held, FILL_NAN);
        for (int64_t i = 0; i < opd_shape_count(held.rank, held.shape); i++) {
            tensor_set(&held, i, tensor_get(contents, i));
        }
    }
    return held;
}

void instance_load(struct kernel_instance *instance, bool packed, int fill)
{
    for (size_t i = 0; i < instance->region.input_count; i++) {
        if (instance->values[i] && is_packed(instance, i) == packed) {
            struct guarded_buffer scratch;
            opd_tensor contents = instance_contents(instance, i, &scratch);

            buffer_init_tensor(&instance->buffers[i], &instance->tensors[i], fill);
            copy_elements(&instance->tensors[i], &contents);
            buffer_fini(&scratch);
        }
    }
}
