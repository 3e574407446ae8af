#include "daemon/server/calls/admission.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/server/server.h"
#include "proto/fit.h"
#include "proto/text.h"
#include "proto/unpack.h"

void lane_configure(struct lane *lane, const struct config *config, const struct settings *settings,
                    bool batchable)
{
    lane->queue.max_batch = settings && batchable ? settings->max_batch : 1;
    lane->queue.max_length = settings ? settings->max_queue : config->max_queue;
    lane->queue.max_delay_ns = settings ? (int64_t)settings->max_delay_us * 1000 : 0;
}

void admission_pack_limits(const struct settings *settings, struct pack *pack)
{
    pack_map(pack, "limits");
    pack_int(pack, "max_batch", (int64_t)settings->max_batch);
    pack_int(pack, "max_delay_us", (int64_t)settings->max_delay_us);
    pack_int(pack, "max_queue", (int64_t)settings->max_queue);
    pack_int(pack, "max_run_ms", (int64_t)settings->max_run_ms);
    pack_end(pack);
}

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

static opd_status route_to_model(struct call *call, opd_error *error)
{
    struct request *request = &call->request;
    struct model *model = NULL;
    opd_status status =
        models_find(&call->server->models, request->model, request->version, &model, error);

    if (status != OPD_OK) {
        return status;
    }
    call->lane = &model->lane;
    status = interface_check(&model->interface, request, error);
    return status ? status : check_shapes(request, &model->settings.max_shape, error);
}

static opd_status route_to_operator(struct call *call, opd_error *error)
{
    struct server *server = call->server;

    call->lane = &server->operators;
    return culprits_check(&server->supervisor.culprits, call->request.op, call->ticket.arrived_ns,
                          error);
}

opd_status admission_route(struct call *call, opd_error *error)
{
    const struct request *request = &call->request;
    size_t limit = call->server->config->max_request_bytes;

    if ((request->method == METHOD_RUN_OP ? route_to_operator : route_to_model)(call, error)) {
        return error->status;
    }
    call->input_bytes = 0;
    for (size_t i = 0; i < request->input_count; i++) {
        call->input_bytes =
            size_add(call->input_bytes, opd_tensor_bytes(&request->inputs[i].tensor));
    }
    if (call->input_bytes > limit) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the inputs expand to %zu bytes; the limit is %zu (--max-request-bytes)",
                        call->input_bytes, limit);
    }
    call->ticket.bytes = call->input_bytes;
    return OPD_OK;
}

static opd_status refuse_as_full(const struct queue *queue, opd_error *error)
{
    return OPD_FAIL(error, OPD_OVERLOADED,
                    "the queue is full with %zu requests (--max-queue, or the model's max_queue); "
                    "retry later",
                    queue->length);
}

/* `in_flight` counts the request in question. Sets *excess to a ticket that must leave, or NULL. */
static opd_status find_room(const struct config *config, const struct queue *queue,
                            struct caller *caller, size_t in_flight, struct ticket **excess,
                            opd_error *error)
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

static opd_status admit(const struct call *call, const struct queue *queue, struct ticket **excess,
                        opd_error *error)
{
    const struct server *server = call->server;

    if (server->phase > (call->caller->lingers ? SERVER_DRAINING : SERVER_SERVING)) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the daemon is stopping");
    }
    opd_status status =
        supervisor_check(&server->supervisor, call->lane, call->request.device, error);
    if (status == OPD_OK) {
        status =
            find_room(server->config, queue, call->caller, call->caller->in_flight, excess, error);
    }
    return status || call->slot ? status : call_refuse_message(call, error);
}

void admission_enqueue(struct call *call, struct queue *queue)
{
    struct ticket *excess = NULL;
    opd_error error;

    if (admit(call, queue, &excess, &error) != OPD_OK) {
        call_fail(call, &error);
        return;
    }
    if (excess) {
        (void)refuse_as_full(queue, &error);
        (void)error_prefix(&error, "this connection had more than its share, and ");
        call_fail(call_of(excess), &error);
    }
    queue_add(queue, &call->ticket);
}

const struct lane *admission_foresee(struct server *server, struct caller *caller,
                                     const char *model, int64_t version, opd_error *error)
{
    struct model *found = NULL;
    struct ticket *excess;

    if (server->phase != SERVER_SERVING ||
        models_find(&server->models, model, version, &found, error) != OPD_OK ||
        find_room(server->config, &found->lane.queue, caller, caller->in_flight + 1, &excess,
                  error) == OPD_OK) {
        return NULL;
    }
    return &found->lane;
}

static const struct lane *screen_heading(struct server *server, struct caller *caller,
                                         const msgpack_unpacked *heading, opd_error *error)
{
    const msgpack_object *map = &heading->data;
    const char *model = unpack_string(unpack_find(map, "model"), heading->zone);
    const char *token = unpack_string(unpack_find(map, "token"), heading->zone);
    const msgpack_object *version = unpack_find(map, "version");
    int64_t number = 0;

    if (!model || !unpack_equals(unpack_find(map, "method"), "infer") ||
        (version && (!unpack_int(version, &number) || number < 1)) ||
        access_check(&server->access, RIGHT_USE, token, caller->admin, error) != OPD_OK) {
        return NULL;
    }
    return admission_foresee(server, caller, model, number, error);
}

/* A message that ends with its inputs says before them all that decides its queue. */
const struct lane *admission_screen(struct server *server, struct caller *caller,
                                    const char prefix[static ADMISSION_PREFIX], opd_error *error)
{
    static const char last_key[] = "\xa6inputs";
    size_t size = unpack_last_entry(prefix, ADMISSION_PREFIX - strlen(last_key));
    const struct lane *full = NULL;
    char copy[ADMISSION_PREFIX];
    msgpack_unpacked heading;

    if (size == 0 || memcmp(prefix + size, last_key, strlen(last_key)) != 0) {
        return NULL;
    }
    memcpy(copy, prefix, size);
    copy[0]--; /* the number of entries */
    if (unpack_message(&heading, copy, size, ADMISSION_PREFIX, error) == OPD_OK) {
        full = screen_heading(server, caller, &heading, error);
    }
    msgpack_unpacked_destroy(&heading);
    return full;
}
