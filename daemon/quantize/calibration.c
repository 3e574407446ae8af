#include "daemon/quantize/calibration.h"

#include "daemon/quantize/observer.h"
#include "daemon/quantize/pictures.h"
#include "daemon/quantize/placement.h"
#include "proto/util/text.h"

/* Reading a weight or an input from memory takes about as long as this many products. */
#define READ_WORK 16

struct calibration {
    struct network *network;
    struct value **values;
    size_t value_count;
};

static bool observe(struct calibration *calibration, struct value *value)
{
    struct quant_tensor *tensor = network_tensor(calibration->network, value);
    struct pool *pool = &calibration->network->graph.pool;

    tensor->histogram = pool_allocate(pool, 1, sizeof *tensor->histogram);
    return tensor->histogram &&
           POOL_APPEND(pool, calibration->values, calibration->value_count, value);
}

/* Layers that later turn out to stay in float only make the rounded tensors fewer. */
static bool choose_tensors(struct calibration *calibration)
{
    struct network *network = calibration->network;
    struct graph *graph = &network->graph;
    bool done = true;

    for (size_t id = 0; id < graph->value_count; id++) {
        network->tensors[id].has_range = true;
    }
    place_roundings(network);
    for (size_t id = 0; id < graph->value_count; id++) {
        network->tensors[id].has_range = false;
        done &= !network->tensors[id].rounded || observe(calibration, graph->values[id]);
    }
    for (size_t i = 0; i < network->layer_count; i++) {
        struct quant_layer *layer = &network->layers[i];
        size_t inputs = (size_t)(layer->depth * layer->groups);

        layer->sums = pool_allocate(&graph->pool, inputs, sizeof(double));
        done &= layer->sums != NULL;
    }
    return done;
}

static void add_sums(struct quant_layer *layer, const opd_tensor *input)
{
    int axis = layer->is_convolution ? 1 : input->rank - 1;
    int64_t outer = opd_shape_count(axis, input->shape);
    int64_t inner = opd_shape_count(input->rank - axis - 1, input->shape + axis + 1);
    const float *x = input->data;

    /* A layer whose result is not observed has not run, so nothing has checked its input. */
    if (axis < 0 || axis >= input->rank || input->shape[axis] != layer->depth * layer->groups) {
        return;
    }
    for (int64_t i = 0; i < outer; i++) {
        for (int64_t channel = 0; channel < input->shape[axis]; channel++) {
            double sum = 0;

            for (const float *end = x + inner; x < end; x++) {
                sum += *x;
            }
            layer->sums[channel] += sum;
        }
    }
    layer->positions += (double)(outer * inner);
}

static bool add_tensor(void *context, size_t index, const opd_tensor *elements)
{
    const struct calibration *calibration = context;
    const struct network *network = calibration->network;
    const struct value *value = calibration->values[index];
    struct quant_tensor *tensor = network_tensor(network, value);

    histogram_add(tensor->histogram, elements->data,
                  (size_t)opd_shape_count(elements->rank, elements->shape));
    tensor->has_range = true;
    for (size_t i = 0; i < value->base.consumer_count; i++) {
        const struct node *node = node_of(value->base.consumers[i]);

        if (network->nodes[node->index].layer && node_in(node, 0) == value) {
            add_sums(network->nodes[node->index].layer, elements);
        }
    }
    return true;
}

static opd_status run_pictures(struct quantizer *quantizer, struct calibration *calibration,
                               opd_error *error)
{
    struct model *model;
    opd_status status = observer_load(&model, quantizer->engine, quantizer->file.source.path,
                                      calibration->values, calibration->value_count, error);

    for (size_t i = 0; !status && i < quantizer->picture_count; i++) {
        const char *path = quantizer->pictures[i];
        struct pool pool = {0};
        opd_tensor *inputs;

        quantizer_tell_progress(quantizer, "Calibrating", i, quantizer->picture_count);
        if (picture_load_inputs(quantizer->engine->host, &quantizer->interface, path, &pool,
                                &inputs, error) ||
            observer_run(model, inputs, add_tensor, calibration, error)) {
            status = error_prefix(error, "with %s: ", path);
        }
        pool_fini(&pool);
    }
    model_free(model);
    return status;
}

static void share_out_work(struct network *network, size_t pictures)
{
    double total = 0;

    for (size_t i = 0; i < network->layer_count; i++) {
        struct quant_layer *layer = &network->layers[i];
        const opd_attribute *strides = node_find_attribute(layer->node, "strides");
        double weights = (double)(layer->channels * layer->depth * layer->taps);
        double positions = layer->positions / (double)pictures;
        double inputs = positions * (double)(layer->depth * layer->groups);

        for (size_t axis = 0; strides && !layer->transposed && axis < strides->count; axis++) {
            positions /= (double)strides->ints[axis];
        }
        layer->work = positions * weights + READ_WORK * (weights + inputs);
        total += layer->work;
    }
    for (size_t i = 0; i < network->layer_count; i++) {
        network->layers[i].work /= total;
    }
}

opd_status calibrate(struct quantizer *quantizer, opd_error *error)
{
    struct network *network = &quantizer->network;
    struct calibration calibration = {.network = network};

    if (!choose_tensors(&calibration)) {
        return FAIL_NO_MEMORY(error);
    }
    if (calibration.value_count > 0 && run_pictures(quantizer, &calibration, error)) {
        return error->status;
    }
    for (size_t i = 0; i < calibration.value_count; i++) {
        struct quant_tensor *tensor = network_tensor(network, calibration.values[i]);

        tensor->has_range &= histogram_is_finite(tensor->histogram);
        if (tensor->has_range) {
            tensor->range = histogram_best_range(tensor->histogram);
        }
    }
    share_out_work(network, quantizer->picture_count);
    return OPD_OK;
}
