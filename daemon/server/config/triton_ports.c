#include "daemon/server/config/triton_ports.h"

#include <inttypes.h>
#include <opd/tensor.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "proto/util/text.h"

static const char *const type_names[] = {
    [OPD_FLOAT32] = "TYPE_FP32",  [OPD_FLOAT16] = "TYPE_FP16",  [OPD_BFLOAT16] = "TYPE_BF16",
    [OPD_FLOAT64] = "TYPE_FP64",  [OPD_INT8] = "TYPE_INT8",     [OPD_UINT8] = "TYPE_UINT8",
    [OPD_INT16] = "TYPE_INT16",   [OPD_UINT16] = "TYPE_UINT16", [OPD_INT32] = "TYPE_INT32",
    [OPD_UINT32] = "TYPE_UINT32", [OPD_INT64] = "TYPE_INT64",   [OPD_UINT64] = "TYPE_UINT64",
    [OPD_BOOL] = "TYPE_BOOL",
};

opd_dtype triton_dtype(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(type_names); i++) {
        if (type_names[i] && strcmp(type_names[i], name) == 0) {
            return (opd_dtype)i;
        }
    }
    return OPD_DTYPE_NONE;
}

const struct triton_port *triton_ports_find(const struct triton_ports *ports, bool is_input,
                                            const char *name, size_t length)
{
    for (size_t i = 0; i < ports->count; i++) {
        const struct triton_port *port = &ports->items[i];

        if (port->is_input == is_input && strlen(port->name) == length &&
            memcmp(port->name, name, length) == 0) {
            return port;
        }
    }
    return NULL;
}

/* Reading. */

opd_status triton_ports_read_shape(const struct triton_ports *ports,
                                   const struct textproto_field *fields, const char *name,
                                   struct triton_shape *shape, opd_error *error)
{
    *shape = (struct triton_shape){.rank = ports->max_batch_size > 0, .sizes = {PORT_FREE}};
    FOR_EACH_FIELD (size, fields, name) {
        if (shape->rank == OPD_MAX_RANK) {
            return triton_mismatch(size, "shorter, since a tensor has at most 8 axes", error);
        }
        shape->sizes[shape->rank++] = triton_integer(size, name);
    }
    return OPD_OK;
}

/* The product of the fixed sizes up to the next free one, which *axis then follows. */
static size_t next_product(const struct triton_shape *shape, int *axis)
{
    size_t product = 1;

    for (; *axis < shape->rank && shape->sizes[*axis] != PORT_FREE; ++*axis) {
        product = size_multiply(product, (size_t)shape->sizes[*axis]);
    }
    ++*axis;
    return product;
}

/* Free sizes pair up in order, and the same number of elements lies between each two. */
static bool have_same_elements(const struct triton_shape *a, const struct triton_shape *b)
{
    int i = 0;
    int j = 0;

    while (i <= a->rank && j <= b->rank) {
        size_t product = next_product(a, &i);

        if (product != next_product(b, &j) || product == SIZE_MAX) {
            return false;
        }
    }
    return i > a->rank && j > b->rank;
}

static opd_status read_port(const struct triton_ports *ports, struct triton_port *port,
                            opd_error *error)
{
    const struct textproto_field *fields = port->message->fields;
    const struct textproto_field *reshape = textproto_find(fields, "reshape");

    port->name = triton_text(fields, "name");
    port->is_string = strcmp(triton_text(fields, "data_type"), TRITON_STRING) == 0;
    port->has_shape = reshape || textproto_find(fields, "dims");
    if (!port->name[0] ||
        triton_ports_find(ports, port->is_input, port->name, strlen(port->name))) {
        return triton_mismatch(port->message, "given a name of its own", error);
    }
    if (ports->count == 2 * (size_t)REQUEST_MAX_NAMES) {
        return triton_mismatch(port->message, "among the first 2048 inputs and outputs", error);
    }
    if (triton_ports_read_shape(ports, fields, "dims", &port->client, error) ||
        triton_ports_read_shape(ports, reshape ? reshape->fields : fields,
                                reshape ? "shape" : "dims", &port->model, error)) {
        return error->status;
    }
    port->is_reshaped = reshape && (port->client.rank != port->model.rank ||
                                    memcmp(port->client.sizes, port->model.sizes,
                                           (size_t)port->model.rank * sizeof(int64_t)) != 0);
    if (port->is_reshaped && !have_same_elements(&port->client, &port->model)) {
        return triton_mismatch(reshape, "of as many elements as dims, with a -1 for each of theirs",
                               error);
    }
    return OPD_OK;
}

opd_status triton_ports_read(struct triton_ports *ports, const struct textproto_field *fields,
                             struct pool *pool, opd_error *error)
{
    bool has_side[2] = {false, false};
    bool has_shape = false;

    *ports = (struct triton_ports){.max_batch_size = triton_integer(fields, "max_batch_size")};
    for (const struct textproto_field *field = fields; field; field = field->next) {
        struct triton_port port = {.is_input = strcmp(field->name, "input") == 0, .message = field};

        if (!port.is_input && strcmp(field->name, "output") != 0) {
            continue;
        }
        if (read_port(ports, &port, error)) {
            return error->status;
        }
        if (!POOL_APPEND(pool, ports->items, ports->count, port)) {
            return FAIL_NO_MEMORY(error);
        }
        has_side[port.is_input] = true;
        has_shape |= port.has_shape;
        ports->has_reshape |= port.is_reshaped;
    }
    /* Triton completes a file that lacks its inputs or its outputs, and may so add a batch axis. */
    bool is_settled = textproto_find(fields, "max_batch_size") || ports->has_reshape ||
                      (has_shape && has_side[false] && has_side[true]);
    ports->max_batch_size = is_settled ? ports->max_batch_size : -1;
    return OPD_OK;
}

/* Against the ONNX file. */

static bool shapes_agree(const struct triton_shape *shape, int rank, const int64_t *sizes)
{
    bool agree = shape->rank == rank;

    for (int axis = 0; agree && axis < rank; axis++) {
        agree = shape->sizes[axis] == sizes[axis] || shape->sizes[axis] == PORT_FREE ||
                sizes[axis] == PORT_FREE;
    }
    return agree;
}

/* Where the ONNX file decides on the batch axis, a shape that is one axis short gets it. */
static struct triton_shape completed(const struct triton_ports *ports, struct triton_shape shape,
                                     int rank)
{
    if (ports->max_batch_size < 0 && shape.rank == rank - 1) {
        memmove(shape.sizes + 1, shape.sizes, (size_t)shape.rank * sizeof *shape.sizes);
        shape.rank = rank;
        shape.sizes[0] = PORT_FREE;
    }
    return shape;
}

static opd_status fit_port(const struct triton_ports *all, const struct triton_port *declared,
                           const struct port *ports, size_t count, opd_error *error)
{
    const struct port *port = ports_find(ports, count, declared->name);
    const char *type = triton_text(declared->message->fields, "data_type");
    const char *kind = declared->message->name;

    if (!port && triton_flag(declared->message->fields, "optional")) {
        return OPD_OK;
    }
    if (!port) {
        opd_error_set(error, OPD_INVALID_ARGUMENT,
                      "the model has no %s \"%.200s\"; its %ss are:", kind, declared->name, kind);
        return ports_append_names(error, ports, count);
    }
    if (type[0] && strcmp(type, "TYPE_INVALID") != 0 && triton_dtype(type) != port->dtype) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "%s \"%.200s\" is %s here, but %s in the ONNX file", kind, port->name, type,
                        opd_dtype_name(port->dtype));
    }
    struct triton_shape shape = completed(all, declared->model, port->rank);
    if (declared->has_shape && port->rank != PORT_FREE &&
        !shapes_agree(&shape, port->rank, port->shape)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "%s \"%.200s\" has the shape %s here, but %s in the ONNX file; dims leave "
                        "out the batch axis only if max_batch_size is above 0",
                        kind, port->name, list_text(shape.rank, shape.sizes).text,
                        list_text(port->rank, port->shape).text);
    }
    return OPD_OK;
}

opd_status triton_ports_fit(const struct triton_ports *ports, const struct interface *interface,
                            opd_error *error)
{
    for (size_t i = 0; i < ports->count; i++) {
        const struct triton_port *port = &ports->items[i];

        if (port->is_input
                ? fit_port(ports, port, interface->inputs, interface->input_count, error)
                : fit_port(ports, port, interface->outputs, interface->output_count, error)) {
            return error_prefix(error, "config.pbtxt:%d: ", port->message->line);
        }
    }
    return OPD_OK;
}

void triton_ports_declare(const struct triton_ports *ports, bool is_input, struct port *port)
{
    const struct triton_port *declared =
        triton_ports_find(ports, is_input, port->name, strlen(port->name));

    if (declared && declared->is_string) {
        port->dtype = OPD_DTYPE_NONE;
    }
    if (declared && declared->has_shape) {
        struct triton_shape shape = completed(ports, declared->client, port->rank);

        port->rank = shape.rank;
        memcpy(port->shape, shape.sizes, sizeof port->shape);
    }
}

static struct port *declare_all(const struct triton_ports *ports, bool is_input,
                                const struct port *own, size_t count, struct pool *pool)
{
    struct port *copies = pool_copy(pool, own, count, sizeof *own);

    for (size_t i = 0; copies && i < count; i++) {
        triton_ports_declare(ports, is_input, &copies[i]);
    }
    return copies;
}

const struct interface *triton_ports_interface(const struct triton_ports *ports,
                                               const struct interface *interface, struct pool *pool)
{
    struct interface copy = *interface;

    copy.inputs = declare_all(ports, true, copy.inputs, copy.input_count, pool);
    copy.outputs = declare_all(ports, false, copy.outputs, copy.output_count, pool);
    return copy.inputs && copy.outputs ? pool_copy(pool, &copy, 1, sizeof copy) : NULL;
}

/* Tensors. */

/* The tensor fits `from`. */
static opd_status reshape(opd_tensor *tensor, const struct triton_shape *from,
                          struct triton_shape to, opd_error *error)
{
    int source = 0;

    if (!opd_tensor_is_dense(tensor, OPD_CONTIGUOUS)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, TRITON_RESHAPE_NEEDS);
    }
    for (int axis = 0; axis < to.rank; axis++) {
        if (to.sizes[axis] == PORT_FREE) {
            (void)next_product(from, &source);
            to.sizes[axis] = tensor->shape[source - 1];
        }
    }
    return opd_tensor_init(tensor, tensor->data, tensor->dtype, to.rank, to.sizes, OPD_CONTIGUOUS,
                           error);
}

static opd_status check_shape(const opd_tensor *tensor, const struct triton_shape *shape,
                              opd_error *error)
{
    if (shapes_agree(shape, tensor->rank, tensor->shape)) {
        return OPD_OK;
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "shape %s does not fit config.pbtxt's %s",
                    list_text(tensor->rank, tensor->shape).text,
                    list_text(shape->rank, shape->sizes).text);
}

opd_status triton_ports_take(const struct triton_ports *ports, const char *name, opd_tensor *tensor,
                             opd_error *error)
{
    const struct triton_port *port = triton_ports_find(ports, true, name, strlen(name));

    if (port && port->has_shape) {
        struct triton_shape shape = completed(ports, port->client, tensor->rank);

        if (check_shape(tensor, &shape, error)) {
            return error->status;
        }
    }
    if (ports->max_batch_size > 0 && tensor->rank > 0 && tensor->shape[0] > ports->max_batch_size) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "it has %" PRId64 " samples; the limit is %" PRId64
                        " (the model's max_batch_size)",
                        tensor->shape[0], ports->max_batch_size);
    }
    return port && port->is_reshaped ? reshape(tensor, &port->client, port->model, error) : OPD_OK;
}

opd_status triton_ports_give(const struct triton_ports *ports, const char *name, size_t length,
                             opd_tensor *tensor, opd_error *error)
{
    const struct triton_port *port = triton_ports_find(ports, false, name, length);

    if (port && port->is_reshaped &&
        (check_shape(tensor, &port->model, error) ||
         reshape(tensor, &port->model, port->client, error))) {
        return error_prefix(error, "output \"%.200s\": ", port->name);
    }
    return OPD_OK;
}
