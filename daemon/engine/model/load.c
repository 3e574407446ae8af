/* From a file to a model that is ready for its first request. */
#include <fcntl.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/engine/model/buckets.h"
#include "daemon/engine/model/probe.h"
#include "proto/util/text.h"

enum {
    SMALL_INPUT_ELEMENTS = 64
};

static bool is_small(const struct port *port)
{
    size_t elements = port->rank == PORT_FREE ? SIZE_MAX : 1;

    for (int axis = 0; axis < port->rank; axis++) {
        elements = size_multiply(elements, (size_t)port->shape[axis]);
    }
    return elements <= SMALL_INPUT_ELEMENTS;
}

static opd_status simplify(struct model *model, opd_error *error)
{
    struct graph *graph = &model->graph;
    bool *small = pool_allocate(&graph->pool, graph->input_count, sizeof *small);

    if (!small) {
        return FAIL_NO_MEMORY(error);
    }
    for (size_t i = 0; i < graph->input_count; i++) {
        small[i] = is_small(&model->interface.inputs[i]);
    }
    if (scale_integer_products(graph, error) || fold_constants(&model->folding, graph, error) ||
        fold_affine(graph, error) || nest_concats(graph, error)) {
        return error->status;
    }
    return stages_cut(graph, small, &model->stages, &model->stage_count, error);
}

opd_status model_load(struct model *model, const struct onnx_source *source, const char *scratch,
                      opd_error *error)
{
    int fd = scratch ? open(scratch, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600) : -1;

    model->folding.spill = fd < 0 ? NULL : store_new(fd);
    model->widens = true;
    model->plans.weights.cache = model->engine->weight_cache;
    model_reload_tuning(model);
    if (onnx_read(&model->graph, &model->interface, model->engine->registry, source, error)) {
        /* The disk may have been too full for the snapshot, and the load will be tried again. */
        if (error->status == OPD_UNAVAILABLE && model->engine->weight_cache) {
            weight_cache_yield_space(model->engine->weight_cache);
        }
        return error->status;
    }
    if ((model->amend && model->amend(model, model->amend_context, error)) ||
        simplify(model, error) || model_probe(model, error) ||
        (model->sample && model_warm(model, model->sample, error))) {
        return error_prefix(error, "%s: ", source->path);
    }
    model_pin_plans(model, false);
    return OPD_OK;
}

struct model_bytes model_measure(struct model *model)
{
    const struct weights *weights = &model->plans.weights;

    (void)pthread_mutex_lock(&model->plans.lock);
    struct model_bytes bytes = {model->graph.pool.bytes + plan_set_bytes(&model->plans) +
                                    weights->private_bytes,
                                weights->shared_bytes};
    for (size_t i = 0; i < model->graph.value_count; i++) {
        const struct constant *constant = model->graph.values[i]->constant;

        bytes.own += constant && constant->data ? constant->bytes : 0;
    }
    (void)pthread_mutex_unlock(&model->plans.lock);
    return bytes;
}
