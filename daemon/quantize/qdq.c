#include "daemon/quantize/qdq.h"

#include <string.h>

#include "daemon/quantize/onnx_edit.h"
#include "daemon/quantize/placement.h"

/* A tensor that has its two nodes. */
struct written_tensor {
    char *dequantized;
    struct uint8_rounding rounding;
};

struct qdq_writer {
    struct network *network;
    struct onnx_edit edit;
    struct written_tensor *tensors; /* by id */
};

static Onnx__Node *add_conversion(struct onnx_edit *edit, const char *op, char *input, char *scale,
                                  char *zero_point, char *output)
{
    Onnx__Node *node = edit_add_node(edit, op, input, output);

    edit_set_input(edit, node, 1, scale);
    edit_set_input(edit, node, 2, zero_point);
    return node;
}

static char *round_tensor(struct qdq_writer *writer, const struct value *value, char *name)
{
    struct written_tensor *tensor = &writer->tensors[value->id];
    struct onnx_edit *edit = &writer->edit;

    if (!tensor->dequantized) {
        *tensor = (struct written_tensor){edit_name(edit, name, "dequantized"),
                                          rounding_of(writer->network, value)};

        char *quantized = edit_name(edit, name, "quantized");
        char *scale = edit_add_tensor(edit, edit_name(edit, name, "scale"), ONNX_FLOAT, 0, NULL,
                                      &tensor->rounding.scale);
        char *zero_point = edit_add_tensor(edit, edit_name(edit, name, "zero_point"), ONNX_UINT8, 0,
                                           NULL, &tensor->rounding.zero_point);
        add_conversion(edit, "QuantizeLinear", name, scale, zero_point, quantized);
        add_conversion(edit, "DequantizeLinear", quantized, scale, zero_point, tensor->dequantized);
    }
    return tensor->dequantized;
}

static void replace_weights(struct onnx_edit *edit, const struct quant_layer *layer,
                            Onnx__Node *proto)
{
    const opd_value *weights = &node_in(layer->node, 1)->base;
    const int8_t *zeros = pool_allocate(edit->pool, (size_t)layer->channels, 1);
    const char *name = proto->inputs[1];
    char *dequantized = edit_name(edit, name, "dequantized");
    char *integers = edit_add_tensor(edit, edit_name(edit, name, "quantized"), ONNX_INT8,
                                     weights->rank, weights->shape, layer->integers);
    char *scales = edit_add_tensor(edit, edit_name(edit, name, "scale"), ONNX_FLOAT, 1,
                                   &layer->channels, layer->scales);
    char *zero_points = edit_add_tensor(edit, edit_name(edit, name, "zero_point"), ONNX_INT8, 1,
                                        &layer->channels, zeros);

    edit->failed |= !zeros;
    edit_add_int(
        edit, add_conversion(edit, "DequantizeLinear", integers, scales, zero_points, dequantized),
        "axis", layer->transposed);
    edit_set_input(edit, proto, 1, dequantized);
    if (layer->bias) {
        edit_set_input(edit, proto, 2,
                       edit_add_tensor(edit, edit_name(edit, name, "bias"), ONNX_FLOAT, 1,
                                       &layer->channels, layer->bias));
    }
}

static void write_node(struct qdq_writer *writer, Onnx__Node proto)
{
    const struct network *network = writer->network;
    const char *output = proto.n_outputs > 0 ? proto.outputs[0] : "";
    const struct quant_node *described = map_find(&network->by_output, output, strlen(output));
    const struct node *node = described ? network->graph.nodes[described - network->nodes] : NULL;

    /* Raising the opset may have put another node in its place, as it does for Softmax. */
    for (size_t i = 0; node && i < node->base.input_count; i++) {
        if (reads_rounded(network, node, i) && i < proto.n_inputs &&
            strcmp(proto.inputs[i], described->proto->inputs[i]) == 0) {
            edit_set_input(&writer->edit, &proto, i,
                           round_tensor(writer, node_in(node, i), proto.inputs[i]));
        }
    }
    if (described && described->layer && described->on_integers) {
        replace_weights(&writer->edit, described->layer, &proto);
    }
    edit_copy_node(&writer->edit, &proto);
}

opd_status qdq_write(struct network *network, struct onnx_file *file, const char *path,
                     opd_error *error)
{
    Onnx__Graph graph = *file->model->graph;
    struct qdq_writer writer = {.network = network};
    struct pool pool = {0};

    writer.tensors = pool_allocate(&pool, network->graph.value_count, sizeof *writer.tensors);
    if (!writer.tensors) {
        return FAIL_NO_MEMORY(error);
    }
    place_roundings(network);
    edit_init(&writer.edit, &pool, &graph);
    for (size_t i = 0; i < graph.n_nodes; i++) {
        write_node(&writer, *graph.nodes[i]);
    }
    edit_apply(&writer.edit, &graph);

    opd_status status = edit_fini(&writer.edit) ? onnx_file_write(file, &graph, path, error)
                                                : FAIL_NO_MEMORY(error);
    pool_fini(&pool);
    return status;
}
