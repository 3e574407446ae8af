/* Reads a request's body as an inference, in any of its three forms. */
#include <inttypes.h>

#include "daemon/base/size.h"
#include "daemon/server/frontends/http/inference_body.h"
#include "daemon/server/frontends/http/json_envelope.h"
#include "daemon/server/frontends/http/json_tensor.h"
#include "daemon/server/frontends/oip/inference_rules.h"
#include "proto/messages/image_header.h"
#include "proto/messages/preprocess.h"
#include "proto/util/text.h"

enum {
    DEFAULT_TOP_K = 5,
};

static const char *require_string(struct json_reader *reader, const json_t *object, const char *key)
{
    const char *text = read_string(reader, object, key);

    if (!text) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "%s is missing", key);
    }
    return text;
}

static void read_shape(struct json_reader *reader, struct byte_span json, const json_t *item,
                       opd_tensor *tensor)
{
    struct byte_span array;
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
static void read_source(struct json_reader *reader, struct byte_span json, const json_t *item,
                        struct byte_span *binary, struct infer_input *input)
{
    const json_t *parameters = read_object(reader, item, "parameters");
    const json_t *data = read_array(reader, item, "data");
    int64_t size = read_count(reader, parameters, "binary_data_size", -1);

    inference_refuse_shared_memory(reader, parameters);
    if ((size >= 0) == (data != NULL)) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "expected either data or the parameter binary_data_size");
    } else if (envelope_array(json, data, &input->source)) {
        input->codec = &json_codec;
    } else if ((uint64_t)size > binary->size) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "binary_data_size is %" PRId64 ", but only %zu bytes are left after the JSON, "
                    "whose size " HEADER_JSON_SIZE " gives",
                    size, binary->size);
    } else {
        input->source = (struct byte_span){binary->data, (size_t)size};
        *binary = (struct byte_span){binary->data + size, binary->size - (size_t)size};
    }
}

static void read_input(struct json_reader *reader, const struct inference *inference,
                       const json_t *item, struct byte_span *binary, struct infer_input *input)
{
    struct byte_span json = {inference->body.data, inference->json_size};

    input->name = require_string(reader, item, "name");
    const char *datatype = require_string(reader, item, "datatype");
    const json_t *parameters = read_object(reader, item, "parameters");

    read_shape(reader, json, item, &input->tensor);
    read_source(reader, json, item, binary, input);
    inference_settle_input(reader, inference, input, datatype, parameters);
}

static void read_inputs(struct json_reader *reader, struct inference *inference)
{
    const json_t *items = read_array(reader, inference->root, "inputs");
    struct byte_span binary = {inference->body.data + inference->json_size,
                               inference->body.size - inference->json_size};

    if (!items) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "inputs is missing");
    }
    inference->inputs =
        reader_new_array(reader, "inputs", json_array_size(items), sizeof(struct infer_input));
    for (size_t i = 0; reader->status == OPD_OK && i < json_array_size(items); i++) {
        struct infer_input *input = &inference->inputs[inference->input_count++];

        read_input(reader, inference, json_array_get(items, i), &binary, input);
        reader_blame(reader, "input", i, input->name);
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
        reader_new_array(reader, "outputs", json_array_size(items), sizeof(struct infer_output));
    for (size_t i = 0; reader->status == OPD_OK && i < json_array_size(items); i++) {
        struct infer_output *output = &inference->outputs[inference->output_count++];
        const json_t *item = json_array_get(items, i);

        output->name = require_string(reader, item, "name");
        const json_t *parameters = read_object(reader, item, "parameters");
        output->binary = read_flag(reader, parameters, "binary_data", inference->binary);
        inference_settle_output(reader, output, parameters);
        reader_blame(reader, "output", i, output->name);
    }
}

opd_status inference_decode(struct inference *inference, opd_error *error)
{
    struct byte_span json = {inference->body.data, inference->json_size};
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
    inference_read_options(&reader, inference);
    read_inputs(&reader, inference);
    inference_check_color(&reader, inference);
    read_outputs(&reader, inference);
    return reader.status;
}

/* Makes the whole body the model's one input. NULL on failure. */
static struct infer_input *sole_input(struct json_reader *reader, struct inference *inference,
                                      const struct interface *interface)
{
    inference_read_options(reader, inference);
    if (interface->input_count != 1) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "a body without JSON is one input, but the model has %zu",
                    interface->input_count);
    }
    inference->inputs = reader_new_array(reader, "inputs", 1, sizeof(struct infer_input));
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
    inference_describe_tensor(reader, &input->tensor, layout);
}

/* The body is one file, or one frame. */
static void settle_file(struct json_reader *reader, const struct inference *inference,
                        struct infer_input *input)
{
    input->frame = read_string(reader, inference->parameters, "frame");
    input->files = reader_new_array(reader, "files", 1, sizeof *input->files);
    if (input->files) {
        *input->files = (struct image_file){.source = input->source, .size = input->source.size};
        input->file_count = 1;
    }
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
    if (json_object_get(inference->parameters, "frame")) {
        settle_file(&reader, inference, input);
    } else if (input->color) {
        settle_raw_pixels(&reader, inference, interface->inputs, input);
    } else {
        struct port port = interface->inputs[0];

        triton_ports_declare(inference->ports, true, &port);
        check_raw_layout(&reader, inference, &port);
        deduce_shape(&reader, &port, input->source.size, &input->tensor);
        inference_describe_tensor(&reader, &input->tensor, inference->reorder);
        if (reader.status == OPD_OK) {
            return triton_ports_take(inference->ports, input->name, &input->tensor, error);
        }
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
    inference->profile = read_flag(&reader, inference->parameters, "profile", false);
    const char *output = read_string(&reader, inference->parameters, "output");
    inference->outputs = reader_new_array(&reader, "outputs", 1, sizeof(struct infer_output));
    if (input && inference->outputs) {
        settle_file(&reader, inference, input);
        inference->outputs[0].name = output;
        inference->output_count = output != NULL;
    }
    return reader.status;
}
