#include "proto/messages/request_check.h"

#include <inttypes.h>
#include <string.h>

#include "proto/messages/task_request.h"
#include "proto/util/text.h"

static opd_status append_names(opd_error *error, const char *kind, const struct port *ports,
                               size_t count)
{
    error_append(error, "; the model's %s are:", kind);
    return ports_append_names(error, ports, count);
}

static opd_status sort_inputs(const struct interface *interface, struct request *request,
                              opd_error *error)
{
    for (size_t i = 0; i < request->input_count; i++) {
        const char *name = request->inputs[i].name;

        if (!ports_find(interface->inputs, interface->input_count, name)) {
            opd_error_set(error, OPD_INVALID_ARGUMENT, "unknown input \"%s\"", name);
            return append_names(error, "inputs", interface->inputs, interface->input_count);
        }
    }
    for (size_t i = 0; i < interface->input_count; i++) {
        const char *name = interface->inputs[i].name;
        size_t found = i;

        while (found < request->input_count && strcmp(request->inputs[found].name, name) != 0) {
            found++;
        }
        if (found >= request->input_count) {
            opd_error_set(error, OPD_INVALID_ARGUMENT, "input \"%s\" is missing", name);
            return append_names(error, "inputs", interface->inputs, interface->input_count);
        }
        struct request_input input = request->inputs[found];
        request->inputs[found] = request->inputs[i];
        request->inputs[i] = input;
    }
    return OPD_OK;
}

/* What a request may send: the port, with axis 0 freed where any batch is taken. */
static struct port effective_port(const struct interface *interface, size_t index)
{
    struct port port = interface->inputs[index];

    if (interface->any_batch && input_has_samples(interface, index)) {
        port.shape[0] = PORT_FREE;
        port.axis_names[0] = "N";
    }
    return port;
}

static bool axis_fits(const struct port *port, int axis, int64_t size)
{
    return port->shape[axis] == PORT_FREE || port->shape[axis] == size;
}

/* Whether the tensor fits when the port's axis i is its axis order[i]. */
static bool order_fits(const struct port *port, const opd_tensor *tensor, const int *order)
{
    for (int axis = 0; axis < port->rank; axis++) {
        if (!axis_fits(port, axis, tensor->shape[order[axis]])) {
            return false;
        }
    }
    return true;
}

/* Gives each fixed axis the first unused axis of its size, and the free axes the rest in order. */
static bool match_axes(const struct port *port, const opd_tensor *tensor, int *order)
{
    unsigned used = 0;

    for (int free_axes = 0; free_axes < 2; free_axes++) {
        for (int axis = 0; axis < port->rank; axis++) {
            int from = 0;

            if ((port->shape[axis] == PORT_FREE) != free_axes) {
                continue;
            }
            while (from < port->rank &&
                   (used >> from & 1 || !axis_fits(port, axis, tensor->shape[from]))) {
                from++;
            }
            if (from == port->rank) {
                return false;
            }
            used |= 1U << from;
            order[axis] = from;
        }
    }
    return true;
}

/* Says how to describe the same bytes so that they fit, if some order of the axes does. */
static void append_shape_hint(opd_error *error, const struct port *port, opd_tensor tensor,
                              enum request_fault *fault)
{
    int same[OPD_MAX_RANK] = {0};
    int from_pixels[OPD_MAX_RANK] = {0};
    int to_pixels[OPD_MAX_RANK] = {0};
    int other[OPD_MAX_RANK] = {0};
    int rank = port->rank;

    if (tensor.rank == rank - 1) {
        memmove(tensor.shape + 1, tensor.shape, (size_t)tensor.rank * sizeof *tensor.shape);
        memmove(tensor.strides + 1, tensor.strides, (size_t)tensor.rank * sizeof *tensor.strides);
        tensor.strides[0] = opd_shape_count(tensor.rank++, tensor.shape + 1);
        tensor.shape[0] = 1;
    }
    if (tensor.rank != rank) {
        return;
    }
    for (int axis = 0; axis < rank; axis++) {
        same[axis] = axis;
        from_pixels[axis] = axis == 0 ? 0 : axis == 1 ? rank - 1 : axis - 1;
        to_pixels[axis] = axis == 0 ? 0 : axis == rank - 1 ? 1 : axis + 1;
    }
    const int *order = other;
    const char *lead = "with its axes reordered it fits:";
    if (order_fits(port, &tensor, same)) {
        order = same;
        lead = "add the batch axis:";
    } else if (order_fits(port, &tensor, from_pixels)) {
        order = from_pixels;
        lead = "for pixel-by-pixel data";
    } else if (order_fits(port, &tensor, to_pixels)) {
        order = to_pixels;
        lead = "this model's shape has the channels last, so for the same data";
    } else if (!match_axes(port, &tensor, other)) {
        return;
    }

    opd_tensor view = {.dtype = tensor.dtype, .rank = rank};
    for (int axis = 0; axis < rank; axis++) {
        view.shape[axis] = tensor.shape[order[axis]];
        view.strides[axis] = tensor.strides[order[axis]];
    }
    opd_format format = opd_format_channels_last(rank);
    if (format == OPD_FORMAT_NONE || order != from_pixels || !opd_tensor_is_dense(&view, format)) {
        format = opd_tensor_format(&view);
    }
    error_append(error, "; %s send shape %s", lead, list_text(rank, view.shape).text);
    if (opd_tensor_is_dense(&view, format)) {
        error_append(error, " with format \"%s\"", opd_format_name(format));
        if (format == opd_format_channels_last(rank)) {
            *fault = REQUEST_FAULT_CHANNELS_LAST;
        }
    } else {
        error_append(error, " with strides %s", list_text(rank, view.strides).text);
    }
}

static opd_status check_input(const struct port *port, const opd_tensor *tensor,
                              enum request_fault *fault, opd_error *error)
{
    if (tensor->dtype != port->dtype) {
        opd_error_set(
            error, OPD_INVALID_ARGUMENT,
            "input \"%s\": dtype is %s, but the model takes %s; convert it before sending",
            port->name, opd_dtype_name(tensor->dtype), opd_dtype_name(port->dtype));
        if (port->dtype != OPD_BFLOAT16) {
            error_append(error, " (in NumPy, array.astype(\"%s\"))", opd_dtype_name(port->dtype));
        }
        return OPD_INVALID_ARGUMENT;
    }
    bool fits = port->rank == PORT_FREE || port->rank == tensor->rank;
    for (int axis = 0; fits && axis < port->rank; axis++) {
        fits = axis_fits(port, axis, tensor->shape[axis]);
    }
    if (fits) {
        return OPD_OK;
    }
    opd_error_set(error, OPD_INVALID_ARGUMENT, "input \"%s\": shape %s does not fit [", port->name,
                  list_text(tensor->rank, tensor->shape).text);
    for (int axis = 0; axis < port->rank; axis++) {
        if (port->shape[axis] == PORT_FREE) {
            error_append(error, "%s%s", axis ? "," : "", port_axis_name(port, axis));
        } else {
            error_append(error, "%s%" PRId64, axis ? "," : "", port->shape[axis]);
        }
    }
    error_append(error, "]");
    append_shape_hint(error, port, *tensor, fault);
    return OPD_INVALID_ARGUMENT;
}

static opd_status check_picture(const struct interface *interface, struct request *request,
                                size_t index, opd_error *error)
{
    struct request_input *input = &request->inputs[index];
    const struct picture *picture = input->picture;
    bool for_task = request->task.type && index == request->task.input;

    input->preprocess = for_task && interface->task_preprocess
                            ? interface->task_preprocess
                            : interface->inputs[index].preprocess;
    if (!input->preprocess) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "it has no preprocessing, so it takes a tensor and no %s; %s in the "
                        "model's settings adds that",
                        picture->file || picture->files ? "image" : "pixels",
                        request->task.type == TASK_DETECT ? "a decoder under [task]"
                                                          : "an [input] section");
    }
    return preprocess_check(input->preprocess, picture, error);
}

/* Pictures get their tensors. */
static opd_status describe_inputs(const struct interface *interface, struct request *request,
                                  opd_error *error)
{
    for (size_t i = 0; i < request->input_count; i++) {
        const struct port *port = &interface->inputs[i];
        struct request_input *input = &request->inputs[i];
        int64_t size[2];

        if (!input->picture) {
            continue;
        }
        opd_status status = check_picture(interface, request, i, error);
        if (!status && !request->task.type) {
            (void)preprocess_largest(input->preprocess, input->picture, size);
            status = preprocess_check_stack(input->preprocess, input->picture, error);
            status = status ? status
                            : picture_describe(port, input, input->picture->samples, size, error);
        }
        if (status) {
            return error_prefix(error, "input \"%s\": ", port->name);
        }
    }
    return request->task.type ? task_describe_inputs(interface, request, error) : OPD_OK;
}

/* The names of free axes bind nothing, since converters give all of them one. The graph's own rules
 * find the sizes that do not go together. Only a model that is fed sample by sample needs this. */
static opd_status check_samples(const struct interface *interface, const struct request *request,
                                opd_error *error)
{
    const struct request_input *first = NULL;

    for (size_t i = 0; i < interface->input_count; i++) {
        const struct port *port = &interface->inputs[i];
        const opd_tensor *tensor = &request->inputs[i].tensor;

        if (!interface->any_batch || !input_has_samples(interface, i)) {
            continue;
        }
        first = first ? first : &request->inputs[i];
        if (tensor->shape[0] != first->tensor.shape[0]) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "input \"%s\" has %" PRId64
                            " samples on axis 0, but input \"%s\" has %" PRId64,
                            port->name, tensor->shape[0], first->name, first->tensor.shape[0]);
        }
    }
    return OPD_OK;
}

bool shape_has_classes(int rank, const int64_t *shape)
{
    for (int axis = 2; axis < rank; axis++) {
        if (shape[axis] != 1) {
            return false;
        }
    }
    return rank >= 2;
}

static bool is_selected(const struct interface *interface, const struct request *request,
                        const char *name)
{
    for (size_t i = 0; request->outputs && i < request->output_count; i++) {
        if (strcmp(request->outputs[i], name) == 0) {
            return true;
        }
    }
    return !request->outputs && ports_find(interface->outputs, interface->output_count, name);
}

static opd_status check_outputs(const struct interface *interface, const struct request *request,
                                opd_error *error)
{
    size_t selected = request->outputs ? request->output_count : interface->output_count;
    const struct port *port = interface->outputs;

    for (size_t i = 0; request->outputs && i < request->output_count; i++) {
        port = ports_find(interface->outputs, interface->output_count, request->outputs[i]);
        if (!port) {
            opd_error_set(error, OPD_INVALID_ARGUMENT, "unknown output \"%s\"",
                          request->outputs[i]);
            return append_names(error, "outputs", interface->outputs, interface->output_count);
        }
    }
    for (uint32_t i = 0; request->ranked && i < request->ranked_counts->size; i++) {
        if (!is_selected(interface, request, request->ranked[i])) {
            opd_error_set(error, OPD_INVALID_ARGUMENT,
                          "top_k names \"%s\", which is no selected output", request->ranked[i]);
            return append_names(error, "outputs", interface->outputs, interface->output_count);
        }
    }
    if (request->top_k == 0) {
        return OPD_OK;
    }
    if (selected != 1) {
        opd_error_set(error, OPD_INVALID_ARGUMENT,
                      "top_k needs one output, but %zu are selected; name one in \"outputs\"",
                      selected);
        return append_names(error, "outputs", interface->outputs, interface->output_count);
    }
    if (port->rank != PORT_FREE && !shape_has_classes(port->rank, port->shape)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "top_k needs an output of shape [N,C], but \"%s\" has %d axes", port->name,
                        port->rank);
    }
    return OPD_OK;
}

opd_status interface_check(const struct interface *interface, struct request *request,
                           opd_error *error)
{
    opd_status status =
        request->task.type ? task_complete_inputs(interface, request, error) : OPD_OK;

    status = status ? status : sort_inputs(interface, request, error);
    status = status ? status : describe_inputs(interface, request, error);
    for (size_t i = 0; status == OPD_OK && i < interface->input_count; i++) {
        struct port port = effective_port(interface, i);

        if (request->inputs[i].picture && request->inputs[i].picture->samples == 0) {
            port.shape[0] = PORT_FREE; /* nothing will run, so any model takes it */
        }
        status = check_input(&port, &request->inputs[i].tensor, &request->fault, error);
    }
    status = status ? status : check_samples(interface, request, error);
    return status ? status : check_outputs(interface, request, error);
}

int64_t request_samples(const struct request *request)
{
    if (request->task.serial) {
        return request->inputs[request->task.input].picture->samples;
    }
    for (size_t i = 0; i < request->input_count; i++) {
        const opd_tensor *tensor = &request->inputs[i].tensor;

        if (tensor->rank == 0 || tensor->shape[0] != request->inputs[0].tensor.shape[0]) {
            return -1;
        }
    }
    return request->input_count > 0 ? request->inputs[0].tensor.shape[0] : -1;
}

static bool same_text(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

bool requests_merge(const struct request *a, const struct request *b)
{
    /* A profile gives the times of its own request, so that runs alone. */
    if (a->method != METHOD_INFER || b->method != METHOD_INFER || a->profile || b->profile ||
        a->task.serial || b->task.serial || a->input_count != b->input_count ||
        a->output_count != b->output_count || !same_text(a->device, b->device) ||
        request_samples(a) < 1 || request_samples(b) < 1) {
        return false;
    }
    for (size_t i = 0; i < a->input_count; i++) {
        const opd_tensor *x = &a->inputs[i].tensor;
        const opd_tensor *y = &b->inputs[i].tensor;

        if (x->dtype != y->dtype || x->rank != y->rank ||
            memcmp(x->shape + 1, y->shape + 1, (size_t)(x->rank - 1) * sizeof *x->shape) != 0) {
            return false;
        }
    }
    for (size_t i = 0; i < a->output_count; i++) {
        if (strcmp(a->outputs[i], b->outputs[i]) != 0) {
            return false;
        }
    }
    return true;
}
