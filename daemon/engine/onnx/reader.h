/* What the parts of the ONNX reader share. */
#ifndef ONNX_READER_H
#define ONNX_READER_H

#include "daemon/base/memory.h"
#include "daemon/engine/graph/flow.h"
#include "daemon/engine/onnx/files.h"
#include "daemon/engine/onnx/wire.h"
#include "proto/messages/interface.h"

struct function {
    const Onnx__Function *proto;
    struct function *next_used;
    bool used;
    bool active; /* it is being inlined */
};

struct onnx_reader {
    struct graph *graph; /* the model's, or the subgraph that is being read */
    int subgraph_depth;
    const struct registry *registry;
    const Onnx__Model *model;
    struct files files;
    struct map functions;
    size_t inlined_bytes;
    struct pool pool; /* ends with the reading, unlike the graph's */
    opd_error *error;
};

/* The names of the main graph, of a subgraph, or of one call of a function. */
struct scope {
    struct map symbols;
    const struct scope *caller; /* these three are NULL outside functions */
    const Onnx__Node *call;
    const Onnx__Function *function;
    const char *prefix; /* of its nodes' and values' names in the graph */
    int depth;
};

/* What a node's operator turns out to be. */
struct resolved_op {
    int32_t opset;
    bool constant;
    const struct declaration *declaration;
    struct function *function;
    const struct expander *expander; /* whose declaration that is */
};

/* ---- operators.c ---- */

/* Indexes the model's functions, and fails with all the operators that are missing. */
opd_status operators_check(struct onnx_reader *reader);

/* `within` is the function that holds the node, or NULL. */
struct resolved_op operators_resolve(const struct onnx_reader *reader, const Onnx__Function *within,
                                     const Onnx__Node *node);

/* ---- scope.c ---- */

/* What a name stands for. One member is set at first. */
struct symbol {
    struct value *value;
    const Onnx__Tensor *initializer; /* until its first use, which reads it */
    struct pending_node *producer; /* which has yet to be read; scope_set() then gives the value */
};

opd_status scope_define(struct onnx_reader *reader, struct scope *scope, const char *name,
                        struct symbol symbol);
opd_status scope_define_initializers(struct onnx_reader *reader, struct scope *scope,
                                     const Onnx__Graph *graph);
struct symbol *scope_symbol(const struct scope *scope, const char *name); /* or NULL */

/* Gives NULL for "", and for an input that a function's caller left out. */
opd_status scope_find(struct onnx_reader *reader, struct scope *scope, const char *name,
                      struct value **value);

void scope_set(struct scope *scope, const char *name, struct value *value);

/* A name for the graph, which tells the calls of one function apart but need not be unique, and a
 * new value that has such a name. NULL when memory is short. */
const char *scope_full_name(struct onnx_reader *reader, const struct scope *scope,
                            const char *name);
struct value *scope_add_value(struct onnx_reader *reader, const struct scope *scope,
                              const char *name);

/* Counts memory that inlining takes, which a small file could otherwise multiply without end. */
opd_status scope_count_bytes(struct onnx_reader *reader, const struct scope *scope, size_t bytes);

/* ---- nodes.c ---- */

/* Adds the nodes to the graph in an order that runs, and their outputs to the scope. */
opd_status nodes_read(struct onnx_reader *reader, struct scope *scope, Onnx__Node *const *nodes,
                      size_t count);

/* ---- subgraphs.c ---- */

struct names {
    char **items;
    size_t count;
};

/* Appends the names that the node's subgraphs take from outside. False when memory is short. */
bool subgraphs_list_captures(struct pool *pool, const Onnx__Node *node, struct names *captured);

/* Finishes a checked node of the host's own, and adds what its subgraphs capture to its inputs. */
opd_status subgraphs_read(struct onnx_reader *reader, struct scope *scope, const Onnx__Node *proto,
                          struct node *node);

/* ---- attributes.c ---- */

opd_status attributes_read(struct onnx_reader *reader, const struct scope *scope,
                           const Onnx__Node *proto, struct node *node);

/* Makes `value` the result of a Constant node. */
opd_status attributes_read_constant(struct onnx_reader *reader, const struct scope *scope,
                                    const Onnx__Node *proto, struct value *value);

/* ---- tensors.c ---- */

/* `what` and `name` go into the message for a type that opd lacks. */
opd_status tensor_dtype(int32_t type, const char *what, const char *name, opd_dtype *dtype,
                        opd_error *error);
opd_status tensor_read(struct onnx_reader *reader, const Onnx__Tensor *tensor, struct value *value);

/* Only finds the file of its external data, if it has any, which thereby joins a new snapshot. */
opd_status tensor_find_file(struct onnx_reader *reader, const Onnx__Tensor *tensor);

/* ---- ports.c ---- */

opd_status ports_read_inputs(struct onnx_reader *reader, struct scope *scope,
                             struct interface *interface);
opd_status ports_read_outputs(struct onnx_reader *reader, struct scope *scope,
                              struct interface *interface);

#endif
