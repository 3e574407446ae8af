#include "daemon/server/frontends/grpc/services.h"

#include "daemon/base/size.h"
#include "daemon/server/frontends/grpc/schema.pb-c.h"
#include "daemon/server/frontends/grpc/serve_infer.h"
#include "daemon/server/frontends/oip/documents.h"
#include "daemon/server/frontends/oip/fields.h"

#define INFERENCE_SERVICE "inference.GRPCInferenceService"
#define INFERENCE "/" INFERENCE_SERVICE "/"
#define HEALTH "/grpc.health.v1.Health/"

static struct pack begin_document(void)
{
    struct pack pack;

    pack_init(&pack);
    pack_map(&pack, NULL);
    return pack;
}

/* Health */

static opd_status send_answer(struct grpc_exchange *exchange, bool yes, opd_error *error)
{
    struct pack pack = begin_document();

    pack_bool(&pack, "yes", yes);
    return grpc_send_document(exchange, &oip__answer__descriptor, &pack, error);
}

static opd_status serve_live(struct grpc_exchange *exchange, opd_error *error)
{
    return send_answer(exchange, true, error);
}

/* As over HTTP, this overlooks a cool-down. */
static opd_status serve_ready(struct grpc_exchange *exchange, opd_error *error)
{
    return send_answer(exchange, api_health(exchange->api).all_warm, error);
}

static opd_status serve_model_ready(struct grpc_exchange *exchange, opd_error *error)
{
    const Oip__ModelRequest *request = (const Oip__ModelRequest *)exchange->request;
    struct served_model *model = NULL;
    opd_error reason;

    if (version_read_optional(request->version, &exchange->version, error) != OPD_OK) {
        return error->status;
    }
    opd_status found =
        models_find(exchange->api->models, request->name, exchange->version, &model, &reason);
    return send_answer(exchange, found == OPD_OK, error);
}

static opd_status serve_health(struct grpc_exchange *exchange, opd_error *error)
{
    const char *service = ((const Oip__HealthRequest *)exchange->request)->service;
    bool is_known = !service[0] || strcmp(service, INFERENCE_SERVICE) == 0;
    bool is_warm = api_health(exchange->api).all_warm;
    const char *status = !is_known ? "SERVICE_UNKNOWN" : is_warm ? "SERVING" : "NOT_SERVING";

    exchange->saw_warm = is_warm;
    if (!is_known && exchange->headers.method->kind != GRPC_WATCHING) {
        return OPD_FAIL(error, OPD_NOT_FOUND,
                        "no service \"%s\"; ask for " INFERENCE_SERVICE ", or name none", service);
    }
    if (exchange->reported && strcmp(exchange->reported, status) == 0) {
        exchange->state = GRPC_UNCHANGED;
        return OPD_OK;
    }
    struct pack pack = begin_document();
    exchange->reported = status;
    pack_string(&pack, "status", status);
    return grpc_send_document(exchange, &oip__health__descriptor, &pack, error);
}

/* Documents */

static opd_status send_document(struct grpc_exchange *exchange, document_writer *write,
                                const ProtobufCMessageDescriptor *descriptor, opd_error *error)
{
    const Oip__ModelRequest *request = (const Oip__ModelRequest *)exchange->request;
    bool names_all = write == document_statistics && !request->name[0];
    struct document_query query = {.api = exchange->api, .model = names_all ? NULL : request->name};
    struct pack pack = begin_document();

    if (version_read_optional(request->version, &query.version, error) ||
        write(&query, &pack, error)) {
        pack_fini(&pack);
        return error->status;
    }
    return grpc_send_document(exchange, descriptor, &pack, error);
}

static opd_status serve_server(struct grpc_exchange *exchange, opd_error *error)
{
    return send_document(exchange, document_server, &oip__server_metadata__descriptor, error);
}

static opd_status serve_metadata(struct grpc_exchange *exchange, opd_error *error)
{
    return send_document(exchange, document_metadata, &oip__model_metadata__descriptor, error);
}

static opd_status write_config(const struct document_query *query, struct pack *pack,
                               opd_error *error)
{
    pack_map(pack, "config");
    opd_status status = document_config(query, pack, error);
    pack_end(pack);
    return status;
}

static opd_status serve_config(struct grpc_exchange *exchange, opd_error *error)
{
    return send_document(exchange, write_config, &oip__config_response__descriptor, error);
}

static opd_status serve_statistics(struct grpc_exchange *exchange, opd_error *error)
{
    return send_document(exchange, document_statistics, &oip__statistics__descriptor, error);
}

/* The repository */

static opd_status serve_index(struct grpc_exchange *exchange, opd_error *error)
{
    struct document_query query = {
        .api = exchange->api,
        .caller = &exchange->client->caller,
        .token = exchange->headers.token,
        .only_ready = ((const Oip__IndexRequest *)exchange->request)->ready,
    };
    struct pack pack = begin_document();

    pack_array(&pack, "models");
    document_index(&query, &pack);
    pack_end(&pack);
    return grpc_send_document(exchange, &oip__index__descriptor, &pack, error);
}

static opd_status after_change(struct grpc_exchange *exchange, opd_error *error)
{
    if (native_read_reply(&exchange->reply, &exchange->unpacked, error) != OPD_OK) {
        return error->status;
    }
    struct pack pack = begin_document();
    return grpc_send_document(exchange, &oip__empty__descriptor, &pack, error);
}

static opd_status change(struct grpc_exchange *exchange, const char *method, opd_error *error)
{
    const Oip__ChangeRequest *request = (const Oip__ChangeRequest *)exchange->request;

    for (size_t i = 0; i < request->n_parameters; i++) {
        if (repository_check_parameter(request->parameters[i]->key, error) != OPD_OK) {
            return error->status;
        }
    }
    struct rpc_call *call = native_call_new(&exchange->client->caller, method,
                                            exchange->headers.token, request->model_name, 0, error);
    if (!call) {
        return error->status;
    }
    grpc_call(exchange, call, after_change);
    return OPD_OK;
}

static opd_status serve_load(struct grpc_exchange *exchange, opd_error *error)
{
    return change(exchange, "load", error);
}

static opd_status serve_unload(struct grpc_exchange *exchange, opd_error *error)
{
    return change(exchange, "unload", error);
}

#define REQUEST(name) (&oip__##name##__descriptor)

static const struct grpc_method methods[] = {
    {INFERENCE "ModelInfer", RIGHT_USE, GRPC_UNARY, NULL, grpc_serve_infer},
    {INFERENCE "ModelStreamInfer", RIGHT_USE, GRPC_STREAMING, NULL, grpc_serve_infer},
    {INFERENCE "ServerLive", RIGHT_NONE, GRPC_UNARY, REQUEST(empty), serve_live},
    {INFERENCE "ServerReady", RIGHT_NONE, GRPC_UNARY, REQUEST(empty), serve_ready},
    {INFERENCE "ModelReady", RIGHT_USE, GRPC_UNARY, REQUEST(model_request), serve_model_ready},
    {INFERENCE "ServerMetadata", RIGHT_USE, GRPC_UNARY, REQUEST(model_request), serve_server},
    {INFERENCE "ModelMetadata", RIGHT_USE, GRPC_UNARY, REQUEST(model_request), serve_metadata},
    {INFERENCE "ModelConfig", RIGHT_USE, GRPC_UNARY, REQUEST(model_request), serve_config},
    {INFERENCE "ModelStatistics", RIGHT_USE, GRPC_UNARY, REQUEST(model_request), serve_statistics},
    {INFERENCE "RepositoryIndex", RIGHT_USE, GRPC_UNARY, REQUEST(index_request), serve_index},
    {INFERENCE "RepositoryModelLoad", RIGHT_LOAD, GRPC_UNARY, REQUEST(change_request), serve_load},
    {INFERENCE "RepositoryModelUnload", RIGHT_LOAD, GRPC_UNARY, REQUEST(change_request),
     serve_unload},
    {HEALTH "Check", RIGHT_NONE, GRPC_UNARY, REQUEST(health_request), serve_health},
    {HEALTH "Watch", RIGHT_NONE, GRPC_WATCHING, REQUEST(health_request), serve_health},
};

/* How the methods of Triton's extensions that opd lacks begin. */
static const struct {
    const char *start;
    const char *extension;
} lacking[] = {
    {INFERENCE "SystemSharedMemory", "system_shared_memory"},
    {INFERENCE "CudaSharedMemory", "cuda_shared_memory"},
    {INFERENCE "TraceSetting", "trace"},
    {INFERENCE "LogSettings", "logging"},
};

opd_status grpc_method_find(const char *path, const struct grpc_method **method, opd_error *error)
{
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        if (strcmp(path, methods[i].path) == 0) {
            *method = &methods[i];
            return OPD_OK;
        }
    }
    for (size_t i = 0; i < COUNT_OF(lacking); i++) {
        if (strncmp(path, lacking[i].start, strlen(lacking[i].start)) == 0) {
            return OPD_FAIL(error, OPD_UNSUPPORTED, "opd does not have the %s extension",
                            lacking[i].extension);
        }
    }
    return OPD_FAIL(error, OPD_UNSUPPORTED, "no method %.200s", path);
}
