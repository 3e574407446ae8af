/* ScatterElements and ScatterND. They work in place where they can, and of two updates to one place
 * the last stays. */
#include "plugins/common/arguments.h"
#include "plugins/simd/index/indexed_copy.h"

struct scatter {
    struct indexed_copy updates;
    struct indexed_copy data; /* to the output, unless that is the same memory */
};

static opd_status read_combination(const opd_node *node, int *combination, opd_error *error)
{
    static const char *const names[] = {"none", "add", "mul", "max", "min", NULL};

    if (check_choice(node, "reduction", names, combination, NULL) ||
        (*combination != COMBINE_REPLACE && node->inputs[0]->dtype != OPD_FLOAT32)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "it reduces only float32, and not to a mean");
    }
    return OPD_OK;
}

static opd_status supports(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    const opd_value *indices = call->node->inputs[1];
    int lists = 0;
    int combination;
    opd_status status = read_combination(call->node, &combination, error);

    for (int axis = 0; node_is(call->node, "ScatterND") && axis < indices->rank - 1; axis++) {
        lists += indices->shape[axis] > 1;
    }
    if (lists > 1 && call->signature->inputs[2].density == OPD_STRIDED) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "tuples on several axes need contiguous updates");
    }
    return status ? status : indexed_copy_supports(call, estimate, error);
}

static opd_status bind(opd_call *call, opd_error *error)
{
    const opd_tensor *output = call->outputs[0];
    struct scatter scatter = {.updates = {.scatters = true}};
    int combination = COMBINE_REPLACE;

    (void)read_combination(call->node, &combination, NULL);
    scatter.updates.combination = (enum combination)combination;
    if (node_is(call->node, "ScatterND")) {
        indexed_copy_by_tuples(&scatter.updates, call->inputs[2], output, call->inputs[1]);
    } else {
        scatter.updates.first_axis = node_axis(call->node, 0);
        indexed_copy_by_elements(&scatter.updates, call->inputs[2], output, call->inputs[1]);
    }
    for (int axis = 0; axis < output->rank; axis++) {
        loops_add(&scatter.data.loops,
                  (struct loop){output->shape[axis],
                                {output->strides[axis], call->inputs[0]->strides[axis]}});
    }
    indexed_copy_finish(&scatter.updates, call);
    indexed_copy_finish(&scatter.data, call);
    return binding_new(call, &scatter, sizeof scatter, error);
}

static opd_status run(const opd_call *call, opd_error *error)
{
    struct scatter *scatter = call->binding;
    opd_call first = *call;

    if (call->inputs[0]->data != call->outputs[0]->data) {
        first.binding = &scatter->data;
        parallel_for_execute(&first, &scatter->data.work);
    }
    return indexed_copy_run(call, error);
}

#define DATA                                                                                       \
    {                                                                                              \
        .dtypes = OPD_ALL_DTYPES, .density = OPD_STRIDED, .flags = OPD_OPERAND_IN_PLACE            \
    }

static const opd_signature element_signatures[] = {
    {INPUTS(DATA, INDEX_VIEW, ANY_VIEW), OUTPUTS(ANY_VIEW)},
};

/* The loops follow the updates' memory, and two tuples anywhere may name the same place. */
static const opd_signature tuple_signatures[] = {
    {INPUTS(DATA, INDEX_VIEW, ANY_VIEW), OUTPUTS(ANY_VIEW)},
    {INPUTS(DATA, INDEX_VIEW, {.dtypes = OPD_ALL_DTYPES, .density = OPD_PITCHED}),
     OUTPUTS(ANY_VIEW)},
};

/* clang-format off */
#define SCATTER(op, array) \
    {PARALLEL_KERNEL("indexed_copy", op), SIGNATURES(array), .supports = supports, .bind = bind, \
     .run = run}
/* clang-format on */

static const opd_kernel kernels[] = {
    SCATTER("Scatter", element_signatures),
    SCATTER("ScatterElements", element_signatures),
    SCATTER("ScatterND", tuple_signatures),
};

DEFINE_TABLE(scatter, kernels);
