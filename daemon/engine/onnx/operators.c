/* Which operator or function each node means, and the report of those that mean nothing here. */
#include <inttypes.h>
#include <string.h>

#include "daemon/engine/onnx/expand.h"
#include "daemon/engine/onnx/reader.h"
#include "proto/util/text.h"

enum {
    KEY_BYTES = 1024,
    FIRST_IR_WITH_OPSETS = 3,
};

struct key {
    char text[KEY_BYTES];
    size_t size; /* 0 if the names are too long */
};

struct survey {
    struct onnx_reader *reader;
    struct function *pending; /* used, and not yet surveyed */
    struct map reported;
    opd_error list; /* of the names in `reported` */
    bool blocked;
    bool out_of_memory;
};

static void make_key(struct key *key, const char *domain, const char *name, const char *overload)
{
    int size =
        snprintf(key->text, KEY_BYTES, "%s%c%s%c%s", plain_domain(domain), 0, name, 0, overload);

    key->size = size > 0 && size < KEY_BYTES ? (size_t)size : 0;
}

static const Onnx__Opset *find_opset(Onnx__Opset *const *opsets, size_t count, const char *domain)
{
    const Onnx__Opset *found = NULL;

    for (size_t i = 0; i < count; i++) {
        if (strcmp(plain_domain(opsets[i]->domain), domain) == 0 &&
            (!found || opsets[i]->version > found->version)) {
            found = opsets[i];
        }
    }
    return found;
}

struct resolved_op operators_resolve(const struct onnx_reader *reader, const Onnx__Function *within,
                                     const Onnx__Node *node)
{
    const char *domain = plain_domain(node->domain);
    const Onnx__Opset *opset = within ? find_opset(within->opsets, within->n_opsets, domain) : NULL;
    struct resolved_op resolved = {.opset = 1};

    opset = opset ? opset : find_opset(reader->model->opsets, reader->model->n_opsets, domain);
    if (opset) {
        resolved.opset = opset->version > 0 && opset->version < INT32_MAX ? opset->version : 0;
    }
    resolved.constant = !domain[0] && strcmp(node->op, "Constant") == 0;
    resolved.declaration = domain[0] ? NULL : flow_find(node->op, resolved.opset);
    if (!resolved.declaration) {
        resolved.declaration = registry_find(reader->registry, domain, node->op, resolved.opset);
    }
    if (!resolved.constant && !resolved.declaration) {
        struct key key;

        make_key(&key, domain, node->op, node->overload);
        resolved.function = map_find(&reader->functions, key.text, key.size);
        resolved.expander = resolved.function ? NULL : expander_find(domain, node->op);
        resolved.declaration = resolved.expander ? &resolved.expander->declaration : NULL;
    }
    return resolved;
}

static opd_status index_functions(struct onnx_reader *reader)
{
    for (size_t i = 0; i < reader->model->n_functions; i++) {
        const Onnx__Function *proto = reader->model->functions[i];
        struct key key;

        make_key(&key, proto->domain, proto->name, proto->overload);
        if (key.size == 0 || map_find(&reader->functions, key.text, key.size)) {
            return OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT, "function \"%.200s\" %s",
                            proto->name, key.size ? "is defined twice" : "has too long a name");
        }
        const char *text = pool_copy(&reader->pool, key.text, key.size, 1);
        struct function *function = pool_allocate(&reader->pool, 1, sizeof *function);
        if (!text || !function || !map_put(&reader->functions, text, key.size, function)) {
            return FAIL_NO_MEMORY(reader->error);
        }
        function->proto = proto;
    }
    return OPD_OK;
}

static void report(struct survey *survey, const Onnx__Node *node, int32_t opset)
{
    struct onnx_reader *reader = survey->reader;
    const char *domain = plain_domain(node->domain);
    const struct family *family = registry_family(reader->registry, domain, node->op);
    char version[32] = "";
    char name[256];

    survey->blocked |= strcmp(domain, "com.microsoft.nchwc") == 0;
    if (family && family->declarations) {
        (void)snprintf(version, sizeof version, " (at opset %" PRId32 ")", opset);
    }
    (void)snprintf(name, sizeof name, "%.100s%s%.100s%s", domain, domain[0] ? "::" : "",
                   node->op[0] ? node->op : "\"\"", version);
    if (map_find(&survey->reported, name, strlen(name))) {
        return;
    }
    error_append(&survey->list, "%s%s", survey->reported.count ? ", " : "", name);
    char *copy = pool_string(&reader->pool, name);
    survey->out_of_memory |= !copy || !map_put(&survey->reported, copy, strlen(name), copy);
}

/* Recurses into subgraphs, whose depth the scan of the file has bounded. */
static void survey_nodes(struct survey *survey, const Onnx__Function *within,
                         Onnx__Node *const *nodes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct resolved_op resolved = operators_resolve(survey->reader, within, nodes[i]);

        if (resolved.function && !resolved.function->used) {
            resolved.function->used = true;
            resolved.function->next_used = survey->pending;
            survey->pending = resolved.function;
        }
        if (!resolved.constant && !resolved.declaration && !resolved.function) {
            report(survey, nodes[i], resolved.opset);
        }
        for (size_t j = 0; j < nodes[i]->n_attributes; j++) {
            const Onnx__Attribute *attribute = nodes[i]->attributes[j];

            if (attribute->graph) {
                survey_nodes(survey, within, attribute->graph->nodes, attribute->graph->n_nodes);
            }
            for (size_t k = 0; k < attribute->n_graphs; k++) {
                survey_nodes(survey, within, attribute->graphs[k]->nodes,
                             attribute->graphs[k]->n_nodes);
            }
        }
    }
}

static opd_status check_known(Onnx__Opset *const *opsets, size_t count, opd_error *error)
{
    const Onnx__Opset *opset = find_opset(opsets, count, "");

    return opset ? registry_check_opset(opset->version, error) : OPD_OK;
}

static opd_status check_opsets(const struct onnx_reader *reader)
{
    const Onnx__Model *model = reader->model;
    bool needed = model->n_opsets == 0;

    for (size_t i = 0; i < model->graph->n_nodes; i++) {
        needed |= !plain_domain(model->graph->nodes[i]->domain)[0];
    }
    if (needed && model->ir_version >= FIRST_IR_WITH_OPSETS &&
        !find_opset(model->opsets, model->n_opsets, "")) {
        return OPD_FAIL(reader->error, OPD_INVALID_ARGUMENT,
                        "the file is cut off or damaged: it names no opset for ONNX's operators");
    }
    return check_known(model->opsets, model->n_opsets, reader->error);
}

opd_status operators_check(struct onnx_reader *reader)
{
    struct survey survey = {.reader = reader};
    opd_error *error = reader->error;

    if (check_opsets(reader) || index_functions(reader)) {
        return error->status;
    }
    survey_nodes(&survey, NULL, reader->model->graph->nodes, reader->model->graph->n_nodes);
    while (survey.pending) {
        const Onnx__Function *function = survey.pending->proto;

        if (check_known(function->opsets, function->n_opsets, error)) {
            map_fini(&survey.reported);
            return error_prefix(error, "function \"%.200s\": ", function->name);
        }
        survey.pending = survey.pending->next_used;
        survey_nodes(&survey, function, function->nodes, function->n_nodes);
    }
    size_t missing = survey.reported.count;
    map_fini(&survey.reported);
    if (survey.out_of_memory) {
        return FAIL_NO_MEMORY(error);
    }
    if (survey.blocked) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "ONNX Runtime saved the model in a blocked layout for one kind of CPU "
                        "(com.microsoft.nchwc); serve the original file, or save it again with "
                        "graph_optimization_level set to ORT_ENABLE_EXTENDED or lower");
    }
    if (missing == 0) {
        return OPD_OK;
    }
    opd_error_set(error, OPD_UNSUPPORTED,
                  "the model needs %zu operator%s that no plugin has: ", missing,
                  missing == 1 ? "" : "s");
    error_append(error, "%s", survey.list.message);
    return OPD_UNSUPPORTED;
}
