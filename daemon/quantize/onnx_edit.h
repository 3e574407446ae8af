/* Makes a new list of nodes for a graph of a file. A lack of memory is sticky: functions then give
 * NULL and take it, and the caller checks once. */
#ifndef QUANTIZE_ONNX_EDIT_H
#define QUANTIZE_ONNX_EDIT_H

#include "daemon/quantize/onnx_file.h"

enum onnx_type {
    ONNX_FLOAT = 1,
    ONNX_UINT8 = 2,
    ONNX_INT8 = 3,
    ONNX_INT64 = 7,
};

struct onnx_edit {
    struct pool *pool;
    struct map names; /* all that the model has */
    Onnx__Graph made; /* its nodes and initializers */
    bool failed;
};

void edit_init(struct onnx_edit *edit, struct pool *pool, Onnx__Graph *main_graph);

/* Returns whether all went well. */
bool edit_fini(struct onnx_edit *edit);

/* Replaces the graph's nodes with those made since the last call, and adds the initializers. The
 * graph's own arrays are left as they were. */
void edit_apply(struct onnx_edit *edit, Onnx__Graph *graph);

/* A name that is new to the model. */
char *edit_name(struct onnx_edit *edit, const char *base, const char *suffix);

/* Adds an initializer, which borrows `data`, and returns its name. */
char *edit_add_tensor(struct onnx_edit *edit, char *name, enum onnx_type type, int rank,
                      const int64_t *shape, const void *data);

/* These append a node. That of the first has one output, and the second's is a copy to change. */
Onnx__Node *edit_add_node(struct onnx_edit *edit, const char *op, char *input, char *output);
Onnx__Node *edit_copy_node(struct onnx_edit *edit, const Onnx__Node *original);

/* Any inputs that the node lacks before this one are absent. */
void edit_set_input(struct onnx_edit *edit, Onnx__Node *node, size_t index, char *name);
void edit_add_int(struct onnx_edit *edit, Onnx__Node *node, const char *name, int64_t value);
void edit_add_string(struct onnx_edit *edit, Onnx__Node *node, const char *name, const char *value);

/* Removes an attribute, and returns it, or NULL if there is none. */
const Onnx__Attribute *edit_take_attribute(Onnx__Node *node, const char *name);

#endif
