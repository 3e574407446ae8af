#include "plugins/reference/core/pointwise.h"

static const struct formula *formula_of(const opd_node *node)
{
    return node->declaration->data;
}

static opd_status read_constants(const opd_node *node, double *constants, opd_error *error)
{
    const struct formula *formula = formula_of(node);
    const opd_attribute_rule *rules = node->declaration->attributes;

    for (size_t i = 0; i < FORMULA_MAX_CONSTANTS && rules && rules[i].name; i++) {
        int choice = 0;

        if (rules[i].type == OPD_ATTRIBUTE_STRING) {
            TRY(check_choice(node, rules[i].name, formula->choices, &choice, error));
            constants[i] = choice;
        } else if (rules[i].type == OPD_ATTRIBUTE_INT) {
            constants[i] = (double)node_int(node, rules[i].name, (int64_t)formula->defaults[i]);
        } else {
            constants[i] = node_float(node, rules[i].name, (float)formula->defaults[i]);
        }
    }
    return OPD_OK;
}

static opd_status check_legacy_broadcast(const opd_node *node, opd_error *error)
{
    const opd_value *left = node->inputs[0];
    const opd_value *right = node->inputs[1];
    int64_t axis = node_int(node, "axis", 0);

    if (axis < -left->rank || (axis < 0 ? axis + left->rank : axis) > left->rank - right->rank) {
        return INVALID(error, "shape %s does not fit within %s from axis %" PRId64, SHAPE_OF(right),
                       SHAPE_OF(left), axis);
    }
    return OPD_OK;
}

opd_status pointwise_shape(const opd_node *node, opd_dtype dtype, opd_value *output,
                           opd_error *error)
{
    if (node_int(node, "broadcast", 0)) {
        TRY(check_legacy_broadcast(node, error));
    }
    value_set(output, dtype, 0, NULL);
    for (size_t i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) {
            return INVALID(error, "input %zu is absent; expected a tensor", i);
        }
        opd_value input = *node->inputs[i];

        for (int shift = i == 1 ? legacy_broadcast_shift(node) : 0; shift > 0; shift--) {
            input.shape[input.rank++] = 1;
        }
        TRY(value_broadcast(output, input.rank, input.shape, error));
    }
    return OPD_OK;
}

opd_status pointwise_infer(const opd_node *node, opd_value *const *outputs, opd_error *error)
{
    const struct formula *formula = formula_of(node);
    double constants[FORMULA_MAX_CONSTANTS];

    TRY(check_same_dtype(node, 0, SIZE_MAX, formula->dtypes, error));
    TRY(read_constants(node, constants, error));
    return pointwise_shape(node, formula->predicate ? OPD_BOOL : node->inputs[0]->dtype, outputs[0],
                           error);
}

struct application {
    const struct formula *formula;
    size_t count;
    const double *constants;
    bool is_uint64;
};

static void apply_reals(void *context, const struct row *rows)
{
    const struct application *application = context;
    double values[FORMULA_MAX_OPERANDS][ROW_MAX];

    for (size_t i = 0; i < application->count; i++) {
        row_load(&rows[i + 1], values[i]);
    }
    application->formula->reals(values, rows->length, application->constants);
    row_store(rows, values[0]);
}

static void apply_ints(void *context, const struct row *rows)
{
    const struct application *application = context;
    int64_t values[FORMULA_MAX_OPERANDS][ROW_MAX];

    for (size_t i = 0; i < application->count; i++) {
        row_load_ints(&rows[i + 1], values[i]);
    }
    if (application->is_uint64 && application->formula->uints) {
        application->formula->uints((uint64_t(*)[ROW_MAX])values, rows->length,
                                    application->constants);
    } else {
        application->formula->ints(values, rows->length, application->constants);
    }
    row_store_ints(rows, values[0]);
}

void pointwise_apply(const opd_call *call, const opd_tensor *const *tensors, size_t count,
                     const double *constants)
{
    struct application application = {formula_of(call->node), count, constants,
                                      call->inputs[0]->dtype == OPD_UINT64};
    bool exact = application.formula->ints != NULL;

    for (size_t i = 0; i < call->input_count; i++) {
        exact = exact && !(call->inputs[i] && dtype_is_float(call->inputs[i]->dtype));
    }
    for_each_row(call->host, tensors, count + 1, exact ? apply_ints : apply_reals, &application);
}

opd_status pointwise_run(const opd_call *call, opd_error *error)
{
    const opd_tensor *tensors[FORMULA_MAX_OPERANDS + 1] = {call->outputs[0]};
    double constants[FORMULA_MAX_CONSTANTS] = {0};
    int shift = legacy_broadcast_shift(call->node);
    opd_tensor shifted;

    TRY(read_constants(call->node, constants, error));
    for (size_t i = 0; i < call->input_count; i++) {
        tensors[i + 1] = call->inputs[i];
    }
    if (shift > 0) {
        shifted = *call->inputs[1];
        while (shift-- > 0) {
            shifted.shape[shifted.rank++] = 1;
        }
        tensors[2] = &shifted;
    }
    pointwise_apply(call, tensors, call->input_count, constants);
    return OPD_OK;
}
