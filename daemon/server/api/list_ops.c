#include "daemon/server/api/list_ops.h"

#include "daemon/link/messages.h"
#include "daemon/server/workers/supervisor.h"
#include "proto/msgpack/unpack.h"

/* The reports that differ. */
struct sources {
    const struct worker *workers[CONFIG_MAX_WORKERS];
    msgpack_unpacked replies[CONFIG_MAX_WORKERS];
    size_t count;
};

static void gather(struct sources *sources, const struct worker_pool *pool, bool expected)
{
    FOR_EACH_WORKER (worker, pool) {
        bool skip = worker->hello.ops.size == 0 || worker_is_expected(worker) != expected;

        for (size_t j = 0; !skip && j < sources->count; j++) {
            skip = hello_has_same_ops(&sources->workers[j]->hello, &worker->hello);
        }
        if (!skip) {
            sources->workers[sources->count++] = worker;
        }
    }
}

static msgpack_object_array list_of(const struct sources *sources, size_t source, const char *key)
{
    const msgpack_object *list = unpack_find(&sources->replies[source].data, key);

    return list && list->type == MSGPACK_OBJECT_ARRAY ? list->via.array : (msgpack_object_array){0};
}

/* The source whose word on this plugin counts, or SIZE_MAX. */
static size_t owner_of(const struct sources *sources, const msgpack_object *name)
{
    size_t owner = SIZE_MAX;

    for (size_t source = 0; name && source < sources->count; source++) {
        msgpack_object_array plugins = list_of(sources, source, "plugins");

        for (uint32_t i = 0; i < plugins.size; i++) {
            const msgpack_object *other = unpack_find(&plugins.ptr[i], "name");
            bool available = false;

            if (!other || !msgpack_object_equal(*other, *name)) {
                continue;
            }
            if (unpack_bool(unpack_find(&plugins.ptr[i], "available"), &available) && available) {
                return source;
            }
            owner = owner == SIZE_MAX ? source : owner;
        }
    }
    return owner;
}

static void merge_list(const struct sources *sources, const char *key, const char *plugin_key,
                       struct pack *pack)
{
    pack_array(pack, key);
    for (size_t source = 0; source < sources->count; source++) {
        msgpack_object_array list = list_of(sources, source, key);

        for (uint32_t i = 0; i < list.size; i++) {
            if (owner_of(sources, unpack_find(&list.ptr[i], plugin_key)) == source) {
                pack_object(pack, &list.ptr[i]);
            }
        }
    }
    pack_end(pack);
}

static void merge(const struct worker_pool *pool, struct pack *pack)
{
    struct sources sources = {0};

    gather(&sources, pool, true);
    if (sources.count == 0) {
        gather(&sources, pool, false);
    }
    if (sources.count == 1) {
        pack_raw(pack, NULL, sources.workers[0]->hello.ops.data,
                 sources.workers[0]->hello.ops.size);
        return;
    }
    for (size_t i = 0; i < sources.count; i++) {
        const struct pack *ops = &sources.workers[i]->hello.ops;
        opd_error error;

        if (unpack_message(&sources.replies[i], ops->data, ops->size, LINK_MAX_ITEMS, &error) !=
            OPD_OK) {
            sources.replies[i].data.type = MSGPACK_OBJECT_NIL;
        }
    }
    pack_success(pack);
    merge_list(&sources, "plugins", "name", pack);
    merge_list(&sources, "operators", "plugin", pack);
    merge_list(&sources, "kernels", "plugin", pack);
    pack_end(pack);
    for (size_t i = 0; i < sources.count; i++) {
        msgpack_unpacked_destroy(&sources.replies[i]);
    }
}

/* A merge holds the loop for milliseconds, as does a redaction, so their results are kept. */
void list_ops_answer(struct api *api, struct rpc_call *call)
{
    const struct worker_pool *pool = &api->supervisor->pool;
    struct pack *kept = &api->ops;
    struct pack pack;

    if (kept->size == 0 || api->ops_changes != pool->changes) {
        pack_fini(kept);
        pack_fini(&api->public_ops);
        merge(pool, kept);
        api->ops_changes = pool->changes;
    }
    if (!call->admin && !kept->failed) {
        if (api->public_ops.size == 0) {
            redact_reply(api->scheduler->redaction, kept->data, kept->size, &api->public_ops);
        }
        kept = &api->public_ops;
    }
    pack_init(&pack);
    if (kept->failed) {
        pack_fini(kept);
        pack.failed = true;
    } else {
        pack_raw(&pack, NULL, kept->data, kept->size);
    }
    call_succeed(call, &pack);
}
