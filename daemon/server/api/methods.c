#include "daemon/server/api/methods.h"

#include "daemon/base/clock.h"
#include "daemon/base/size.h"
#include "daemon/server/api/admission.h"
#include "daemon/server/api/list_ops.h"
#include "daemon/server/api/pipeline_run.h"
#include "daemon/server/core/list.h"
#include "daemon/server/workers/supervisor.h"
#include "proto/messages/picture.h"
#include "proto/msgpack/unpack.h"

static void pack_size(struct pack *pack, const char *key, size_t value)
{
    pack_int(pack, key, (int64_t)value);
}

static void describe_daemon(const struct config *config, struct pack *pack)
{
    static const char *const features[] = {
        "batching",   "cancel",    "explain",  "frames",   "images", "labels",
        "load",       "pipelines", "priority", "profile",  "run_op", "tasks",
        "timeout_ms", "top_k",     "tune",     "versions", "webp",
    };

    pack_string(pack, "version", PACKAGE_VERSION);
    pack_map(pack, "limits");
    pack_size(pack, "max_message_bytes", config->max_message_bytes);
    pack_size(pack, "max_request_bytes", config->max_request_bytes);
    pack_size(pack, "max_memory_bytes", config->max_memory_bytes);
    pack_size(pack, "max_model_bytes", config->max_model_bytes);
    pack_size(pack, "max_batch", config->max_batch);
    pack_size(pack, "max_queue", config->max_queue);
    pack_size(pack, "max_in_flight", config->max_in_flight);
    pack_size(pack, "max_connections", config->max_connections);
    pack_size(pack, "stall_timeout_ms", config->stall_timeout_ms);
    pack_size(pack, "max_rank", OPD_MAX_RANK);
    pack_size(pack, "max_nesting", UNPACK_MAX_DEPTH);
    pack_size(pack, "max_empty_samples", ADMISSION_MAX_EMPTY_SAMPLES);
    pack_size(pack, "max_image_pixels", config->max_image_pixels);
    pack_size(pack, "max_regions", PICTURE_MAX_REGIONS);
    pack_size(pack, "max_items", REQUEST_MAX_ITEMS);
    pack_size(pack, "max_names", REQUEST_MAX_NAMES);
    pack_size(pack, "max_name_bytes", REQUEST_MAX_TEXT);
    pack_end(pack);
    pack_array(pack, "features");
    for (size_t i = 0; i < COUNT_OF(features); i++) {
        pack_string(pack, NULL, features[i]);
    }
    pack_end(pack);
}

static void pack_limits(const struct settings *settings, struct pack *pack)
{
    pack_map(pack, "limits");
    pack_size(pack, "max_batch", settings->max_batch);
    pack_size(pack, "max_delay_us", settings->max_delay_us);
    pack_size(pack, "max_queue", settings->max_queue);
    pack_size(pack, "max_run_ms", settings->max_run_ms);
    pack_end(pack);
}

static opd_status describe(const struct api *api, const struct rpc_call *call, struct pack *pack,
                           opd_error *error)
{
    const struct request *request = &call->request;
    struct served_model *model = NULL;

    if (!request->model) {
        describe_daemon(api->config, pack);
        return OPD_OK;
    }
    opd_status status = models_find(api->models, request->model, request->version, &model, error);
    if (status == OPD_OK) {
        pack_string(pack, "name", model->name);
        pack_int(pack, "version", model->version);
        pack_string(pack, "file", call->caller->admin ? model->path : NULL);
        pack_bool(pack, "resident", model_is_resident(model));
        interface_pack(&model->interface, pack);
        pipeline_pack(model->settings.pipeline, pack);
        pack_limits(&model->settings, pack);
        if (request->labels) {
            interface_pack_labels(&model->interface, pack);
        }
        if (request->metadata) {
            interface_pack_metadata(&model->interface, pack);
        }
    }
    return status;
}

static void pack_queue(struct pack *pack, const struct queue *queue)
{
    counters_pack(queue->counters, pack);
    pack_size(pack, "queued", queue->length);
}

static void pack_models(struct pack *pack, const struct models *models, bool counters)
{
    pack_array(pack, "models");
    FOR_EACH_IN_TAILQ (model, &models->all, link) {
        pack_map(pack, NULL);
        model_pack(model, pack);
        if (counters) {
            pack_queue(pack, &model->queue);
        }
        pack_end(pack);
    }
    pack_end(pack);
}

static size_t count_models(const struct models *models, const struct worker *worker)
{
    size_t count = 0;

    FOR_EACH_IN_TAILQ (model, &models->all, link) {
        count += (model->queue.workers & worker_bit(worker)) != 0;
    }
    return count;
}

static void stats(const struct api *api, struct pack *pack)
{
    const struct rollout *rollout = &api->supervisor->rollout;
    const struct worker_pool *pool = &api->supervisor->pool;

    pack_int(pack, "uptime_us", (clock_ns() - api->started_ns) / 1000);
    pack_size(pack, "connections", *api->connections);
    pack_size(pack, "memory_bytes", budget_used(api->memory));
    pack_size(pack, "model_bytes", api->models->held_bytes);
    pack_int(pack, "reloads", pool->shared.generation);
    pack_bool(pack, "reloading", api_is_reloading(api));
    pack_string(pack, "reload_error", rollout->error.status ? rollout->error.message : NULL);
    pack_array(pack, "workers");
    FOR_EACH_WORKER (worker, pool) {
        pack_map(pack, NULL);
        worker_pack(worker, count_models(api->models, worker), pack);
        pack_end(pack);
    }
    pack_end(pack);
    pack_models(pack, api->models, true);
    pack_map(pack, "run_op");
    pack_queue(pack, &api->scheduler->operators);
    pack_end(pack);
}

static void health(const struct api *api, struct pack *pack)
{
    struct model_summary summary = api_health(api);

    pack_bool(pack, "ready", summary.all_ready);
    pack_int(pack, "loading", summary.loading);
    pack_int(pack, "failed", summary.failed);
}

static void answer_here(struct api *api, struct rpc_call *call)
{
    opd_status status = OPD_OK;
    opd_error error;
    struct pack pack;

    pack_init(&pack);
    pack_success(&pack);
    switch (call->request.method) {
    case METHOD_DESCRIBE:
        status = describe(api, call, &pack, &error);
        break;
    case METHOD_LIST_MODELS:
        pack_models(&pack, api->models, false);
        break;
    case METHOD_STATS:
        stats(api, &pack);
        break;
    case METHOD_CANCEL:
        pack_size(&pack, "cancelled", call_cancel_named(call));
        break;
    default:
        health(api, &pack);
        break;
    }
    pack_end(&pack);
    if (status == OPD_OK) {
        call_succeed(call, &pack);
    } else {
        pack_fini(&pack);
        call_fail(call, &error);
    }
}

static void serve(struct api *api, struct rpc_call *call)
{
    switch (call->request.method) {
    case METHOD_INFER:
    case METHOD_RUN_OP:
    case METHOD_EXPLAIN:
    case METHOD_TUNE:
        run_submit(api, call);
        break;
    case METHOD_LOAD:
    case METHOD_UNLOAD:
        lifecycle_serve(&api->lifecycle, call);
        break;
    case METHOD_LIST_OPS:
        if (worker_pool_knows_ops(&api->supervisor->pool)) {
            list_ops_answer(api, call);
        } else {
            (void)admission_enqueue(api, call, &api->awaiting_hello);
        }
        break;
    case METHOD_DESCRIBE:
    case METHOD_LIST_MODELS:
    case METHOD_STATS:
    case METHOD_HEALTH:
    case METHOD_CANCEL:
        answer_here(api, call);
        break;
    }
}

void api_submit(struct api *api, struct rpc_call *call, const struct reply_address *address)
{
    struct rpc_caller *caller = call->caller;
    opd_error error;

    if (call_open(call, address, &error) ||
        (!caller->needs_no_token &&
         access_check_request(api->access, &call->request, caller->admin, &error))) {
        call_fail(call, &error);
        return;
    }
    call->admin = access_is_admin(api->access, call->request.token, caller->admin);
    caller->authorized |= access_right_for(call->request.method) != RIGHT_NONE;
    serve(api, call);
}

static void on_load_ended(void *api, struct served_model *model)
{
    lifecycle_check_files(&((struct api *)api)->lifecycle, model);
}

static void on_reviewed(void *context)
{
    struct api *api = context;

    while (api->awaiting_hello.length > 0 && worker_pool_knows_ops(&api->supervisor->pool)) {
        list_ops_answer(api, call_of(TAILQ_FIRST(&api->awaiting_hello.entries)));
    }
    lifecycle_tend(&api->lifecycle);
}

static void on_rolled_out(void *api)
{
    lifecycle_rescan(&((struct api *)api)->lifecycle, true);
}

const struct supervisor_events api_supervisor_events = {on_load_ended, on_reviewed, on_rolled_out};
