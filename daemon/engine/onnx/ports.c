/* The model's inputs and outputs. */
#include <string.h>

#include "daemon/engine/onnx/reader.h"

static opd_status read_shape(struct onnx_reader *reader, const Onnx__Shape *shape, const char *what,
                             struct port *port)
{
    if (shape->n_axes > OPD_MAX_RANK) {
        return OPD_FAIL(reader->error, OPD_UNSUPPORTED,
                        "%s \"%.200s\" has rank %zu; the limit is %d", what, port->name,
                        shape->n_axes, OPD_MAX_RANK);
    }
    port->rank = (int)shape->n_axes;
    for (int i = 0; i < port->rank; i++) {
        const Onnx__Axis *axis = shape->axes[i];

        if (axis->has_size && axis->size >= 0) {
            port->shape[i] = axis->size;
            continue;
        }
        port->shape[i] = PORT_FREE;
        port->axis_names[i] = pool_string(&reader->graph->pool, axis->name[0] ? axis->name : "?");
        if (!port->axis_names[i]) {
            return FAIL_NO_MEMORY(reader->error);
        }
    }
    return OPD_OK;
}

static opd_status read_port(struct onnx_reader *reader, const Onnx__Port *proto, const char *what,
                            struct port *port)
{
    const Onnx__Type *type = proto->type;
    const Onnx__TensorType *tensor = type ? type->tensor : NULL;

    port->name = pool_string(&reader->graph->pool, proto->name);
    port->rank = PORT_FREE;
    if (!port->name) {
        return FAIL_NO_MEMORY(reader->error);
    }
    if (!port->name[0]) {
        return OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT, "an %s has no name", what);
    }
    if (type && (type->sequence || type->map || type->sparse || type->option)) {
        return OPD_FAIL(reader->error, OPD_UNSUPPORTED, "%s \"%.200s\" is %s; expected a tensor",
                        what, port->name,
                        type->sequence ? "a sequence"
                        : type->map    ? "a map"
                        : type->sparse ? "sparse"
                                       : "optional");
    }
    if (tensor && tensor->type &&
        tensor_dtype(tensor->type, what, port->name, &port->dtype, reader->error)) {
        return reader->error->status;
    }
    return tensor && tensor->shape ? read_shape(reader, tensor->shape, what, port) : OPD_OK;
}

static opd_status add_input(struct onnx_reader *reader, const Onnx__Port *proto, struct port *port)
{
    if (read_port(reader, proto, "input", port)) {
        return reader->error->status;
    }
    if (!port->dtype) {
        return OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT, "input \"%.200s\" has no dtype",
                        port->name);
    }
    struct value *value = graph_add_value(reader->graph, port->name);
    return value && graph_add_input(reader->graph, value) ? OPD_OK : FAIL_NO_MEMORY(reader->error);
}

opd_status ports_read_inputs(struct onnx_reader *reader, struct scope *scope,
                             struct interface *interface)
{
    const Onnx__Graph *proto = reader->model->graph;
    struct graph *graph = reader->graph;
    size_t count = 0;

    /* Old files list every initializer as an input too. */
    for (size_t i = 0; i < proto->n_inputs; i++) {
        count += !scope_symbol(scope, proto->inputs[i]->name);
    }
    interface->inputs = pool_allocate(&graph->pool, count, sizeof *interface->inputs);
    interface->input_count = count;
    if (!interface->inputs) {
        return FAIL_NO_MEMORY(reader->error);
    }
    for (size_t i = 0; i < proto->n_inputs; i++) {
        if (!scope_symbol(scope, proto->inputs[i]->name) &&
            add_input(reader, proto->inputs[i], &interface->inputs[graph->input_count])) {
            return reader->error->status;
        }
    }
    for (size_t i = 0; i < count; i++) {
        if (scope_define(reader, scope, interface->inputs[i].name,
                         (struct symbol){.value = graph->inputs[i]})) {
            return reader->error->status;
        }
    }
    return OPD_OK;
}

static opd_status add_output(struct onnx_reader *reader, struct scope *scope,
                             const Onnx__Port *proto, struct port *port)
{
    struct value *value;

    if (read_port(reader, proto, "output", port) || scope_find(reader, scope, port->name, &value)) {
        return reader->error->status;
    }
    if (!value) {
        return OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT,
                        "output \"%.200s\" is left without a value by a function", port->name);
    }
    return graph_add_output(reader->graph, value) ? OPD_OK : FAIL_NO_MEMORY(reader->error);
}

opd_status ports_read_outputs(struct onnx_reader *reader, struct scope *scope,
                              struct interface *interface)
{
    const Onnx__Graph *proto = reader->model->graph;
    struct graph *graph = reader->graph;
    struct map seen = {0};
    opd_status status = OPD_OK;

    if (proto->n_outputs == 0) {
        return OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT, "the model has no output");
    }
    interface->outputs = pool_allocate(&graph->pool, proto->n_outputs, sizeof *interface->outputs);
    if (!interface->outputs) {
        return FAIL_NO_MEMORY(reader->error);
    }
    for (size_t i = 0; !status && i < proto->n_outputs; i++) {
        Onnx__Port *port = proto->outputs[i];

        /* A reply is a map, so it holds each name once. */
        if (!map_find(&seen, port->name, strlen(port->name))) {
            status = map_put(&seen, port->name, strlen(port->name), port)
                         ? add_output(reader, scope, port, &interface->outputs[graph->output_count])
                         : FAIL_NO_MEMORY(reader->error);
        }
    }
    interface->output_count = graph->output_count;
    map_fini(&seen);
    return status;
}
