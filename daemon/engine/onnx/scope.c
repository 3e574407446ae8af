/* The names of tensors, in each graph and in each call of a function. */
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/engine/onnx/reader.h"

enum {
    MAX_INLINED_BYTES = 256 << 20,
    MAX_PREFIXED_NAME = 256,
};

struct symbol *scope_symbol(const struct scope *scope, const char *name)
{
    return map_find(&scope->symbols, name, strlen(name));
}

opd_status scope_define(struct onnx_reader *reader, struct scope *scope, const char *name,
                        struct symbol symbol)
{
    if (!name[0]) {
        return OPD_OK;
    }
    if (scope_symbol(scope, name)) {
        return OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT, "tensor \"%.200s\" is defined twice",
                        name);
    }
    struct symbol *copy = pool_copy(&reader->pool, &symbol, 1, sizeof symbol);
    if (!copy || !map_put(&scope->symbols, name, strlen(name), copy)) {
        return FAIL_NO_MEMORY(reader->error);
    }
    return OPD_OK;
}

opd_status scope_define_initializers(struct onnx_reader *reader, struct scope *scope,
                                     const Onnx__Graph *graph)
{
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

opd_status scope_count_bytes(struct onnx_reader *reader, const struct scope *scope, size_t bytes)
{
    reader->inlined_bytes = size_add(reader->inlined_bytes, scope->function ? bytes : 0);
    if (reader->inlined_bytes > MAX_INLINED_BYTES) {
        return OPD_FAIL(reader->error, OPD_TOO_LARGE,
                        "the model's functions expand to more than the limit of %d MiB",
                        MAX_INLINED_BYTES >> 20);
    }
    return OPD_OK;
}

const char *scope_full_name(struct onnx_reader *reader, const struct scope *scope, const char *name)
{
    char text[MAX_PREFIXED_NAME];
    bool prefixed = scope->prefix[0] && name[0] &&
                    snprintf(text, sizeof text, "%s/%s", scope->prefix, name) < (int)sizeof text;

    return pool_string(&reader->graph->pool, prefixed ? text : name);
}

struct value *scope_add_value(struct onnx_reader *reader, const struct scope *scope,
                              const char *name)
{
    const char *copy = scope_full_name(reader, scope, name);

    return copy ? graph_add_value(reader->graph, copy) : NULL;
}

opd_status scope_find(struct onnx_reader *reader, struct scope *scope, const char *name,
                      struct value **value)
{
    struct symbol *symbol = scope_symbol(scope, name);

    *value = NULL;
    if (!symbol) {
        return name[0] ? OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT,
                                  "tensor \"%.200s\" is used, but never defined", name)
                       : OPD_OK;
    }
    if (symbol->initializer) {
        symbol->value = scope_add_value(reader, scope, name);
        if (!symbol->value) {
            return FAIL_NO_MEMORY(reader->error);
        }
        if (tensor_read(reader, symbol->initializer, symbol->value)) {
            return reader->error->status;
        }
        symbol->initializer = NULL;
    }
    *value = symbol->value;
    return OPD_OK;
}

void scope_set(struct scope *scope, const char *name, struct value *value)
{
    struct symbol *symbol = scope_symbol(scope, name);

    if (symbol) {
        symbol->value = value;
    }
}
