/* Reads a request's body as an inference, in any of its three forms. */
#include <inttypes.h>
#include <strings.h>

#include "daemon/base/size.h"
#include "daemon/server/frontends/http/inference.h"
#include "daemon/server/frontends/http/json_tensor.h"
#include "proto/messages/image_header.h"
#include "proto/messages/preprocess.h"
#include "proto/util/text.h"

enum {
    DEFAULT_TOP_K = 5,
};

/* The first is the default. */
static const struct infer_layout layouts[] = {
    {"NCHW", 0, OPD_CONTIGUOUS},    {"NCDHW", 0, OPD_CONTIGUOUS},
    {"NCW", 0, OPD_CONTIGUOUS},     {"NWC", 3, OPD_CHANNELS_LAST_1D},
    {"NHWC", 4, OPD_CHANNELS_LAST}, {"NDHWC", 5, OPD_CHANNELS_LAST_3D},
};

static const struct infer_layout *read_layout(struct json_reader *reader, const json_t *parameters,
                                              const struct infer_layout *fallback)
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

/* A tensor whose own axes are in the client's order passes as it is. */
static const struct infer_layout *reordering(const struct inference *inference,
                                             const struct infer_layout *layout)
{
    return inference->channels_last && layout->format == OPD_CHANNELS_LAST ? layouts : layout;
}

static void refuse_extension(struct json_reader *reader, const json_t *parameters, const char *key,
                             const char *extension)
{
    const json_t *value = json_object_get(parameters, key);
    bool is_set = json_is_true(value) || json_integer_value(value) || json_string_length(value);

    if (is_set) {
        reader_fail(reader, OPD_UNSUPPORTED, "%s: opd does not have the %s extension", key,
                    extension);
    }
}

static void read_options(struct json_reader *reader, struct inference *inference)
{
    const json_t *parameters = inference->parameters;
    int64_t level = read_count(reader, parameters, "priority", 0);
    int64_t timeout_us = read_count(reader, parameters, "timeout", 0);

    inference->priority = level > 0 ? DEFAULT_PRIORITY_LEVEL - level : 0;
    inference->timeout_ms = timeout_us / 1000 + (timeout_us % 1000 > 0);
    inference->layout = read_layout(reader, parameters, layouts);
    inference->reorder = reordering(inference, inference->layout);
    inference->device = read_string(reader, parameters, "device");
    inference->strict = read_flag(reader, parameters, "strict", false);
    inference->binary = read_flag(reader, parameters, "binary_data_output", false);
    refuse_extension(reader, parameters, "sequence_id", "sequence");
}

static void *new_array(struct json_reader *reader, const char *what, size_t count, size_t size)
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

static const char *require_string(struct json_reader *reader, const json_t *object, const char *key)
{
    const char *text = read_string(reader, object, key);

    if (!text) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "%s is missing", key);
    }
    return text;
}

/* Says whose fault it was, if there is one. */
static void prefix_error(const struct json_reader *reader, const char *kind, size_t index,
                         const char *name)
{
    if (reader->status != OPD_OK && name) {
        (void)error_prefix(reader->error, "%s \"%.200s\": ", kind, name);
    } else if (reader->status != OPD_OK) {
        (void)error_prefix(reader->error, "%ss[%zu]: ", kind, index);
    }
}

static void read_shape(struct json_reader *reader, struct http_span json, const json_t *item,
                       opd_tensor *tensor)
{
    struct http_span array;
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
static void read_source(struct json_reader *reader, struct http_span json, const json_t *item,
                        struct http_span *binary, struct infer_input *input)
{
    const json_t *parameters = read_object(reader, item, "parameters");
    const json_t *data = read_array(reader, item, "data");
    int64_t size = read_count(reader, parameters, "binary_data_size", -1);

    refuse_extension(reader, parameters, "shared_memory_region", "shared memory");
    if ((size >= 0) == (data != NULL)) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "expected either data or the parameter binary_data_size");
    } else if (envelope_array(json, data, &input->source)) {
        input->is_json = true;
    } else if ((uint64_t)size > binary->size) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "binary_data_size is %" PRId64 ", but only %zu bytes are left after the JSON, "
                    "whose size " HEADER_JSON_SIZE " gives",
                    size, binary->size);
    } else {
        input->source = (struct http_span){binary->data, (size_t)size};
        *binary = (struct http_span){binary->data + size, binary->size - (size_t)size};
    }
}

static void settle_files(struct json_reader *reader, struct infer_input *input)
{
    opd_tensor given = input->tensor;

    reader->status = opd_tensor_init(&input->tensor, NULL, OPD_UINT8, given.rank, given.shape,
                                     OPD_CONTIGUOUS, reader->error);
    size_t count = reader->status == OPD_OK ? opd_tensor_bytes(&input->tensor) : 0;
    if (count > PICTURE_MAX_FILES) {
        reader_fail(reader, OPD_TOO_LARGE, "it has %zu files; the limit is %d", count,
                    PICTURE_MAX_FILES);
    }
    input->files = new_array(reader, "BYTES", count, sizeof *input->files);
    if (input->files) {
        input->file_count = count;
        reader->status = (input->is_json ? files_find_json : files_find_binary)(
            input->source, input->files, count, reader->error);
    }
}

/* The tensor has its dtype, and its shape in the model's order. */
static void describe_tensor(struct json_reader *reader, opd_tensor *tensor,
                            const struct infer_layout *layout)
{
    opd_tensor given = *tensor;
    opd_format format = layout->rank == given.rank ? layout->format : OPD_CONTIGUOUS;

    if (reader->status == OPD_OK) {
        reader->status = opd_tensor_init(tensor, NULL, given.dtype, given.rank, given.shape, format,
                                         reader->error);
    }
}

static void settle_tensor(struct json_reader *reader, struct infer_input *input,
                          const struct infer_layout *layout)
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
    if (!input->is_json && input->source.size != opd_tensor_bytes(tensor)) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "binary_data_size is %zu, but the shape and datatype make %zu bytes",
                    input->source.size, opd_tensor_bytes(tensor));
    } else if (input->is_json && !datatype_fits_json(tensor->dtype)) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "JSON cannot carry %s; send it as binary data",
                    datatype_name(tensor->dtype));
    } else if (input->is_json && count > input->source.size / 2) {
        /* Known before any memory is set aside for them. */
        reader_fail(reader, OPD_INVALID_ARGUMENT, "data has fewer elements than the shape's %zu",
                    count);
    }
}

static void read_input(struct json_reader *reader, const struct inference *inference,
                       const json_t *item, struct http_span *binary, struct infer_input *input)
{
    struct http_span json = {inference->body.data, inference->json_size};

    input->name = require_string(reader, item, "name");
    const char *datatype = require_string(reader, item, "datatype");
    const json_t *parameters = read_object(reader, item, "parameters");
    const struct infer_layout *layout = read_layout(reader, parameters, inference->layout);
    const char *color = read_string(reader, parameters, "color");

    read_shape(reader, json, item, &input->tensor);
    read_source(reader, json, item, binary, input);
    if (reader->status != OPD_OK || !datatype) {
        return;
    }
    if (strcmp(datatype, "BYTES") == 0) {
        settle_files(reader, input);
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
    settle_tensor(reader, input, color ? layout : reordering(inference, layout));
}

/* Left unused, it would let the client believe that its channels were put in order. */
static void check_color_is_used(struct json_reader *reader, const struct inference *inference)
{
    for (size_t i = 0; i < inference->input_count; i++) {
        if (inference->inputs[i].color || inference->inputs[i].files) {
            return;
        }
    }
    if (read_string(reader, inference->parameters, "color")) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "color describes pixels, which are UINT8, but no input has that datatype");
    }
}

static void read_inputs(struct json_reader *reader, struct inference *inference)
{
    const json_t *items = read_array(reader, inference->root, "inputs");
    struct http_span binary = {inference->body.data + inference->json_size,
                               inference->body.size - inference->json_size};

    if (!items) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "inputs is missing");
    }
    inference->inputs =
        new_array(reader, "inputs", json_array_size(items), sizeof(struct infer_input));
    for (size_t i = 0; reader->status == OPD_OK && i < json_array_size(items); i++) {
        struct infer_input *input = &inference->inputs[inference->input_count++];

        read_input(reader, inference, json_array_get(items, i), &binary, input);
        prefix_error(reader, "input", i, input->name);
    }
    if (binary.size > 0) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "%zu bytes after the JSON belong to no input",
                    binary.size);
    }
}

static void read_outputs(struct json_reader *reader, struct inference *inference)
{
    const json_t *items = read_array(reader, inference->root, "outputs");

    inference->outputs =
        new_array(reader, "outputs", json_array_size(items), sizeof(struct infer_output));
    for (size_t i = 0; reader->status == OPD_OK && i < json_array_size(items); i++) {
        struct infer_output *output = &inference->outputs[inference->output_count++];
        const json_t *item = json_array_get(items, i);

        output->name = require_string(reader, item, "name");
        const json_t *parameters = read_object(reader, item, "parameters");
        output->binary = read_flag(reader, parameters, "binary_data", inference->binary);
        output->classes = read_count(reader, parameters, "classification", 0);
        refuse_extension(reader, parameters, "shared_memory_region", "shared memory");
        prefix_error(reader, "output", i, output->name);
    }
}

opd_status inference_decode(struct inference *inference, opd_error *error)
{
    struct http_span json = {inference->body.data, inference->json_size};
    struct json_reader reader = {envelope_parse(json, &inference->root, error), error};

    if (reader.status != OPD_OK) {
        if (image_has_signature(json.data, json.size)) {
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
    check_color_is_used(&reader, inference);
    read_outputs(&reader, inference);
    return reader.status;
}

/* Makes the whole body the model's one input. NULL on failure. */
static struct infer_input *sole_input(struct json_reader *reader, struct inference *inference,
                                      const struct interface *interface)
{
    read_options(reader, inference);
    if (interface->input_count != 1) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "a body without JSON is one input, but the model has %zu",
                    interface->input_count);
    }
    inference->inputs = new_array(reader, "inputs", 1, sizeof(struct infer_input));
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
static void deduce_shape(struct json_reader *reader, const struct port *port, size_t size,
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

enum channels {
    CHANNELS_UNCLEAR,
    CHANNELS_FIRST,
    CHANNELS_LAST
};

/* ONNX does not say what an input's axes mean, so this goes by its settings or else by its shape.
 */
static enum channels find_channels(const struct port *port)
{
    enum axes axes = port->preprocess ? port->preprocess->layout : AXES_NONE;
    int64_t first = port->shape[1];
    int64_t last = port->shape[port->rank - 1];
    bool first_is_color = first == 1 || first == 3;
    bool last_is_color = last == 1 || last == 3;

    if (axes != AXES_NONE) {
        return axes == AXES_NCHW || axes == AXES_CHW ? CHANNELS_FIRST : CHANNELS_LAST;
    }
    if (first_is_color || last_is_color) {
        return !last_is_color ? CHANNELS_FIRST : !first_is_color ? CHANNELS_LAST : CHANNELS_UNCLEAR;
    }
    bool few = first != PORT_FREE && first <= 4 && (last == PORT_FREE || last > 4);
    bool square = port->rank > 3 && last == port->shape[port->rank - 2] && last != first;
    return few || square ? CHANNELS_FIRST : CHANNELS_UNCLEAR;
}

/* No shape comes with the bytes, so nothing else would show that a layout does not fit them. */
static void check_raw_layout(struct json_reader *reader, const struct inference *inference,
                             const struct port *port)
{
    const struct infer_layout *layout = inference->layout;

    if (port->rank < 3 || !read_string(reader, inference->parameters, "layout") ||
        inference->reorder != layout) {
        return;
    }
    enum channels channels = find_channels(port);
    bool has_batch = !port->preprocess || port->preprocess->layout != AXES_CHW;
    if (layout->rank == 0
            ? channels == CHANNELS_LAST
            : channels != CHANNELS_FIRST || layout->rank != port->rank || !has_batch) {
        reader_fail(
            reader, OPD_INVALID_ARGUMENT,
            "layout %s is for an input of as many axes whose channels are axis 1, and the "
            "shape of \"%.200s\" does not show that; send its bytes in the model's own order "
            "with no layout, or give their shape in JSON",
            layout->name, port->name);
    }
}

/* Pictures of the size of the model's samples. */
static void settle_raw_pixels(struct json_reader *reader, const struct inference *inference,
                              const struct port *port, struct infer_input *input)
{
    const struct preprocess *preprocess = port->preprocess;
    const struct infer_layout *layout = inference->layout;
    int64_t channels = strcmp(input->color, "gray") == 0 ? 1 : 3;

    if (!preprocess) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "color makes the body pixels, but input \"%.200s\" has no preprocessing",
                    port->name);
        return;
    }
    /* Frames are interleaved and tensors planar, and the bytes do not tell which these are. */
    bool stated = read_string(reader, inference->parameters, "layout") != NULL;
    if (stated ? layout->rank != 0 && layout->rank != 4 : channels > 1) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "these pixels need the layout NHWC or NCHW");
    }
    const int64_t *size = preprocess->size;
    struct port pixels = {
        .name = port->name,
        .dtype = OPD_UINT8,
        .rank = 4,
        .shape = {PORT_FREE, channels, size[AXIS_Y] ? size[AXIS_Y] : PORT_FREE,
                  size[AXIS_X] ? size[AXIS_X] : PORT_FREE},
    };
    deduce_shape(reader, &pixels, input->source.size, &input->tensor);
    describe_tensor(reader, &input->tensor, layout);
}

opd_status inference_decode_raw(struct inference *inference, const struct interface *interface,
                                opd_error *error)
{
    struct json_reader reader = {OPD_OK, error};
    struct infer_input *input = sole_input(&reader, inference, interface);

    if (!input) {
        return reader.status;
    }
    inference->binary = true;
    input->color = read_string(&reader, inference->parameters, "color");
    if (input->color) {
        settle_raw_pixels(&reader, inference, interface->inputs, input);
    } else {
        check_raw_layout(&reader, inference, interface->inputs);
        deduce_shape(&reader, interface->inputs, input->source.size, &input->tensor);
        describe_tensor(&reader, &input->tensor, inference->reorder);
    }
    return reader.status;
}

opd_status inference_decode_photograph(struct inference *inference,
                                       const struct interface *interface, opd_error *error)
{
    struct json_reader reader = {OPD_OK, error};
    struct infer_input *input = sole_input(&reader, inference, interface);

    inference->top_k = read_count(&reader, inference->parameters, "top_k", DEFAULT_TOP_K);
    if (inference->top_k == 0) {
        reader_fail(&reader, OPD_INVALID_ARGUMENT, "top_k: expected a positive number");
    }
    const char *output = read_string(&reader, inference->parameters, "output");
    inference->outputs = new_array(&reader, "outputs", 1, sizeof(struct infer_output));
    struct image_file *file =
        input && inference->outputs ? new_array(&reader, "files", 1, sizeof *file) : NULL;
    if (file) {
        *file = (struct image_file){.source = input->source, .size = input->source.size};
        input->files = file;
        input->file_count = 1;
        inference->outputs[0].name = output;
        inference->output_count = output != NULL;
    }
    return reader.status;
}
