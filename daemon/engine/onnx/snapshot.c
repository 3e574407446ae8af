/* Copies a model and all of its external data, knowing nothing of its operators. */
#include "daemon/engine/onnx/onnx.h"
#include "daemon/engine/onnx/reader.h"
#include "proto/util/text.h"

static opd_status copy_graph(struct onnx_reader *reader, const Onnx__Graph *graph);

static opd_status copy_attributes(struct onnx_reader *reader, Onnx__Attribute *const *attributes,
                                  size_t count)
{
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < count; i++) {
        const Onnx__Attribute *attribute = attributes[i];

        status = attribute->tensor ? tensor_find_file(reader, attribute->tensor) : OPD_OK;
        status = status || !attribute->graph ? status : copy_graph(reader, attribute->graph);
        for (size_t j = 0; !status && j < attribute->n_graphs; j++) {
            status = copy_graph(reader, attribute->graphs[j]);
        }
    }
    return status;
}

static opd_status copy_nodes(struct onnx_reader *reader, Onnx__Node *const *nodes, size_t count)
{
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < count; i++) {
        status = copy_attributes(reader, nodes[i]->attributes, nodes[i]->n_attributes);
    }
    return status;
}

static opd_status copy_graph(struct onnx_reader *reader, const Onnx__Graph *graph)
{
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < graph->n_initializers; i++) {
        status = tensor_find_file(reader, graph->initializers[i]);
    }
    return status ? status : copy_nodes(reader, graph->nodes, graph->n_nodes);
}

static opd_status copy_model(struct onnx_reader *reader)
{
    opd_status status = copy_graph(reader, reader->model->graph);

    for (size_t i = 0; !status && i < reader->model->n_functions; i++) {
        const Onnx__Function *function = reader->model->functions[i];

        status = copy_attributes(reader, function->defaults, function->n_defaults);
        status = status ? status : copy_nodes(reader, function->nodes, function->n_nodes);
    }
    return status;
}

opd_status onnx_snapshot(const struct onnx_source *source, opd_error *error)
{
    struct onnx_reader reader = {.error = error};
    bool existed = false;
    bool failed = files_open(&reader.files, source, error) ||
                  wire_read(reader.files.model, &reader.pool, &reader.model, error) ||
                  copy_model(&reader) || files_commit(&reader.files, &existed, error);

    pool_fini(&reader.pool);
    files_fini(&reader.files);
    return failed && !existed ? error_prefix(error, "%s: ", source->path) : OPD_OK;
}
