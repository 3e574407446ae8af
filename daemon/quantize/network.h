/* A float model as the quantiser sees it: its layers, and what is known of each tensor. */
#ifndef QUANTIZE_NETWORK_H
#define QUANTIZE_NETWORK_H

#include "daemon/engine/passes/passes.h"
#include "daemon/quantize/histogram.h"
#include "daemon/quantize/onnx_file.h"

/* How a node stands to 8-bit tensors. */
enum node_role {
    ROLE_FLOAT,     /* such as Softmax, norms and attention, and all that the file does not name */
    ROLE_LAYER,     /* a convolution or a matrix product, with constant weights */
    ROLE_AFFINE,    /* a scale or shift by constants, which joins the layer before it */
    ROLE_POINTWISE, /* any other function of one tensor, which joins that layer's epilogue */
    ROLE_MOVE,      /* it only moves or compares elements, and so keeps their scale */
    ROLE_COMBINE,   /* a sum or product of two tensors, or an average */
};

/* Why a layer stays in float. */
enum float_cause {
    FLOAT_NOT,
    FLOAT_ASKED,
    FLOAT_HEAD,
    FLOAT_SOFTMAX,
    FLOAT_SMALL,
    FLOAT_NOT_FINITE,
    FLOAT_SENSITIVE,
};

struct quant_layer {
    const struct node *node;
    enum float_cause float_cause;
    bool is_last; /* no other layer computes with its result */

    /* The weights are [channels][depth][taps], or [depth][channels][taps] if transposed. */
    bool is_convolution;
    bool transposed;
    int64_t channels;
    int64_t depth;
    int64_t taps;
    int64_t groups;

    /* From calibration. The sums are by input channel, each over `positions` elements. */
    double *sums;
    double positions;

    /* From weights.h. */
    int8_t *integers;
    float *scales;
    float *bias; /* corrected; or NULL to keep the node's own */
    double work; /* its share of the model's */
};

struct quant_node {
    enum node_role role;
    const Onnx__Node *proto;   /* NULL if it is not in the file's main graph */
    struct quant_layer *layer; /* or NULL */
    bool on_integers;          /* from placement.h */
};

struct quant_tensor {
    struct float_histogram *histogram; /* if it is observed */
    bool has_range;
    struct uint8_range range;
    size_t root; /* the tensor of which it is a pointwise function, or itself */

    /* From placement.h. */
    bool wanted;    /* an int8 layer reads it, or what integer nodes make of it */
    bool available; /* an integer kernel can write it */
    bool rounded;
    bool read_in_float;
    size_t leader; /* towards the tensor whose scale it shares */
    struct uint8_range shared_range;
};

struct network {
    struct graph graph;       /* with its constants folded; its pool holds the arrays below */
    struct map by_output;     /* from the name of a file's node's first output to its quant_node */
    struct quant_node *nodes; /* by index */
    struct quant_tensor *tensors; /* by id */
    struct quant_layer *layers;
    size_t layer_count;
};

/* For a file whose opset has yet to be raised. Fails for a model that is quantised already, or has
 * no layer. Call network_fini() whatever the result. */
opd_status network_init(struct network *network, const struct onnx_file *file,
                        const struct folding *folding, opd_error *error);
void network_fini(struct network *network);

/* NULL if that input is absent, constant, or a parameter such as Reshape's shape. */
struct value *network_operand(const struct network *network, const struct node *node, size_t index);

static inline struct quant_tensor *network_tensor(const struct network *network,
                                                  const struct value *value)
{
    return &network->tensors[value->id];
}

#endif
