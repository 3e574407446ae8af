#include "daemon/quantize/network.h"

#include <string.h>

#include "daemon/engine/onnx/onnx.h"
#include "proto/util/text.h"

/* Each name stands between spaces. */
static const char quantized_ops[] =
    " QuantizeLinear DequantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul QGemm"
    " ConvInteger MatMulInteger MatMulIntegerToFloat DynamicQuantizeMatMul MatMulNBits ";
static const char arithmetic_ops[] = " Add Sub Mul Div ";
static const char pointwise_ops[] = " Relu LeakyRelu PRelu Clip Sigmoid HardSigmoid HardSwish Swish"
                                    " Gelu Erf Tanh Mish Softplus Elu ";
static const char moving_ops[] = " Concat Split Slice MaxPool Resize Upsample Reshape Transpose"
                                 " Flatten Squeeze Unsqueeze DepthToSpace SpaceToDepth ";
/* What they read only says where, or how many. The second do so with all but their first input. */
static const char selecting_ops[] = " Shape Size TopK ArgMax NonMaxSuppression NonZero ";
static const char sampling_ops[] = " RoiAlign GridSample ";

static bool is_among(const char *op, const char *ops)
{
    char word[32];

    return snprintf(word, sizeof word, " %s ", op) < (int)sizeof word && strstr(ops, word);
}

static bool has_no_quantized_op(void *found, Onnx__Graph *graph)
{
    for (size_t i = 0; i < graph->n_nodes; i++) {
        if (is_among(graph->nodes[i]->op, quantized_ops)) {
            *(const char **)found = graph->nodes[i]->op;
            return false;
        }
    }
    return true;
}

struct value *network_operand(const struct network *network, const struct node *node, size_t index)
{
    enum node_role role = network->nodes[node->index].role;
    struct value *input = node_in(node, index);
    bool takes_many = role != ROLE_LAYER && (role != ROLE_MOVE || node_has_op(node, "Concat"));

    return input && !input->constant && (index == 0 || takes_many) ? input : NULL;
}

/* ---- Layers ---- */

static bool read_layer(struct quant_layer *layer, const struct node *node)
{
    const struct value *weights = node_in(node, 1);
    bool is_gemm = node_has_op(node, "Gemm");

    *layer = (struct quant_layer){
        .node = node,
        .is_convolution = is_among(node->base.op, " Conv ConvTranspose "),
        .transposed = !node_has_op(node, "Conv") && !node_int_attribute(node, "transB", 0),
        .groups = node_int_attribute(node, "group", 1),
    };
    if ((!layer->is_convolution && !is_gemm && !node_has_op(node, "MatMul")) ||
        !weights->constant || node_in(node, 0)->constant || weights->base.dtype != OPD_FLOAT32 ||
        value_bytes(weights) == 0 ||
        (layer->is_convolution ? weights->base.rank < 3 : weights->base.rank != 2)) {
        return false;
    }
    layer->channels = weights->base.shape[layer->transposed];
    layer->depth = weights->base.shape[!layer->transposed];
    layer->taps = opd_shape_count(weights->base.rank - 2, weights->base.shape + 2);
    /* No axis of a grouped ConvTranspose's weights is that of its output channels. */
    return layer->groups >= 1 && layer->channels % layer->groups == 0 &&
           !(layer->transposed && layer->groups > 1) && !node_int_attribute(node, "transA", 0);
}

static bool follows_softmax(const struct network *network, const struct value *value)
{
    const struct node *node = node_of(value->base.producer);

    while (node && network->nodes[node->index].role == ROLE_MOVE) {
        node = node_of(node_in(node, 0)->base.producer);
    }
    return node_has_op(node, "Softmax");
}

static bool find_last_layers(struct network *network)
{
    struct graph *graph = &network->graph;
    bool *feeds_layer = pool_allocate(&graph->pool, graph->value_count, sizeof *feeds_layer);

    for (size_t i = graph->node_count; feeds_layer && i-- > 0;) {
        const struct node *node = graph->nodes[i];
        struct quant_layer *layer = network->nodes[i].layer;
        size_t inputs = is_among(node->base.op, selecting_ops)  ? 0
                        : is_among(node->base.op, sampling_ops) ? 1
                                                                : node->base.input_count;
        bool feeds = false;

        for (size_t j = 0; j < node->base.output_count; j++) {
            feeds |= feeds_layer[node_out(node, j)->id];
        }
        if (layer && layer->float_cause != FLOAT_SOFTMAX) {
            layer->is_last = !feeds;
            feeds = true;
        }
        for (size_t j = 0; feeds && j < inputs; j++) {
            if (node_in(node, j)) {
                feeds_layer[node_in(node, j)->id] = true;
            }
        }
    }
    return feeds_layer != NULL;
}

/* ---- The other nodes ---- */

static enum node_role arithmetic_role(const struct network *network, const struct node *node)
{
    const struct value *a = node_in(node, 0);
    const struct value *b = node_in(node, 1);

    if (a->constant || b->constant) {
        return ROLE_AFFINE;
    }
    if (network_tensor(network, a)->root == network_tensor(network, b)->root) {
        return ROLE_POINTWISE;
    }
    return is_among(node->base.op, " Add Mul ") ? ROLE_COMBINE : ROLE_FLOAT;
}

static enum node_role find_role(const struct network *network, const struct node *node)
{
    const char *op = node->base.op;

    if (is_among(op, arithmetic_ops)) {
        return arithmetic_role(network, node);
    }
    if (is_among(op, moving_ops)) {
        return node_has_op(node, "MaxPool") && node->base.output_count > 1 ? ROLE_FLOAT : ROLE_MOVE;
    }
    return is_among(op, pointwise_ops)               ? ROLE_POINTWISE
           : node_has_op(node, "BatchNormalization") ? ROLE_AFFINE
           : node_has_op(node, "AveragePool")        ? ROLE_COMBINE
                                                     : ROLE_FLOAT;
}

static void describe_node(struct network *network, const struct node *node, const Onnx__Node *proto)
{
    struct quant_node *described = &network->nodes[node->index];
    struct quant_layer *layer = &network->layers[network->layer_count];

    described->proto = proto;
    if (read_layer(layer, node)) {
        described->role = ROLE_LAYER;
        described->layer = layer;
        layer->float_cause = follows_softmax(network, node_in(node, 0)) ? FLOAT_SOFTMAX : FLOAT_NOT;
        network->layer_count++;
        return;
    }
    described->role = find_role(network, node);
    if (described->role == ROLE_AFFINE || described->role == ROLE_POINTWISE) {
        const struct value *input = node_in(node, node_in(node, 0)->constant ? 1 : 0);

        network_tensor(network, node_out(node, 0))->root = network_tensor(network, input)->root;
    }
}

/* The nodes that functions and ONNX Runtime's own operators expand to have none in the file. */
static bool describe_nodes(struct network *network, const Onnx__Graph *file)
{
    struct map protos = {0};
    bool done = true;

    for (size_t i = 0; i < file->n_nodes; i++) {
        Onnx__Node *proto = file->nodes[i];

        if (proto->n_outputs > 0 && is_onnx_domain(proto->domain)) {
            done &= map_put(&protos, proto->outputs[0], strlen(proto->outputs[0]), proto);
        }
    }
    for (size_t i = 0; i < network->graph.node_count; i++) {
        const struct node *node = network->graph.nodes[i];
        const char *name = node_out(node, 0)->base.name;
        const Onnx__Node *proto = name[0] ? map_find(&protos, name, strlen(name)) : NULL;

        if (proto && node_has_op(node, proto->op) && proto->n_inputs >= node->base.input_count) {
            describe_node(network, node, proto);
            done &= map_put(&network->by_output, name, strlen(name), &network->nodes[i]);
        }
    }
    map_fini(&protos);
    return done;
}

opd_status network_init(struct network *network, const struct onnx_file *file,
                        const struct folding *folding, opd_error *error)
{
    struct graph *graph = &network->graph;
    struct interface interface = {0};
    const char *op;

    *network = (struct network){0};
    if (!visit_graphs(file->model->graph, has_no_quantized_op, (void *)&op)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "it is quantised already, since it has a %s node; give the float model",
                        op);
    }
    if (onnx_read(graph, &interface, folding->registry, &file->source, error) ||
        fold_constants(folding, graph, error)) {
        return error->status;
    }
    network->nodes = pool_allocate(&graph->pool, graph->node_count, sizeof *network->nodes);
    network->layers = pool_allocate(&graph->pool, graph->node_count, sizeof *network->layers);
    network->tensors = pool_allocate(&graph->pool, graph->value_count, sizeof *network->tensors);
    if (!network->nodes || !network->layers || !network->tensors) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t id = 0; id < graph->value_count; id++) {
        network->tensors[id].root = id;
    }
    if (!describe_nodes(network, file->model->graph) || !find_last_layers(network)) {
        return FAIL_NO_MEMORY(error);
    }
    if (network->layer_count == 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "it has nothing to quantise: no Conv, ConvTranspose, Gemm or MatMul with "
                        "float32 weights, outside functions and subgraphs");
    }
    return OPD_OK;
}

void network_fini(struct network *network)
{
    map_fini(&network->by_output);
    graph_fini(&network->graph);
}
