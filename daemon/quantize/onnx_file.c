#include "daemon/quantize/onnx_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/engine/graph/narrow_integers.h"

enum {
    LOCATION_EXTERNAL = 1
};

bool is_onnx_domain(const char *domain)
{
    return !domain[0] || strcmp(domain, "ai.onnx") == 0;
}

bool names_add(struct map *names, char *name)
{
    return map_put(names, name, strlen(name), name);
}

bool names_have(const struct map *names, const char *name)
{
    return map_find(names, name, strlen(name)) != NULL;
}

bool visit_subgraphs(const Onnx__Node *node, graph_visitor *visit, void *context)
{
    bool go_on = true;

    for (size_t i = 0; go_on && i < node->n_attributes; i++) {
        const Onnx__Attribute *attribute = node->attributes[i];

        go_on = !attribute->graph || visit_graphs(attribute->graph, visit, context);
        for (size_t j = 0; go_on && j < attribute->n_graphs; j++) {
            go_on = visit_graphs(attribute->graphs[j], visit, context);
        }
    }
    return go_on;
}

bool visit_graphs(Onnx__Graph *graph, graph_visitor *visit, void *context)
{
    for (size_t i = 0; i < graph->n_nodes; i++) {
        if (!visit_subgraphs(graph->nodes[i], visit, context)) {
            return false;
        }
    }
    return visit(context, graph);
}

/* ---- Reading ---- */

static void *allocate(void *pool, size_t bytes)
{
    return pool_allocate(pool, bytes, 1);
}

static void keep(void *pool, void *memory)
{
    (void)pool;
    (void)memory;
}

static opd_status unpack_whole(struct onnx_file *file, struct store *store, opd_error *error)
{
    struct constant *bytes = constant_new_stored(store, 0, store->size);
    opd_status status = bytes ? constant_pin(bytes, error) : FAIL_NO_MEMORY(error);

    if (!status) {
        file->model = onnx__model__unpack(&(ProtobufCAllocator){allocate, keep, &file->pool},
                                          bytes->bytes, bytes->data);
        constant_unpin(bytes);
    }
    constant_release(bytes);
    if (!status && (!file->model || !file->model->graph)) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "the file is damaged, or does not fit into memory");
    }
    return status;
}

opd_status onnx_file_read(struct onnx_file *file, const char *path, opd_error *error)
{
    struct onnx_reader *reader = &file->reader;

    *file = (struct onnx_file){.source.path = path, .reader.graph = &file->data};
    /* protobuf-c trusts its input, so the engine's scan goes first. */
    bool failed = files_open(&reader->files, &file->source, error) ||
                  wire_read(reader->files.model, &reader->pool, &reader->model, error) ||
                  unpack_whole(file, reader->files.model, error);
    return failed ? error->status : OPD_OK;
}

void onnx_file_fini(struct onnx_file *file)
{
    graph_fini(&file->data);
    files_fini(&file->reader.files);
    pool_fini(&file->reader.pool);
    pool_fini(&file->pool);
}

/* ---- Leaving out what is unused ---- */

static bool add_inputs(struct map *used, const Onnx__Node *node)
{
    bool added = true;

    for (size_t i = 0; i < node->n_inputs; i++) {
        added &= !node->inputs[i][0] || names_add(used, node->inputs[i]);
    }
    return added;
}

static bool add_outputs(struct map *used, const Onnx__Graph *graph)
{
    bool added = true;

    for (size_t i = 0; i < graph->n_outputs; i++) {
        added &= names_add(used, graph->outputs[i]->name);
    }
    return added;
}

static bool add_uses(void *used, Onnx__Graph *graph)
{
    bool added = add_outputs(used, graph);

    for (size_t i = 0; i < graph->n_nodes; i++) {
        added &= add_inputs(used, graph->nodes[i]);
    }
    return added;
}

static bool is_used(const struct map *used, const Onnx__Node *node)
{
    for (size_t i = 0; i < node->n_outputs; i++) {
        if (names_have(used, node->outputs[i])) {
            return true;
        }
    }
    return false;
}

/* One pass finds them all, unless the file's nodes are out of order. */
static bool find_used(struct map *used, const Onnx__Graph *graph)
{
    bool added = add_outputs(used, graph);

    for (size_t known = 0; added && known < used->count;) {
        known = used->count;
        for (size_t i = graph->n_nodes; added && i-- > 0;) {
            const Onnx__Node *node = graph->nodes[i];

            added = !is_used(used, node) ||
                    (add_inputs(used, node) && visit_subgraphs(node, add_uses, used));
        }
    }
    return added;
}

static bool remove_unused(Onnx__Graph *graph)
{
    Onnx__Graph before = *graph;
    struct map used = {0};
    struct map removed = {0};
    bool done = find_used(&used, graph);

    graph->n_nodes = graph->n_initializers = graph->n_inputs = 0;
    for (size_t i = 0; i < before.n_nodes; i++) {
        graph->nodes[graph->n_nodes] = before.nodes[i];
        graph->n_nodes += is_used(&used, before.nodes[i]);
    }
    for (size_t i = 0; i < before.n_initializers; i++) {
        if (names_have(&used, before.initializers[i]->name)) {
            graph->initializers[graph->n_initializers++] = before.initializers[i];
        } else {
            done &= names_add(&removed, before.initializers[i]->name);
        }
    }
    for (size_t i = 0; i < before.n_inputs; i++) {
        graph->inputs[graph->n_inputs] = before.inputs[i];
        graph->n_inputs += !names_have(&removed, before.inputs[i]->name);
    }
    map_fini(&used);
    map_fini(&removed);
    return done;
}

/* ---- Taking in external data ---- */

static opd_status inline_tensor(struct onnx_reader *reader, Onnx__Tensor *tensor)
{
    if (!tensor || tensor->data_location != LOCATION_EXTERNAL) {
        return OPD_OK;
    }
    if (narrow_bits(tensor->type) > 0) {
        return OPD_FAIL(reader->error, OPD_UNSUPPORTED,
                        "tensor \"%.200s\" has external data of fewer than 8 bits", tensor->name);
    }
    struct value *value = graph_add_value(reader->graph, tensor->name);
    if (!value) {
        return FAIL_NO_MEMORY(reader->error);
    }
    if (tensor_read(reader, tensor, value) || value_hold_data(value, reader->error)) {
        return reader->error->status;
    }
    tensor->raw_data = (ProtobufCBinaryData){value_bytes(value), value->constant->data};
    tensor->has_raw_data = true;
    tensor->has_data_location = false;
    tensor->data_location = 0;
    tensor->n_external_data = 0;
    return OPD_OK;
}

static bool inline_tensors(void *reader, Onnx__Graph *graph)
{
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < graph->n_initializers; i++) {
        status = inline_tensor(reader, graph->initializers[i]);
    }
    for (size_t i = 0; i < graph->n_nodes; i++) {
        for (size_t j = 0; !status && j < graph->nodes[i]->n_attributes; j++) {
            status = inline_tensor(reader, graph->nodes[i]->attributes[j]->tensor);
        }
    }
    return !status;
}

/* ---- Writing ---- */

struct file_buffer {
    ProtobufCBuffer base;
    FILE *file;
};

static void append(ProtobufCBuffer *buffer, size_t size, const uint8_t *data)
{
    if (size > 0) {
        (void)fwrite(data, 1, size, ((struct file_buffer *)buffer)->file);
    }
}

static opd_status save(const Onnx__Model *model, const char *path, opd_error *error)
{
    if (onnx__model__get_packed_size(model) > INT32_MAX) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "even quantised it would pass 2 GiB, the limit of one ONNX file");
    }
    struct file_buffer buffer = {{append}, fopen(path, "wbe")};
    if (buffer.file) {
        (void)onnx__model__pack_to_buffer(model, &buffer.base);
        bool written = !ferror(buffer.file);

        if (fclose(buffer.file) == 0 && written) {
            return OPD_OK;
        }
    }
    return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot write %s: %s", path, strerror(errno));
}

opd_status onnx_file_write(struct onnx_file *file, Onnx__Graph *graph, const char *path,
                           opd_error *error)
{
    Onnx__Model model = *file->model;

    model.graph = graph;
    file->reader.error = error;
    if (!remove_unused(graph)) {
        return FAIL_NO_MEMORY(error);
    }
    bool inlined = visit_graphs(graph, inline_tensors, &file->reader);
    for (size_t i = 0; inlined && i < model.n_functions; i++) {
        Onnx__Graph body = {.nodes = model.functions[i]->nodes,
                            .n_nodes = model.functions[i]->n_nodes};

        inlined = visit_graphs(&body, inline_tensors, &file->reader);
    }
    return inlined ? save(&model, path, error) : error->status;
}
