#include "daemon/worker/jobs/op_cache.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/worker/jobs/attributes.h"
#include "proto/msgpack/unpack.h"

enum {
    CACHE_BYTES = 4 << 20,
    MOST_OUTPUTS = 4096
};

static void unreference(struct op_entry *entry)
{
    if (--entry->references == 0) {
        model_free(entry->model);
        msgpack_sbuffer_destroy(&entry->key);
        free(entry);
    }
}

static void evict_oldest(struct op_cache *cache)
{
    struct op_entry *entry = cache->oldest;

    cache->oldest = entry->next;
    cache->bytes -= entry->bytes;
    map_remove(&cache->by_key, entry->key.data, entry->key.size);
    unreference(entry);
}

void op_cache_release(struct op_cache *cache, struct op_entry *entry)
{
    (void)pthread_mutex_lock(&cache->lock);
    unreference(entry);
    (void)pthread_mutex_unlock(&cache->lock);
}

void op_cache_clear(struct op_cache *cache)
{
    (void)pthread_mutex_lock(&cache->lock);
    while (cache->oldest) {
        evict_oldest(cache);
    }
    map_fini(&cache->by_key);
    (void)pthread_mutex_unlock(&cache->lock);
}

static bool write_key(msgpack_sbuffer *key, const struct request *request)
{
    const char *names[] = {request->op, request->domain, request->plugin};
    msgpack_packer packer;
    int problem = 0;

    msgpack_packer_init(&packer, key, msgpack_sbuffer_write);
    for (size_t i = 0; i < 3; i++) {
        const char *name = names[i] ? names[i] : "";

        problem |= msgpack_sbuffer_write(key, name, strlen(name) + 1);
    }
    problem |= msgpack_pack_int32(&packer, request->opset);
    problem |= msgpack_pack_uint32(&packer, request->num_outputs);
    for (size_t i = 0; i < request->input_count; i++) {
        problem |= msgpack_pack_int(&packer, request->inputs[i].tensor.dtype != OPD_DTYPE_NONE);
    }
    return !problem && (!request->attrs || msgpack_pack_object(&packer, *request->attrs) == 0);
}

static opd_status find_declaration(const struct registry *registry, const struct request *request,
                                   int32_t *opset, const struct declaration **declaration,
                                   opd_error *error)
{
    const char *domain = request->domain ? request->domain : "";
    const struct family *family = registry_family(registry, domain, request->op);
    int32_t first = OPD_OPSET_NEWEST;
    int32_t last = 0;

    if (!family || !family->declarations) {
        return OPD_FAIL(error, OPD_NOT_FOUND, "no plugin declares the operator \"%.200s\"%s%.200s",
                        request->op, domain[0] ? " in the domain " : "", domain);
    }
    for (const struct declaration *one = family->declarations; one; one = one->next) {
        first = one->table.first_opset < first ? one->table.first_opset : first;
        last = one->table.last_opset > last ? one->table.last_opset : last;
    }
    if (family == registry_family(registry, "", request->op) &&
        registry_check_opset(request->opset, error)) {
        return OPD_UNSUPPORTED;
    }
    *opset = request->opset ? request->opset : last;
    *declaration = registry_find(registry, domain, request->op, *opset);
    if (!*declaration) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "%s is not declared for opset %d; its first is %d",
                        family->name, *opset, first);
    }
    return OPD_OK;
}

static opd_status find_plugin(const struct registry *registry, const char *name,
                              const struct plugin **plugin, opd_error *error)
{
    *plugin = name ? registry_plugin(registry, name) : NULL;
    if (name && !*plugin) {
        return OPD_FAIL(error, OPD_NOT_FOUND, "no plugin is named \"%.200s\"", name);
    }
    if (*plugin && (*plugin)->reason) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "plugin %s is unavailable: %s", name,
                        (*plugin)->reason);
    }
    return OPD_OK;
}

/* Split states its number of outputs as an attribute, and need not be told twice. */
static size_t count_outputs(const struct request *request, const struct declaration *declaration)
{
    int64_t stated = 0;

    if (request->num_outputs) {
        return request->num_outputs;
    }
    if (unpack_int(unpack_find(request->attrs, "num_outputs"), &stated) && stated > 0 &&
        stated <= MOST_OUTPUTS) {
        return (size_t)stated;
    }
    return declaration->table.min_outputs ? declaration->table.min_outputs : 1;
}

static struct value *add_port(struct graph *graph, bool output, size_t index)
{
    char name[32];

    (void)snprintf(name, sizeof name, "%s_%zu", output ? "output" : "input", index);
    const char *kept = pool_string(&graph->pool, name);
    struct value *value = kept ? graph_add_value(graph, kept) : NULL;
    return value && (output ? graph_add_output : graph_add_input)(graph, value) ? value : NULL;
}

static bool connect_node(struct graph *graph, struct node *node, const struct request *request)
{
    for (size_t i = 0; i < request->input_count; i++) {
        if (request->inputs[i].tensor.dtype != OPD_DTYPE_NONE) {
            const struct value *input = add_port(graph, false, i);
            if (!input) {
                return false;
            }
            node->inputs[i] = &input->base;
        }
    }
    for (size_t i = 0; i < node->base.output_count; i++) {
        struct value *output = add_port(graph, true, i);
        if (!output) {
            return false;
        }
        node_set_output(node, i, output);
    }
    return true;
}

static opd_status build(struct model *model, const struct request *request, opd_error *error)
{
    const struct registry *registry = model->engine->registry;
    const struct declaration *declaration;
    int32_t opset;
    opd_status status = find_declaration(registry, request, &opset, &declaration, error);

    status = status ? status : find_plugin(registry, request->plugin, &model->policy.plugin, error);
    if (status) {
        return status;
    }
    size_t outputs = count_outputs(request, declaration);
    if (outputs > MOST_OUTPUTS) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "num_outputs is %zu; the limit is %d", outputs,
                        MOST_OUTPUTS);
    }
    struct node *node =
        graph_add_node(&model->graph, declaration, opset, "", request->input_count, outputs);
    if (!node || !connect_node(&model->graph, node, request)) {
        return FAIL_NO_MEMORY(error);
    }
    if (attributes_unpack(model, node, request->attrs, error)) {
        return node_prefix_error(node, error);
    }
    return node_check(node, error) ? error->status : model_finish_op(model, error);
}

static opd_status insert(struct op_cache *cache, struct op_entry *entry, opd_error *error)
{
    /* A tensor attribute lies in the key, and again in the model. */
    entry->bytes = sizeof *entry->model + entry->model->graph.pool.bytes + 2 * entry->key.alloc;
    while (cache->oldest && cache->bytes + entry->bytes > CACHE_BYTES) {
        evict_oldest(cache);
    }
    if (!map_put(&cache->by_key, entry->key.data, entry->key.size, entry)) {
        return FAIL_NO_MEMORY(error);
    }
    *(cache->oldest ? &cache->newest->next : &cache->oldest) = entry;
    cache->newest = entry;
    cache->bytes += entry->bytes;
    entry->references++;
    return OPD_OK;
}

opd_status op_cache_acquire(struct op_cache *cache, struct engine *engine,
                            const struct request *request, struct op_entry **entry,
                            opd_error *error)
{
    struct op_entry *fresh = calloc(1, sizeof *fresh);

    *entry = NULL;
    if (!fresh) {
        return FAIL_NO_MEMORY(error);
    }
    fresh->references = 1;
    opd_status status = write_key(&fresh->key, request) ? OPD_OK : FAIL_NO_MEMORY(error);

    (void)pthread_mutex_lock(&cache->lock);
    *entry = status ? NULL : map_find(&cache->by_key, fresh->key.data, fresh->key.size);
    if (!status && !*entry) {
        fresh->model = model_new(engine);
        status = fresh->model ? build(fresh->model, request, error) : FAIL_NO_MEMORY(error);
        status = status ? status : insert(cache, fresh, error);
        *entry = status ? NULL : fresh;
    }
    if (*entry) {
        (*entry)->references++;
    }
    unreference(fresh);
    (void)pthread_mutex_unlock(&cache->lock);
    return status;
}
