#include "daemon/quantize/observer.h"

#include <opd/tensor.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/engine/model/run.h"

struct observed {
    struct value *const *values;
    size_t count;
};

static bool is_same(const struct value *value, const struct value *wanted)
{
    return strcmp(value->base.name, wanted->base.name) == 0 &&
           (value->base.consumer_count > 0 || (value->base.flags & OPD_VALUE_OUTPUT));
}

/* The id settles it where a function's inner names repeat. */
static struct value *find_value(const struct graph *graph, const struct value *wanted)
{
    if (wanted->id < graph->value_count && is_same(graph->values[wanted->id], wanted)) {
        return graph->values[wanted->id];
    }
    for (size_t id = 0; id < graph->value_count; id++) {
        if (is_same(graph->values[id], wanted)) {
            return graph->values[id];
        }
    }
    return NULL;
}

static opd_status replace_outputs(struct model *model, void *context, opd_error *error)
{
    const struct observed *observed = context;
    struct graph *graph = &model->graph;
    struct port *ports = pool_allocate(&graph->pool, observed->count, sizeof *ports);

    if (!ports) {
        return FAIL_NO_MEMORY(error);
    }
    graph->outputs = NULL;
    graph->output_count = 0;
    for (size_t i = 0; i < observed->count; i++) {
        struct value *value = find_value(graph, observed->values[i]);

        if (!value) {
            return OPD_FAIL(error, OPD_UNAVAILABLE, "the file has changed while it was in use");
        }
        if (!graph_add_output(graph, value)) {
            return FAIL_NO_MEMORY(error);
        }
        ports[i] = (struct port){.name = value->base.name, .rank = PORT_FREE};
    }
    model->interface.outputs = ports;
    model->interface.output_count = observed->count;
    return graph_link(graph, error);
}

opd_status observer_load(struct model **model, struct engine *engine, const char *path,
                         struct value *const *values, size_t count, opd_error *error)
{
    if (!(*model = model_new(engine))) {
        return FAIL_NO_MEMORY(error);
    }
    (*model)->amend = replace_outputs;
    (*model)->amend_context = &(struct observed){values, count};
    (*model)->waking = true;

    opd_status status = model_load(*model, &(struct onnx_source){.path = path}, NULL, error);
    if (status) {
        model_free(*model);
        *model = NULL;
    }
    return status;
}

static opd_status visit_output(struct run *run, size_t index, tensor_visitor *visit, void *context,
                               opd_error *error)
{
    opd_tensor from = run_output(run, index);
    size_t count = (size_t)opd_shape_count(from.rank, from.shape);
    void *data = memory_allocate(size_multiply(count, sizeof(float)));
    opd_tensor tensor;
    opd_status status = data ? opd_tensor_init(&tensor, data, OPD_FLOAT32, from.rank, from.shape,
                                               OPD_CONTIGUOUS, error)
                             : FAIL_NO_MEMORY(error);

    if (!status) {
        run_scatter(run, index, &tensor, &from);
        status = visit(context, index, &tensor) ? OPD_OK : FAIL_NO_MEMORY(error);
    }
    memory_free(data);
    return status;
}

opd_status observer_run(struct model *model, const opd_tensor *inputs, tensor_visitor *visit,
                        void *context, opd_error *error)
{
    struct query query = {.inputs = inputs};
    struct run run;

    for (size_t rank = 0; rank < COUNT_OF(query.formats); rank++) {
        query.formats[rank] = OPD_FORMAT_ANY;
    }
    opd_status status = run_begin(&run, model, &query, (struct run_options){0}, error);
    for (size_t i = 0; !status && i < model->graph.input_count; i++) {
        run_gather(&run, i, &inputs[i], 0);
    }
    status = status ? status : run_steps(&run, error);
    status = status ? status : run_finish(&run, error);
    for (size_t i = 0; !status && i < model->graph.output_count; i++) {
        if (run_output_value(&run, i).dtype == OPD_FLOAT32) {
            status = visit_output(&run, i, visit, context, error);
        }
    }
    run_end(&run);
    engine_trim(model->engine, SIZE_MAX);
    return status;
}
