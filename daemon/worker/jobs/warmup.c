#include "daemon/worker/warmup.h"

#include <opd/tensor.h>

#include "daemon/base/memory.h"
#include "daemon/worker/job.h"
#include "proto/fit.h"
#include "proto/text.h"
#include "proto/unpack.h"

/* One shape of a set, and the input that it is for. */
struct wish {
    size_t input;
    int rank;
    int64_t shape[OPD_MAX_RANK];
};

static uint32_t length_of(const msgpack_object *array)
{
    return array && array->type == MSGPACK_OBJECT_ARRAY ? array->via.array.size : 0;
}

/* A shape without a name is for the input that has its place. */
static opd_status read_wish(const struct interface *interface, const msgpack_object *set,
                            uint32_t place, struct wish *wish, opd_error *error)
{
    const msgpack_object *name = unpack_find(&set->via.array.ptr[place], "input");
    const msgpack_object *shape = unpack_find(&set->via.array.ptr[place], "shape");

    *wish = (struct wish){.input = name ? 0 : place};
    while (name && wish->input < interface->input_count &&
           !unpack_equals(name, interface->inputs[wish->input].name)) {
        wish->input++;
    }
    if (wish->input >= interface->input_count) {
        opd_error_set(error, OPD_INVALID_ARGUMENT, "%s%s; the model's inputs are:",
                      name ? "there is no input " : "there are more shapes than inputs",
                      name ? object_text(name).text : "");
        return ports_append_names(error, interface->inputs, interface->input_count);
    }
    for (; wish->rank < OPD_MAX_RANK && (uint32_t)wish->rank < length_of(shape); wish->rank++) {
        (void)unpack_int(&shape->via.array.ptr[wish->rank], &wish->shape[wish->rank]);
    }
    const struct port *port = &interface->inputs[wish->input];
    if (port->rank != PORT_FREE && port->rank != wish->rank) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "input \"%s\" has %d axes, not %d", port->name,
                        port->rank, wish->rank);
    }
    return OPD_OK;
}

static opd_status check_bounds(const struct interface *interface, const msgpack_object *set,
                               opd_error *error)
{
    struct wish wish;

    for (uint32_t place = 0; place < length_of(set); place++) {
        if (read_wish(interface, set, place, &wish, error)) {
            return error->status;
        }
        const struct port *port = &interface->inputs[wish.input];
        for (int axis = 0; axis < port->rank; axis++) {
            if (wish.shape[axis] >= 0 && wish.shape[axis] < port->shape[axis]) {
                return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                                "it allows %lld on axis %d of input \"%s\", which the model fixes "
                                "at %lld",
                                (long long)wish.shape[axis], axis, port->name,
                                (long long)port->shape[axis]);
            }
        }
    }
    return OPD_OK;
}

static opd_status describe_input(struct request *request, const struct port *port,
                                 const struct wish *wish, bool contiguous, opd_error *error)
{
    struct request_input *input = &request->inputs[wish->input];
    bool prefers = !contiguous && opd_format_fits(port->prefers, wish->rank);

    if (input->name) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "input \"%s\" has two shapes in one set",
                        port->name);
    }
    input->name = port->name;
    return opd_tensor_init(&input->tensor, NULL, port->dtype, wish->rank, wish->shape,
                           prefers ? port->prefers : OPD_CONTIGUOUS, error);
}

/* The request that a client would send. An input whose shape the model fixes need not be named. */
static opd_status make_request(struct job *job, const msgpack_object *set, bool contiguous,
                               struct request *request, opd_error *error)
{
    const struct interface *interface = &job->model->interface;
    struct wish wish;

    request->input_count = interface->input_count;
    request->inputs = pool_allocate(&job->pool, request->input_count, sizeof *request->inputs);
    if (!request->inputs) {
        return FAIL_NO_MEMORY(error);
    }
    for (uint32_t place = 0; place < length_of(set); place++) {
        if (read_wish(interface, set, place, &wish, error) ||
            describe_input(request, &interface->inputs[wish.input], &wish, contiguous, error)) {
            return error->status;
        }
    }
    for (size_t i = 0; i < interface->input_count; i++) {
        const struct port *port = &interface->inputs[i];
        bool fixed = port->rank != PORT_FREE;

        wish = (struct wish){.input = i, .rank = port->rank};
        for (int axis = 0; axis < port->rank; axis++) {
            wish.shape[axis] = port->shape[axis];
            fixed &= port->shape[axis] != PORT_FREE;
        }
        if (!request->inputs[i].name && !fixed) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "input \"%s\" needs a shape too",
                            port->name);
        }
        if (!request->inputs[i].name && describe_input(request, port, &wish, contiguous, error)) {
            return error->status;
        }
    }
    return interface_check(interface, request, error);
}

static opd_status warm(struct job *job, const msgpack_object *set, bool contiguous,
                       opd_error *error)
{
    struct item item = {.request.method = METHOD_EXPLAIN};
    opd_status status = make_request(job, set, contiguous, &item.request, error);

    return status ? status : job_rehearse(job, &item, error);
}

opd_status warmup_apply(struct worker *worker, struct model *model, const msgpack_object *settings,
                        opd_error *error)
{
    const msgpack_object *bounds = unpack_find(settings, "max_shape");
    const msgpack_object *sets = unpack_find(settings, "warmup_shapes");
    struct job job = {.worker = worker, .model = model, .max_batch = model->max_batch};
    struct cache *cache = model->shelf.cache;
    opd_status status = OPD_OK;

    if (length_of(bounds) > 0 && check_bounds(&model->interface, bounds->via.array.ptr, error)) {
        return error_prefix(error, "the setting max_shape: ");
    }
    model->shelf.cache = NULL;
    for (uint32_t i = 0; !status && i < length_of(sets); i++) {
        /* The two formats that clients mostly send. */
        status = warm(&job, &sets->via.array.ptr[i], false, error);
        status = status ? status : warm(&job, &sets->via.array.ptr[i], true, error);
    }
    model->shelf.cache = cache;
    pool_fini(&job.pool);
    return status ? error_prefix(error, "the setting warmup_shapes: ") : OPD_OK;
}
