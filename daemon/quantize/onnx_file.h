/* An ONNX file as structs that can be changed and written again. Unlike the engine's reader, it
 * keeps every field, known or not. */
#ifndef QUANTIZE_ONNX_FILE_H
#define QUANTIZE_ONNX_FILE_H

#include "daemon/engine/onnx/reader.h"

struct onnx_file {
    Onnx__Model *model;
    struct pool pool;
    struct onnx_source source;
    struct onnx_reader reader; /* of external data, */
    struct graph data;         /* which lands here */
};

/* Call onnx_file_fini() whatever the result. */
opd_status onnx_file_read(struct onnx_file *file, const char *path, opd_error *error);
void onnx_file_fini(struct onnx_file *file);

/* Writes the model with `graph` in place of its own, as one file that needs no external data. What
 * no output depends on is left out, and is taken out of the graph's arrays. */
opd_status onnx_file_write(struct onnx_file *file, Onnx__Graph *graph, const char *path,
                           opd_error *error);

/* Calls `visit` on each subgraph of the node, at any depth, until it returns false. */
typedef bool graph_visitor(void *context, Onnx__Graph *graph);
bool visit_subgraphs(const Onnx__Node *node, graph_visitor *visit, void *context);

/* The same for the graph's nodes, and then the graph itself. */
bool visit_graphs(Onnx__Graph *graph, graph_visitor *visit, void *context);

bool is_onnx_domain(const char *domain);

/* Sets of names. False when memory is short. */
bool names_add(struct map *names, char *name);
bool names_have(const struct map *names, const char *name);

#endif
