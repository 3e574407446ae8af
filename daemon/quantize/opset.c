#include "daemon/quantize/opset.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/quantize/onnx_edit.h"

enum {
    OLDEST_OPSET = 7,
    TARGET_OPSET = 13,
    TARGET_IR = 7,
    FIRST_IR_WITH_CONSTANT_INITIALIZERS = 4,
};

enum operand_form {
    DROPPED,
    INTS,
    ONE_INT,
    FLOATS,
    SCALAR
};

/* Attributes that an opset removed, most often for an input. */
static const struct removed_attribute {
    const char *op;
    const char *name;
    int64_t opset;
    enum operand_form form;
    size_t input;
} removed_attributes[] = {
    {"BatchNormalization", "spatial", 9, DROPPED, 0},
    {"Upsample", "scales", 9, FLOATS, 1},
    {"Slice", "starts", 10, INTS, 1},
    {"Slice", "ends", 10, INTS, 2},
    {"Slice", "axes", 10, INTS, 3},
    {"TopK", "k", 10, ONE_INT, 1},
    {"Clip", "min", 11, SCALAR, 1},
    {"Clip", "max", 11, SCALAR, 2},
    {"Pad", "pads", 11, INTS, 1},
    {"Pad", "value", 11, SCALAR, 2},
    {"Dropout", "ratio", 12, DROPPED, 0},
    {"ReduceSum", "axes", 13, INTS, 1},
    {"Split", "split", 13, INTS, 1},
    {"Squeeze", "axes", 13, INTS, 1},
    {"Unsqueeze", "axes", 13, INTS, 1},
};

struct raising {
    struct onnx_edit edit;
    int64_t opset;
    const Onnx__Node *refused;
};

static bool has_op(const Onnx__Node *node, const char *op)
{
    return strcmp(node->op, op) == 0;
}

static char *add_operand(struct onnx_edit *edit, const Onnx__Node *node,
                         const Onnx__Attribute *attribute, enum operand_form form)
{
    char *name = edit_name(edit, node->outputs[0], attribute->name);
    int64_t ints = (int64_t)attribute->n_ints;
    int64_t floats = (int64_t)attribute->n_floats;

    switch (form) {
    case INTS:
        return edit_add_tensor(edit, name, ONNX_INT64, 1, &ints, attribute->ints);
    case ONE_INT:
        return edit_add_tensor(edit, name, ONNX_INT64, 1, &(int64_t){1}, &attribute->one_int);
    case FLOATS:
        return edit_add_tensor(edit, name, ONNX_FLOAT, 1, &floats, attribute->floats);
    default:
        return edit_add_tensor(edit, name, ONNX_FLOAT, 0, NULL, &attribute->one_float);
    }
}

static void move_attributes(struct raising *raising, Onnx__Node *node)
{
    for (size_t i = 0; i < COUNT_OF(removed_attributes); i++) {
        const struct removed_attribute *rule = &removed_attributes[i];
        const Onnx__Attribute *attribute = raising->opset < rule->opset && has_op(node, rule->op)
                                               ? edit_take_attribute(node, rule->name)
                                               : NULL;

        if (attribute && rule->form != DROPPED) {
            edit_set_input(&raising->edit, node, rule->input,
                           add_operand(&raising->edit, node, attribute, rule->form));
        }
    }
}

static void raise_resize(struct onnx_edit *edit, Onnx__Node *node)
{
    node->op = "Resize";
    edit_set_input(edit, node, 2, node->inputs[1]);
    edit_set_input(edit, node, 1, "");
    edit_add_string(edit, node, "coordinate_transformation_mode", "asymmetric");
    edit_add_string(edit, node, "nearest_mode", "floor");
}

static const Onnx__Attribute *find_attribute(const Onnx__Node *node, const char *name)
{
    for (size_t i = 0; i < node->n_attributes; i++) {
        if (strcmp(node->attributes[i]->name, name) == 0) {
            return node->attributes[i];
        }
    }
    return NULL;
}

/* The old ones work on all the axes from `axis` on, and the new ones on that axis alone. */
static void raise_softmax(struct onnx_edit *edit, const Onnx__Node *old, int64_t axis)
{
    char *output = old->outputs[0];
    char *shape = edit_name(edit, output, "shape");
    char *rows = edit_name(edit, output, "rows");
    char *result = edit_name(edit, output, "flat");

    edit_add_node(edit, "Shape", old->inputs[0], shape);
    edit_add_int(edit, edit_add_node(edit, "Flatten", old->inputs[0], rows), "axis", axis);
    edit_add_node(edit, old->op, rows, result);

    Onnx__Node *reshape = edit_add_node(edit, "Reshape", result, output);
    edit_set_input(edit, reshape, 1, shape);
    if (reshape) {
        reshape->name = old->name;
    }
}

/* Whether it uses something that opset 13 no longer has. */
static bool has_no_successor(const Onnx__Node *node)
{
    const Onnx__Attribute *mode = find_attribute(node, "coordinate_transformation_mode");
    const Onnx__Attribute *spatial = find_attribute(node, "spatial");

    return (mode && strcmp(mode->one_string, "tf_half_pixel_for_nn") == 0) ||
           (spatial && spatial->one_int == 0) || find_attribute(node, "directions");
}

static void raise_node(struct raising *raising, const Onnx__Node *old)
{
    const Onnx__Attribute *axis = find_attribute(old, "axis");
    struct onnx_edit *edit = &raising->edit;

    if (!is_onnx_domain(old->domain) || old->n_inputs == 0 || old->n_outputs == 0) {
        edit_copy_node(edit, old);
        return;
    }
    if ((has_op(old, "Softmax") || has_op(old, "LogSoftmax") || has_op(old, "Hardmax")) &&
        (!axis || axis->one_int != -1)) {
        raise_softmax(edit, old, axis ? axis->one_int : 1);
        return;
    }
    Onnx__Node *node = edit_copy_node(edit, old);
    if (!node) {
        return;
    }
    raising->refused = has_no_successor(old) ? old : raising->refused;
    move_attributes(raising, node);
    if (node->n_inputs == 2 &&
        (has_op(node, "Upsample") || (has_op(node, "Resize") && raising->opset < 11))) {
        raise_resize(edit, node);
    } else if (has_op(node, "Scatter")) {
        node->op = "ScatterElements";
    }
}

static bool raise_graph(void *context, Onnx__Graph *graph)
{
    struct raising *raising = context;

    for (size_t i = 0; i < graph->n_nodes; i++) {
        raise_node(raising, graph->nodes[i]);
    }
    edit_apply(&raising->edit, graph);
    return true;
}

/* The first files had to list initializers as inputs, which now would make them variables. */
static bool unlist_initializers(void *context, Onnx__Graph *graph)
{
    struct map constants = {0};
    size_t count = graph->n_inputs;
    bool done = true;

    (void)context;
    for (size_t i = 0; i < graph->n_initializers; i++) {
        done &= names_add(&constants, graph->initializers[i]->name);
    }
    graph->n_inputs = 0;
    for (size_t i = 0; i < count; i++) {
        graph->inputs[graph->n_inputs] = graph->inputs[i];
        graph->n_inputs += !names_have(&constants, graph->inputs[i]->name);
    }
    map_fini(&constants);
    return done;
}

opd_status opset_raise(struct onnx_file *file, opd_error *error)
{
    Onnx__Model *model = file->model;
    struct raising raising = {.opset = 1};

    for (size_t i = 0; i < model->n_opsets; i++) {
        Onnx__Opset *opset = model->opsets[i];

        if (is_onnx_domain(opset->domain)) {
            raising.opset = opset->version > raising.opset ? opset->version : raising.opset;
            opset->version = opset->version < TARGET_OPSET ? TARGET_OPSET : opset->version;
        }
    }
    if (model->ir_version < FIRST_IR_WITH_CONSTANT_INITIALIZERS &&
        !visit_graphs(model->graph, unlist_initializers, NULL)) {
        return FAIL_NO_MEMORY(error);
    }
    model->has_ir_version = true;
    model->ir_version = model->ir_version < TARGET_IR ? TARGET_IR : model->ir_version;
    if (raising.opset >= TARGET_OPSET) {
        return OPD_OK;
    }
    edit_init(&raising.edit, &file->pool, model->graph);
    (void)visit_graphs(model->graph, raise_graph, &raising);
    if (!edit_fini(&raising.edit)) {
        return FAIL_NO_MEMORY(error);
    }
    if (raising.opset < OLDEST_OPSET || model->n_functions > 0 || raising.refused) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "its %s cannot be raised from opset %" PRId64 " to %d, which scales for "
                        "each channel need; export it again with a newer opset",
                        raising.refused          ? raising.refused->op
                        : model->n_functions > 0 ? "functions"
                                                 : "nodes",
                        raising.opset, TARGET_OPSET);
    }
    return OPD_OK;
}
