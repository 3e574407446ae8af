#include "daemon/server/calls/methods.h"

#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/size.h"
#include "daemon/server/calls/admission.h"
#include "daemon/server/calls/catalogue.h"
#include "daemon/server/server.h"
#include "proto/picture.h"
#include "proto/unpack.h"

static void pack_size(struct pack *pack, const char *key, size_t value)
{
    pack_int(pack, key, (int64_t)value);
}

static void describe_daemon(const struct config *config, struct pack *pack)
{
    static const char *const features[] = {
        "batching", "explain", "images",     "labels", "load", "priority",
        "profile",  "run_op",  "timeout_ms", "top_k",  "tune", "versions",
    };

    pack_string(pack, "version", PACKAGE_VERSION);
    pack_map(pack, "limits");
    pack_size(pack, "max_message_bytes", config->max_message_bytes);
    pack_size(pack, "max_request_bytes", config->max_request_bytes);
    pack_size(pack, "max_memory_bytes", config->max_memory_bytes);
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

static opd_status describe(const struct call *call, struct pack *pack, opd_error *error)
{
    const struct request *request = &call->request;
    struct model *model = NULL;

    if (!request->model) {
        describe_daemon(call->server->config, pack);
        return OPD_OK;
    }
    opd_status status =
        models_find(&call->server->models, request->model, request->version, &model, error);
    if (status == OPD_OK) {
        pack_string(pack, "name", model->name);
        pack_int(pack, "version", model->version);
        pack_string(pack, "file", call->caller->admin ? model->path : NULL);
        interface_pack(&model->interface, pack);
        admission_pack_limits(&model->settings, pack);
        if (request->labels) {
            interface_pack_labels(&model->interface, pack);
        }
    }
    return status;
}

static void pack_lane(struct pack *pack, const struct lane *lane)
{
    counters_pack(lane->counters, pack);
    pack_size(pack, "queued", lane->queue.length);
}

static void pack_models(struct pack *pack, const struct models *models, bool counters)
{
    pack_array(pack, "models");
    for (const struct model *model = TAILQ_FIRST(&models->all); model;
         model = TAILQ_NEXT(model, link)) {
        pack_map(pack, NULL);
        model_pack(model, pack);
        if (counters) {
            pack_lane(pack, &model->lane);
        }
        pack_end(pack);
    }
    pack_end(pack);
}

static void stats(const struct server *server, struct pack *pack)
{
    const struct rollout *rollout = &server->supervisor.rollout;

    pack_int(pack, "uptime_us", (clock_ns() - server->started_ns) / 1000);
    pack_size(pack, "connections", server->seats.taken);
    pack_size(pack, "memory_bytes", server->requests.used + server->replies.used);
    pack_int(pack, "reloads", rollout->generation);
    pack_bool(pack, "reloading", server_is_reloading(server));
    pack_string(pack, "reload_error", rollout->error.status ? rollout->error.message : NULL);
    pack_array(pack, "workers");
    for (size_t i = 0; i < server->supervisor.count; i++) {
        pack_map(pack, NULL);
        worker_pack(server->supervisor.workers[i], pack);
        pack_end(pack);
    }
    pack_end(pack);
    pack_models(pack, &server->models, true);
    pack_map(pack, "run_op");
    pack_lane(pack, &server->operators);
    pack_end(pack);
}

static void health(const struct server *server, struct pack *pack)
{
    struct census census = models_census(&server->models);

    pack_bool(pack, "ready",
              census.all_ready && !server->leaving && supervisor_has_worker(&server->supervisor));
    pack_int(pack, "loading", census.loading);
    pack_int(pack, "failed", census.failed);
}

static void list_ops(struct call *call)
{
    struct supervisor *supervisor = &call->server->supervisor;
    struct pack pack;

    if (!supervisor_knows_ops(supervisor)) {
        admission_enqueue(call, &supervisor->awaiting_hello);
        return;
    }
    pack_init(&pack);
    catalogue_pack(supervisor, &pack);
    call_succeed(call, &pack);
}

static void answer_here(struct call *call)
{
    opd_status status = OPD_OK;
    opd_error error;
    struct pack pack;

    pack_init(&pack);
    pack_success(&pack);
    switch (call->request.method) {
    case METHOD_DESCRIBE:
        status = describe(call, &pack, &error);
        break;
    case METHOD_LIST_MODELS:
        pack_models(&pack, &call->server->models, false);
        break;
    case METHOD_STATS:
        stats(call->server, &pack);
        break;
    default:
        health(call->server, &pack);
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

void methods_serve(struct call *call)
{
    opd_error error;

    switch (call->request.method) {
    case METHOD_INFER:
    case METHOD_RUN_OP:
    case METHOD_EXPLAIN:
    case METHOD_TUNE:
        if (admission_route(call, &error) == OPD_OK) {
            admission_enqueue(call, &call->lane->queue);
        } else {
            call_fail(call, &error);
        }
        break;
    case METHOD_LOAD:
    case METHOD_UNLOAD:
        lifecycle_serve(&call->server->lifecycle, call);
        break;
    case METHOD_LIST_OPS:
        list_ops(call);
        break;
    case METHOD_DESCRIBE:
    case METHOD_LIST_MODELS:
    case METHOD_STATS:
    case METHOD_HEALTH:
        answer_here(call);
        break;
    }
}
