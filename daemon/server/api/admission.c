#include "daemon/server/api/admission.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/server/workers/candidates.h"
#include "daemon/server/workers/supervisor.h"
#include "proto/messages/request_check.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/text.h"

static opd_status check_bound(const struct request_input *input, const struct named_shape *bound,
                              opd_error *error)
{
    const opd_tensor *tensor = &input->tensor;

    if (tensor->rank != bound->rank) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "input \"%s\": shape %s does not have the %d axes of the model's max_shape",
                        input->name, list_text(tensor->rank, tensor->shape).text, bound->rank);
    }
    for (int axis = 0; axis < bound->rank; axis++) {
        if (bound->sizes[axis] != SHAPE_ANY && tensor->shape[axis] > bound->sizes[axis]) {
            return OPD_FAIL(error, OPD_TOO_LARGE,
                            "input \"%s\": shape %s has %" PRId64
                            " on axis %d; the limit is %" PRId64 " (the model's max_shape)",
                            input->name, list_text(tensor->rank, tensor->shape).text,
                            tensor->shape[axis], axis, bound->sizes[axis]);
        }
    }
    return OPD_OK;
}

/* The request's inputs are in the model's order. The worker has checked that each bound has one. */
static opd_status check_shapes(const struct request *request, const struct shapes *bounds,
                               opd_error *error)
{
    for (size_t i = 0; i < request->input_count; i++) {
        const struct request_input *input = &request->inputs[i];
        const opd_tensor *tensor = &input->tensor;

        for (size_t place = 0; place < bounds->count; place++) {
            const struct named_shape *bound = &bounds->items[place];
            bool applies = bound->input[0] ? strcmp(bound->input, input->name) == 0 : place == i;

            if (applies && check_bound(input, bound, error) != OPD_OK) {
                return error->status;
            }
        }
        if (request->method == METHOD_INFER && tensor->rank > 0 &&
            tensor->shape[0] > ADMISSION_MAX_EMPTY_SAMPLES && opd_tensor_bytes(tensor) == 0) {
            return OPD_FAIL(error, OPD_TOO_LARGE,
                            "input \"%.200s\" has %" PRId64 " empty samples; the limit is %d",
                            input->name, tensor->shape[0], ADMISSION_MAX_EMPTY_SAMPLES);
        }
    }
    return OPD_OK;
}

static opd_status check_method(const struct served_model *model, const struct request *request,
                               opd_error *error)
{
    const struct pipeline *pipeline = model->settings.pipeline;

    if (pipeline && (request->method != METHOD_INFER || request->profile)) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "\"%s\" is a pipeline, which has no plan of its own; explain, profile or "
                        "tune the models of its steps",
                        model->name);
    }
    if (pipeline && request->task.type != (pipeline->is_ensemble ? TASK_NONE : TASK_DETECT)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "\"%s\" is a pipeline, which answers only %s",
                        model->name, pipeline->is_ensemble ? "infer" : "detect");
    }
    return OPD_OK;
}

static opd_status route_to_model(struct api *api, struct rpc_call *call, opd_error *error)
{
    struct request *request = &call->request;
    struct served_model *model = NULL;
    opd_status status = models_find(api->models, request->model, request->version, &model, error);

    if (status != OPD_OK) {
        return status;
    }
    call->queue = &model->queue;
    status = check_method(model, request, error);
    status = status ? status : interface_check(&model->interface, request, error);
    return status ? status : check_shapes(request, &model->settings.max_shape, error);
}

opd_status admission_route(struct api *api, struct rpc_call *call, opd_error *error)
{
    const struct request *request = &call->request;
    size_t limit = api->config->max_request_bytes;
    opd_status status;

    if (request->method == METHOD_RUN_OP) {
        call->queue = &api->scheduler->operators;
        status = operator_breakers_check(&api->scheduler->operator_breakers, request->op,
                                         call->entry.arrived_ns, error);
    } else {
        status = route_to_model(api, call, error);
    }
    if (status != OPD_OK) {
        return status;
    }
    call->input_bytes = 0;
    for (size_t i = 0; i < request->input_count; i++) {
        call->input_bytes =
            size_add(call->input_bytes, opd_tensor_bytes(&request->inputs[i].tensor));
    }
    if (request->task.serial) {
        call->input_bytes = size_multiply(call->input_bytes, (size_t)request_samples(request));
    }
    if (call->input_bytes > limit) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the inputs expand to %zu bytes; the limit is %zu (--max-request-bytes)",
                        call->input_bytes, limit);
    }
    call->entry.bytes = call->input_bytes;
    return OPD_OK;
}

static opd_status refuse_as_full(const struct queue *queue, opd_error *error)
{
    return OPD_FAIL(error, OPD_OVERLOADED,
                    "the queue is full with %zu requests (--max-queue, or the model's max_queue); "
                    "retry later",
                    queue->length);
}

/* `in_flight` counts the request in question. Sets *excess to an entry that must leave, or NULL. */
static opd_status find_room(const struct config *config, const struct queue *queue,
                            struct rpc_caller *caller, size_t in_flight,
                            struct queue_entry **excess, opd_error *error)
{
    *excess = NULL;
    if (in_flight > config->max_in_flight) {
        return OPD_FAIL(error, OPD_OVERLOADED,
                        "this connection is at its limit of %zu requests in flight "
                        "(--max-in-flight); read replies before sending more",
                        config->max_in_flight);
    }
    if (queue->length < queue->max_length) {
        return OPD_OK;
    }
    *excess = queue_excess(queue, &caller->client);
    return *excess ? OPD_OK : refuse_as_full(queue, error);
}

static opd_status admit(struct api *api, const struct rpc_call *call, const struct queue *queue,
                        struct queue_entry **excess, opd_error *error)
{
    const struct served_model *model = model_of(call->queue);
    /* A child is part of a request that was admitted. */
    bool drains = call->child || call->caller->admitted_in_drain;
    size_t in_flight = call->child ? 0 : call->caller->in_flight;

    if (api_phase(api) >= (drains ? PHASE_CLOSING : PHASE_DRAINING)) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the daemon is stopping");
    }
    opd_status status =
        placement_check(&api->supervisor->pool, model && model->settings.pipeline ? NULL : model,
                        call->request.device, error);
    if (status == OPD_OK) {
        status = find_room(api->config, queue, call->caller, in_flight, excess, error);
    }
    return status || call->block ? status : call_refuse_message(call, error);
}

bool admission_enqueue(struct api *api, struct rpc_call *call, struct queue *queue)
{
    struct queue_entry *excess = NULL;
    opd_error error;

    if (admit(api, call, queue, &excess, &error) != OPD_OK) {
        call_fail(call, &error);
        return false;
    }
    if (excess) {
        (void)refuse_as_full(queue, &error);
        (void)error_prefix(&error, "this connection had more than its share, and ");
        call_fail(call_of(excess), &error);
    }
    queue_add(queue, &call->entry);
    if (model_of(queue)) {
        model_note_request(api->models, model_of(queue), call->entry.arrived_ns);
    }
    return true;
}

static opd_status precheck_queue(struct api *api, struct rpc_caller *caller,
                                 const struct queue *queue, opd_error *error)
{
    struct queue_entry *excess;

    if (api_phase(api) >= PHASE_DRAINING ||
        find_room(api->config, queue, caller, caller->in_flight + 1, &excess, error) == OPD_OK) {
        return OPD_OK;
    }
    count_answer(queue->counters, error->status, 0);
    return error->status;
}

opd_status admission_precheck(struct api *api, struct rpc_caller *caller, const char *model,
                              int64_t version, opd_error *error)
{
    struct served_model *found = NULL;

    if (models_find(api->models, model, version, &found, error) != OPD_OK) {
        return OPD_OK;
    }
    return precheck_queue(api, caller, &found->queue, error);
}

static bool runs_model(const msgpack_object *method)
{
    bool runs = unpack_equals(method, "infer");

    for (enum task_type type = TASK_DETECT; type < TASK_TYPES; type++) {
        runs |= unpack_equals(method, task_name(type));
    }
    return runs;
}

static opd_status precheck_header(struct api *api, struct rpc_caller *caller,
                                  const msgpack_unpacked *header, opd_error *error)
{
    const msgpack_object *map = &header->data;
    const msgpack_object *method = unpack_find(map, "method");
    const char *model = unpack_string(unpack_find(map, "model"), header->zone);
    const char *token = unpack_string(unpack_find(map, "token"), header->zone);
    const msgpack_object *version = unpack_find(map, "version");
    int64_t number = 0;

    if (access_check(api->access, RIGHT_USE, token, caller->admin, error) != OPD_OK) {
        return OPD_OK;
    }
    if (unpack_equals(method, "run_op")) {
        return precheck_queue(api, caller, &api->scheduler->operators, error);
    }
    if (!model || !runs_model(method) ||
        (version && (!unpack_int(version, &number) || number < 1))) {
        return OPD_OK;
    }
    return admission_precheck(api, caller, model, number, error);
}

/* A message that ends with its inputs says before them all that decides its queue. */
opd_status admission_precheck_prefix(struct api *api, struct rpc_caller *caller,
                                     const char prefix[static ADMISSION_PREFIX], opd_error *error)
{
    static const char last_key[] = "\xa6inputs";
    opd_status status = OPD_OK;
    char copy[ADMISSION_PREFIX];
    msgpack_unpacked header;

    memcpy(copy, prefix, sizeof copy);
    size_t size = unpack_drop_last_entry(copy, sizeof copy - strlen(last_key));
    if (size == 0 || memcmp(prefix + size, last_key, strlen(last_key)) != 0) {
        return OPD_OK;
    }
    if (unpack_message(&header, copy, size, ADMISSION_PREFIX, error) == OPD_OK) {
        status = precheck_header(api, caller, &header, error);
    }
    msgpack_unpacked_destroy(&header);
    return status;
}
