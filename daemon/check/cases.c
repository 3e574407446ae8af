#include "daemon/check/cases.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/check/subprocess.h"
#include "daemon/worker/jobs/attributes.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/file.h"
#include "proto/util/text.h"

enum {
    MOST_TENSORS = 12, /* inputs, and as many outputs */
};

static void *allocate(struct cases *cases, size_t count, size_t size)
{
    return must(pool_allocate(&cases->holder->graph.pool, count + 1, size));
}

/* Without `op`, the plugin's kernels must all be for one operator. */
static opd_status find_family(const struct registry *registry, const struct plugin *plugin,
                              const char *op, const char *domain, const struct family **found,
                              opd_error *error)
{
    *found = NULL;
    for (const struct family *family = registry->families; family; family = family->next) {
        const struct kernel *kernel = family->kernels;

        while (kernel && kernel->plugin != plugin) {
            kernel = kernel->next;
        }
        if (!kernel || (op && strcmp(op, family->name) != 0) ||
            (domain && registry_family(registry, domain, family->name) != family)) {
            continue;
        }
        if (*found) {
            return OPD_FAIL(
                error, OPD_INVALID_ARGUMENT,
                "the plugin has kernels for several operators; give \"%s\" in case.json",
                op ? "domain" : "op");
        }
        *found = family;
    }
    return *found ? OPD_OK
                  : OPD_FAIL(error, OPD_NOT_FOUND, "the plugin has no kernel for %s",
                             op ? op : "any such operator");
}

static opd_status read_tensors(struct cases *cases, const char *what, const msgpack_object *list,
                               opd_tensor **tensors, size_t *count, opd_error *error)
{
    if (!list || list->type != MSGPACK_OBJECT_ARRAY || list->via.array.size > MOST_TENSORS) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected at most %d %ss", MOST_TENSORS, what);
    }
    *count = list->via.array.size;
    *tensors = allocate(cases, *count, sizeof **tensors);
    for (size_t i = 0; i < *count; i++) {
        const msgpack_object *item = &list->via.array.ptr[i];

        if (item->type != MSGPACK_OBJECT_NIL &&
            unpack_tensor(item, TENSOR_IN_REQUEST, cases->size, &(*tensors)[i], error)) {
            return error_prefix(error, "%s %zu: ", what, i);
        }
    }
    return OPD_OK;
}

static opd_status read_operator(struct cases *cases, const struct plugin *plugin,
                                const msgpack_object *op, const msgpack_object *domain,
                                const msgpack_object *opset, struct given_case *item,
                                opd_error *error)
{
    const struct registry *registry = cases->holder->engine->registry;
    const char *op_name = unpack_string(op, cases->unpacked.zone);
    const char *domain_name = unpack_string(domain, cases->unpacked.zone);
    const struct family *family;
    int64_t version = OPD_OPSET_NEWEST;

    if (op && !op_name) {
        return unpack_mismatch("op", "a string", op, error);
    }
    if (domain && !domain_name) {
        return unpack_mismatch("domain", "a string", domain, error);
    }
    if (opset && (!unpack_int(opset, &version) || version < 1 || version > INT32_MAX)) {
        return unpack_mismatch("opset", "a positive integer", opset, error);
    }
    if (find_family(registry, plugin, op_name, domain_name, &family, error)) {
        return error->status;
    }
    item->opset = (int32_t)version;
    item->declaration = registry_find(registry, family->domain, family->name, item->opset);
    return item->declaration ? OPD_OK
                             : OPD_FAIL(error, OPD_NOT_FOUND, "no plugin declares %s at %s opset",
                                        family->name, opset ? "that" : "the newest");
}

static opd_status read_case(struct cases *cases, const struct plugin *plugin,
                            const msgpack_object *object, struct given_case *item, opd_error *error)
{
    enum {
        OP,
        DOMAIN,
        OPSET,
        ATTRS,
        TOLERANCE,
        KEYS
    };
    static const char *const keys[] = {"op", "domain", "opset", "attrs", "tolerance"};
    const msgpack_object *node = unpack_find(object, "node");
    const msgpack_object *field[KEYS] = {NULL};

    item->tolerance = 1;
    if (node && unpack_fields(node, keys, KEYS, false, field, error)) {
        return error_prefix(error, "case.json: ");
    }
    if (field[TOLERANCE] &&
        (!unpack_double(field[TOLERANCE], &item->tolerance) || item->tolerance < 0)) {
        return unpack_mismatch("tolerance", "a factor of 0 or more", field[TOLERANCE], error);
    }
    if (field[ATTRS] && field[ATTRS]->type != MSGPACK_OBJECT_MAP) {
        return unpack_mismatch("attrs", "a map", field[ATTRS], error);
    }
    if (read_operator(cases, plugin, field[OP], field[DOMAIN], field[OPSET], item, error) ||
        read_tensors(cases, "input", unpack_find(object, "inputs"), &item->inputs,
                     &item->input_count, error) ||
        read_tensors(cases, "output", unpack_find(object, "outputs"), &item->outputs,
                     &item->output_count, error)) {
        return error->status;
    }
    struct node holder = {.declaration = item->declaration};
    opd_status status = attributes_unpack(cases->holder, &holder, field[ATTRS], error);

    item->node = holder.base;
    return status;
}

opd_status cases_read(struct cases *cases, struct engine *engine, const struct plugin *plugin,
                      const char *path, opd_error *error)
{
    *cases = (struct cases){.holder = must(model_new(engine))};
    if (!path) {
        return OPD_OK;
    }
    if (file_load(path, PTRDIFF_MAX, &cases->message, &cases->size, error) ||
        unpack_message(&cases->unpacked, cases->message, cases->size, cases->size, error)) {
        return error->status;
    }
    const msgpack_object *list = unpack_find(&cases->unpacked.data, "cases");
    if (!list || list->type != MSGPACK_OBJECT_ARRAY) {
        return unpack_mismatch("cases", "an array", list, error);
    }
    cases->count = list->via.array.size;
    cases->items = allocate(cases, cases->count, sizeof *cases->items);
    cases->outcomes = shared_new(cases->count, sizeof *cases->outcomes);
    for (size_t i = 0; i < cases->count; i++) {
        const msgpack_object *object = &list->via.array.ptr[i];
        const char *name = unpack_string(unpack_find(object, "name"), cases->unpacked.zone);
        struct given_case *item = &cases->items[i];

        *item = (struct given_case){.name = name ? name : "", .outcome = &cases->outcomes[i]};
        if (read_case(cases, plugin, object, item, error)) {
            return error_prefix(error, "case %s: ", item->name);
        }
    }
    return OPD_OK;
}

void cases_fini(struct cases *cases)
{
    if (cases->outcomes) {
        shared_free(cases->outcomes, cases->count, sizeof *cases->outcomes);
    }
    msgpack_unpacked_destroy(&cases->unpacked);
    free(cases->message);
    model_free(cases->holder);
}

/* In the second of a pair, all inputs but the first are constants, as weights are in a model. */
static void build_case(struct sample *sample)
{
    const struct given_case *item = sample->recipe;
    const opd_operator *table = &item->declaration->table;
    struct value *inputs[MOST_TENSORS] = {NULL};

    for (size_t i = 0; i < item->input_count; i++) {
        bool is_constant = (table->value_inputs & OPD_BIT(i)) || (sample->member == 1 && i > 0);

        if (item->inputs[i].dtype != OPD_DTYPE_NONE) {
            inputs[i] = given(sample, &item->inputs[i], is_constant);
        }
    }
    for (size_t i = 0; i < item->node.attribute_count; i++) {
        set_attribute(sample, item->node.attributes[i]);
    }
    sample->domain = table->domain;
    sample->opset = item->opset;
    sample->tolerance = item->tolerance;
    sample->output_count = item->output_count;
    (void)apply(sample, table->name, item->input_count, inputs);
    expect(sample, item->outputs, item->outcome);
}

const struct generator *cases_generators(struct cases *cases, const struct family *family)
{
    struct generator *generators = allocate(cases, cases->count, sizeof *generators);
    size_t count = 0;

    for (const struct given_case *item = cases->items; item && item < cases->items + cases->count;
         item++) {
        if (item->declaration->family == family) {
            generators[count++] = (struct generator){item->name, build_case, item, 1};
        }
    }
    return generators;
}
