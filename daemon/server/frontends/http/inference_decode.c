/* Reads a request's body as an inference, in any of its three forms. */
#include <inttypes.h>
#include <strings.h>

#include "daemon/base/size.h"
#include "daemon/server/http/elements.h"
#include "daemon/server/http/inference.h"
#include "proto/text.h"

enum {
    DEFAULT_TOP_K = 5,
    LENGTH_PREFIX = 4, /* of a BYTES element */
};

/* The first is the default. */
static const struct layout layouts[] = {
    {"NCHW", 0, OPD_CONTIGUOUS},    {"NCDHW", 0, OPD_CONTIGUOUS},
    {"NCW", 0, OPD_CONTIGUOUS},     {"NWC", 3, OPD_CHANNELS_LAST_1D},
    {"NHWC", 4, OPD_CHANNELS_LAST}, {"NDHWC", 5, OPD_CHANNELS_LAST_3D},
};

static const struct layout *read_layout(struct reader *reader, const json_t *parameters,
                                        const struct layout *fallback)
{
    const char *name = read_string(reader, parameters, "layout");

    for (size_t i = 0; name && i < COUNT_OF(layouts); i++) {
        if (strcasecmp(name, layouts[i].name) == 0) {
            return &layouts[i];
        }
    }
    if (name) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "layout is \"%.100s\"; expected NHWC, NDHWC, NWC, NCHW, NCDHW or NCW", name);
    }
    return fallback;
}

static void refuse_extension(struct reader *reader, const json_t *parameters, const char *key,
                             const char *extension)
{
    const json_t *value = json_object_get(parameters, key);
    bool is_set = json_is_true(value) || json_integer_value(value) || json_string_length(value);

    if (is_set) {
        reader_fail(reader, OPD_UNSUPPORTED, "%s: opd does not have the %s extension", key,
                    extension);
    }
}

static void read_options(struct reader *reader, struct inference *inference)
{
    const json_t *parameters = inference->parameters;
    int64_t level = read_count(reader, parameters, "priority", 0);
    int64_t timeout_us = read_count(reader, parameters, "timeout", 0);

    inference->priority = level > 0 ? DEFAULT_PRIORITY_LEVEL - level : 0;
    inference->timeout_ms = timeout_us / 1000 + (timeout_us % 1000 > 0);
    inference->layout = read_layout(reader, parameters, layouts);
    inference->device = read_string(reader, parameters, "device");
    inference->strict = read_flag(reader, parameters, "strict", false);
    inference->binary = read_flag(reader, parameters, "binary_data_output", false);
    refuse_extension(reader, parameters, "sequence_id", "sequence");
}

static void *new_array(struct reader *reader, const char *what, size_t count, size_t size)
{
    if (count > REQUEST_MAX_NAMES) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "%s has %zu items; the limit is %d", what, count,
                    REQUEST_MAX_NAMES);
    }
    void *array = reader->status == OPD_OK ? calloc(count + 1, size) : NULL;
    if (!array) {
        reader_fail(reader, OPD_OVERLOADED, "out of memory");
    }
    return array;
}

static const char *require_string(struct reader *reader, const json_t *object, const char *key)
{
    const char *text = read_string(reader, object, key);

    if (!text) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "%s is missing", key);
    }
    return text;
}

/* Says whose fault it was, if there is one. */
static void blame(const struct reader *reader, const char *kind, size_t index, const char *name)
{
    if (reader->status != OPD_OK && name) {
        (void)error_prefix(reader->error, "%s \"%.200s\": ", kind, name);
    } else if (reader->status != OPD_OK) {
        (void)error_prefix(reader->error, "%ss[%zu]: ", kind, index);
    }
}

static void read_shape(struct reader *reader, struct span json, const json_t *item,
                       opd_tensor *tensor)
{
    struct span array;
    size_t rank = 0;

    if (reader->status != OPD_OK) {
        return;
    }
    if (!envelope_array(json, json_object_get(item, "shape"), &array) ||
        memchr(array.data + 1, '[', array.size - 1) ||
        elements_read(array, OPD_INT64, tensor->shape, OPD_MAX_RANK, &rank, NULL) != OPD_OK) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "shape: expected an array of whole numbers");
    } else if (rank > OPD_MAX_RANK) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "shape has %zu axes; the limit is %d", rank,
                    OPD_MAX_RANK);
    } else {
        tensor->rank = (int)rank;
    }
}

/* Finds the elements in the JSON, or takes them from the start of `binary`. */
static void read_source(struct reader *reader, struct span json, const json_t *item,
                        struct span *binary, struct input *input)
{
    const json_t *parameters = read_object(reader, item, "parameters");
    const json_t *data = read_array(reader, item, "data");
    int64_t size = read_count(reader, parameters, "binary_data_size", -1);

    refuse_extension(reader, parameters, "shared_memory_region", "shared memory");
    if ((size >= 0) == (data != NULL)) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "expected either data or the parameter binary_data_size");
    } else if (envelope_array(json, data, &input->source)) {
        input->form = INPUT_JSON;
    } else if ((uint64_t)size > binary->size) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "binary_data_size is %" PRId64 ", but only %zu bytes are left after the JSON, "
                    "whose size " HEADER_JSON_SIZE " gives",
                    size, binary->size);
    } else {
        input->source = (struct span){binary->data, (size_t)size};
        *binary = (struct span){binary->data + size, binary->size - (size_t)size};
    }
}

static void settle_image(struct reader *reader, struct input *input)
{
    uint32_t size = 0;

    if (input->form == INPUT_BINARY && input->source.size >= LENGTH_PREFIX) {
        memcpy(&size, input->source.data, LENGTH_PREFIX);
    }
    if (input->form != INPUT_BINARY || input->source.size != (size_t)size + LENGTH_PREFIX ||
        opd_shape_count(input->tensor.rank, input->tensor.shape) != 1) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "BYTES must be one element, a JPEG or PNG file, and be sent as binary data");
        return;
    }
    input->form = INPUT_IMAGE;
    input->source = (struct span){input->source.data + LENGTH_PREFIX, size};
}

/* The tensor has its dtype, and its shape in the model's order. */
static void describe_tensor(struct reader *reader, opd_tensor *tensor, const struct layout *layout)
{
    opd_tensor given = *tensor;
    opd_format format = layout->rank == given.rank ? layout->format : OPD_CONTIGUOUS;

    if (reader->status == OPD_OK) {
        reader->status = opd_tensor_init(tensor, NULL, given.dtype, given.rank, given.shape, format,
                                         reader->error);
    }
}

static void settle_tensor(struct reader *reader, struct input *input, const struct layout *layout)
{
    opd_tensor *tensor = &input->tensor;

    if (layout->rank > 0 && layout->rank == tensor->rank) {
        int64_t channels = tensor->shape[tensor->rank - 1];

        memmove(tensor->shape + 2, tensor->shape + 1, (size_t)(tensor->rank - 2) * sizeof channels);
        tensor->shape[1] = channels;
    } else if (layout->rank >= 4 && tensor->rank >= 4) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "layout %s has %d axes, but the shape has %d",
                    layout->name, layout->rank, tensor->rank);
    }
    describe_tensor(reader, tensor, layout);
    if (reader->status != OPD_OK) {
        return;
    }
    size_t count = (size_t)opd_shape_count(tensor->rank, tensor->shape);
    if (input->form == INPUT_BINARY && input->source.size != opd_tensor_bytes(tensor)) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "binary_data_size is %zu, but the shape and datatype make %zu bytes",
                    input->source.size, opd_tensor_bytes(tensor));
    } else if (input->form == INPUT_JSON && !datatype_fits_json(tensor->dtype)) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "JSON cannot carry %s; send it as binary data",
                    datatype_name(tensor->dtype));
    } else if (input->form == INPUT_JSON && count > input->source.size / 2) {
        /* Known before any memory is set aside for them. */
        reader_fail(reader, OPD_INVALID_ARGUMENT, "data has fewer elements than the shape's %zu",
                    count);
    }
}

static void read_input(struct reader *reader, const struct inference *inference, const json_t *item,
                       struct span *binary, struct input *input)
{
    struct span json = {inference->body.data, inference->json_size};

    input->name = require_string(reader, item, "name");
    const char *datatype = require_string(reader, item, "datatype");
    const json_t *parameters = read_object(reader, item, "parameters");
    const struct layout *layout = read_layout(reader, parameters, inference->layout);
    const char *color = read_string(reader, parameters, "color");

    read_shape(reader, json, item, &input->tensor);
    read_source(reader, json, item, binary, input);
    if (reader->status != OPD_OK || !datatype) {
        return;
    }
    if (strcmp(datatype, "BYTES") == 0) {
        settle_image(reader, input);
        return;
    }
    input->tensor.dtype = datatype_from_name(datatype);
    if (input->tensor.dtype == OPD_DTYPE_NONE) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "datatype is \"%.100s\"; expected FP32, FP16, BF16, FP64, INT8, UINT8, INT16, "
                    "INT32, INT64, BOOL or BYTES",
                    datatype);
    }
    if (!color && input->tensor.dtype == OPD_UINT8) {
        color = read_string(reader, inference->parameters, "color");
    }
    input->color = color;
    settle_tensor(reader, input, layout);
}

static void read_inputs(struct reader *reader, struct inference *inference)
{
    const json_t *items = read_array(reader, inference->root, "inputs");
    struct span binary = {inference->body.data + inference->json_size,
                          inference->body.size - inference->json_size};

    if (!items) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "inputs is missing");
    }
    inference->inputs = new_array(reader, "inputs", json_array_size(items), sizeof(struct input));
    for (size_t i = 0; reader->status == OPD_OK && i < json_array_size(items); i++) {
        struct input *input = &inference->inputs[inference->input_count++];

        read_input(reader, inference, json_array_get(items, i), &binary, input);
        blame(reader, "input", i, input->name);
    }
    if (binary.size > 0) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "%zu bytes after the JSON belong to no input",
                    binary.size);
    }
}

static void read_outputs(struct reader *reader, struct inference *inference)
{
    const json_t *items = read_array(reader, inference->root, "outputs");

    inference->outputs =
        new_array(reader, "outputs", json_array_size(items), sizeof(struct output));
    for (size_t i = 0; reader->status == OPD_OK && i < json_array_size(items); i++) {
        struct output *output = &inference->outputs[inference->output_count++];
        const json_t *item = json_array_get(items, i);

        output->name = require_string(reader, item, "name");
        const json_t *parameters = read_object(reader, item, "parameters");
        output->binary = read_flag(reader, parameters, "binary_data", inference->binary);
        output->classes = read_count(reader, parameters, "classification", 0);
        refuse_extension(reader, parameters, "shared_memory_region", "shared memory");
        blame(reader, "output", i, output->name);
    }
}

static bool is_photograph(struct span body)
{
    return body.size > 4 &&
           (memcmp(body.data, "\xff\xd8\xff", 3) == 0 || memcmp(body.data, "\x89PNG", 4) == 0);
}

opd_status inference_decode(struct inference *inference, opd_error *error)
{
    struct span json = {inference->body.data, inference->json_size};
    struct reader reader = {envelope_parse(json, &inference->root, error), error};

    if (reader.status != OPD_OK) {
        if (is_photograph(json)) {
            error_append(error, "; a photograph goes to /classify in place of /infer");
        }
        return reader.status;
    }
    json_t *parameters = read_object(&reader, inference->root, "parameters");
    if (parameters && json_object_update(inference->parameters, parameters) != 0) {
        reader_fail(&reader, OPD_OVERLOADED, "out of memory");
    }
    inference->id = read_string(&reader, inference->root, "id");
    read_options(&reader, inference);
    read_inputs(&reader, inference);
    read_outputs(&reader, inference);
    return reader.status;
}

/* Makes the whole body the model's one input. NULL on failure. */
static struct input *sole_input(struct reader *reader, struct inference *inference,
                                const struct interface *interface)
{
    read_options(reader, inference);
    if (interface->input_count != 1) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "a body without JSON is one input, but the model has %zu",
                    interface->input_count);
    }
    inference->inputs = new_array(reader, "inputs", 1, sizeof(struct input));
    if (!inference->inputs) {
        return NULL;
    }
    /* A copy, since the model may be unloaded while the request waits. */
    inference->root = json_string_nocheck(interface->inputs[0].name);
    if (!inference->root) {
        reader_fail(reader, OPD_OVERLOADED, "out of memory");
        return NULL;
    }
    inference->input_count = 1;
    inference->inputs[0].name = json_string_value(inference->root);
    inference->inputs[0].source = inference->body;
    return inference->inputs;
}

/* One sample, whose size settles at most one free axis. */
static void deduce_shape(struct reader *reader, const struct port *port, size_t size,
                         opd_tensor *tensor)
{
    size_t fixed = opd_dtype_size(port->dtype);
    int free_axes = 0;
    int free_axis = 0;

    for (int axis = 0; axis < port->rank; axis++) {
        tensor->shape[axis] = port->shape[axis] == PORT_FREE ? 1 : port->shape[axis];
        fixed = size_multiply(fixed, (size_t)tensor->shape[axis]);
        if (port->shape[axis] == PORT_FREE) {
            free_axes += axis > 0;
            free_axis = axis;
        }
    }
    bool is_free = port->rank > 0 && port->shape[free_axis] == PORT_FREE && fixed > 0;
    if (port->rank == PORT_FREE || free_axes > 1) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "a body without JSON does not settle the shape of input \"%.200s\", which has "
                    "several free axes",
                    port->name);
    } else if (is_free ? size % fixed != 0 : size != fixed) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "the body has %zu bytes, but input \"%.200s\" takes %s%zu", size, port->name,
                    is_free ? "a multiple of " : "", fixed);
    } else {
        tensor->shape[free_axis] = is_free ? (int64_t)(size / fixed) : tensor->shape[free_axis];
        tensor->rank = port->rank;
        tensor->dtype = port->dtype;
    }
}

opd_status inference_decode_raw(struct inference *inference, const struct interface *interface,
                                opd_error *error)
{
    struct reader reader = {OPD_OK, error};
    struct input *input = sole_input(&reader, inference, interface);

    if (input) {
        inference->binary = true;
        deduce_shape(&reader, interface->inputs, input->source.size, &input->tensor);
        describe_tensor(&reader, &input->tensor, inference->layout);
    }
    return reader.status;
}

opd_status inference_decode_photograph(struct inference *inference,
                                       const struct interface *interface, opd_error *error)
{
    struct reader reader = {OPD_OK, error};
    struct input *input = sole_input(&reader, inference, interface);

    inference->top_k = read_count(&reader, inference->parameters, "top_k", DEFAULT_TOP_K);
    if (inference->top_k == 0) {
        reader_fail(&reader, OPD_INVALID_ARGUMENT, "top_k: expected a positive number");
    }
    const char *output = read_string(&reader, inference->parameters, "output");
    inference->outputs = new_array(&reader, "outputs", 1, sizeof(struct output));
    if (input && inference->outputs) {
        input->form = INPUT_IMAGE;
        inference->outputs[0].name = output;
        inference->output_count = output != NULL;
    }
    return reader.status;
}
