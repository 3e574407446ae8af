#include "daemon/engine/onnx/onnx.h"

#include "daemon/engine/onnx/reader.h"
#include "proto/util/text.h"

static opd_status define_initializers(struct onnx_reader *reader, struct scope *scope)
{
    const Onnx__Graph *graph = reader->model->graph;

    if (graph->n_sparse_initializers > 0) {
        return OPD_FAIL(reader->error, OPD_UNSUPPORTED,
                        "the model has sparse initializers; save them as dense tensors");
    }
    for (size_t i = 0; i < graph->n_initializers; i++) {
        const Onnx__Tensor *tensor = graph->initializers[i];

        if (scope_define(reader, scope, tensor->name, (struct symbol){.initializer = tensor})) {
            return reader->error->status;
        }
    }
    return OPD_OK;
}

static opd_status read_model(struct graph *graph, struct interface *interface,
                             const struct registry *registry, const struct onnx_source *source,
                             bool *existed, opd_error *error)
{
    struct onnx_reader reader = {.graph = graph, .registry = registry, .error = error};
    struct scope scope = {.prefix = ""};
    bool failed =
        files_open(&reader.files, source, error) ||
        wire_read(reader.files.model, &reader.pool, &reader.model, error) ||
        operators_check(&reader) || define_initializers(&reader, &scope) ||
        ports_read_inputs(&reader, &scope, interface) ||
        nodes_read(&reader, &scope, reader.model->graph->nodes, reader.model->graph->n_nodes) ||
        ports_read_outputs(&reader, &scope, interface) || graph_link(graph, error) ||
        files_commit(&reader.files, existed, error);

    map_fini(&scope.symbols);
    map_fini(&reader.functions);
    pool_fini(&reader.pool);
    files_fini(&reader.files);
    return failed ? error_prefix(error, "%s: ", source->path) : OPD_OK;
}

opd_status onnx_read(struct graph *graph, struct interface *interface,
                     const struct registry *registry, const struct onnx_source *source,
                     opd_error *error)
{
    bool existed = false;
    opd_status status = read_model(graph, interface, registry, source, &existed, error);

    /* The user's file may have changed in between, and all workers must serve the same model. */
    if (existed) {
        graph_fini(graph);
        status = read_model(graph, interface, registry, source, &existed, error);
    }
    return status;
}
