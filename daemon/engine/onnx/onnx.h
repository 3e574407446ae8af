/* Reads an ONNX file into a graph. The file is not trusted. */
#ifndef ONNX_ONNX_H
#define ONNX_ONNX_H

#include "daemon/engine/graph/graph.h"
#include "daemon/engine/onnx/files.h"
#include "proto/messages/interface.h"

/* Fills an empty graph, linked, with model-local functions inlined and Constant nodes turned into
 * constants. Large constants stay in their files. The interface gets its inputs and outputs, in
 * the graph's order and from the graph's pool. Call graph_fini() whatever the result. */
opd_status onnx_read(struct graph *graph, struct interface *interface,
                     const struct registry *registry, const struct onnx_source *source,
                     opd_error *error);

/* Only makes the snapshot, for a worker elsewhere that may have plugins which this one lacks. */
opd_status onnx_snapshot(const struct onnx_source *source, opd_error *error);

#endif
