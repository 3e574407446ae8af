#include "daemon/server/frontends/oip/inference_rules.h"

#include <stdlib.h>
#include <strings.h>

#include "daemon/base/size.h"
#include "daemon/server/config/triton_batching.h"
#include "proto/messages/preprocess.h"
#include "proto/util/text.h"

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

void inference_refuse_shared_memory(struct json_reader *reader, const json_t *parameters)
{
    refuse_extension(reader, parameters, "shared_memory_region", "shared memory");
}

void inference_read_options(struct json_reader *reader, struct inference *inference)
{
    const json_t *parameters = inference->parameters;
    int64_t level = read_count(reader, parameters, "priority", 0);
    struct triton_wait wait =
        triton_batching_wait(inference->triton ? inference->triton->fields : NULL, level,
                             read_count(reader, parameters, "timeout", 0));

    inference->priority = wait.priority;
    inference->timeout_ms = wait.timeout_us / 1000 + (wait.timeout_us % 1000 > 0);
    inference->layout = read_layout(reader, parameters, layouts);
    inference->reorder = reordering(inference, inference->layout);
    inference->device = read_string(reader, parameters, "device");
    inference->strict = read_flag(reader, parameters, "strict", false);
    inference->binary = read_flag(reader, parameters, "binary_data_output", false);
    refuse_extension(reader, parameters, "sequence_id", "sequence");
}

void *reader_new_array(struct json_reader *reader, const char *what, size_t count, size_t size)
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

void reader_blame(const struct json_reader *reader, const char *kind, size_t index,
                  const char *name)
{
    if (reader->status != OPD_OK && name) {
        (void)error_prefix(reader->error, "%s \"%.200s\": ", kind, name);
    } else if (reader->status != OPD_OK) {
        (void)error_prefix(reader->error, "%ss[%zu]: ", kind, index);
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
    input->files = reader_new_array(reader, "BYTES", count, sizeof *input->files);
    if (input->files) {
        input->file_count = count;
        reader->status = (input->codec ? input->codec->find_files : files_find_binary)(
            input->source, input->files, count, reader->error);
    }
}

void inference_describe_tensor(struct json_reader *reader, opd_tensor *tensor,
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
    inference_describe_tensor(reader, tensor, layout);
    if (reader->status != OPD_OK) {
        return;
    }
    size_t count = (size_t)opd_shape_count(tensor->rank, tensor->shape);
    if (input->codec) {
        reader->status = input->codec->check(input->source, tensor->dtype, count, reader->error);
    } else if (input->source.size != opd_tensor_bytes(tensor)) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "its binary data has %zu bytes, but the shape and datatype make %zu bytes",
                    input->source.size, opd_tensor_bytes(tensor));
    }
}

static void refuse_frame(struct json_reader *reader)
{
    reader_fail(reader, OPD_INVALID_ARGUMENT,
                "frame needs an input of datatype BYTES, with one frame in each element");
}

void inference_settle_input(struct json_reader *reader, const struct inference *inference,
                            struct infer_input *input, const char *datatype,
                            const json_t *parameters)
{
    const struct infer_layout *layout = read_layout(reader, parameters, inference->layout);
    const char *color = read_string(reader, parameters, "color");
    const char *frame = read_string(reader, parameters, "frame");

    if (reader->status != OPD_OK) {
        return;
    }
    if (strcmp(datatype, "BYTES") == 0) {
        settle_files(reader, input);
        input->frame = frame ? frame : read_string(reader, inference->parameters, "frame");
        return;
    }
    if (frame) {
        refuse_frame(reader);
    }
    input->tensor.dtype = datatype_from_name(datatype);
    if (input->tensor.dtype == OPD_DTYPE_NONE) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "datatype is \"%.100s\"; expected FP32, FP16, BF16, FP64, INT8, UINT8, INT16, "
                    "UINT16, INT32, UINT32, INT64, UINT64, BOOL or BYTES",
                    datatype);
    }
    if (!color && input->tensor.dtype == OPD_UINT8) {
        color = read_string(reader, inference->parameters, "color");
    }
    input->color = color;
    settle_tensor(reader, input, color ? layout : reordering(inference, layout));
    if (reader->status == OPD_OK && !color) {
        reader->status =
            triton_ports_take(inference->ports, input->name, &input->tensor, reader->error);
    }
}

void inference_check_color(struct json_reader *reader, const struct inference *inference)
{
    bool has_files = false;
    bool has_pixels = false;

    for (size_t i = 0; i < inference->input_count; i++) {
        has_files |= inference->inputs[i].files != NULL;
        has_pixels |= inference->inputs[i].color != NULL;
    }
    if (!has_files && read_string(reader, inference->parameters, "frame")) {
        refuse_frame(reader);
    }
    if (!has_files && !has_pixels && read_string(reader, inference->parameters, "color")) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "color describes pixels, which are UINT8, but no input has that datatype");
    }
}

void inference_settle_output(struct json_reader *reader, struct infer_output *output,
                             const json_t *parameters)
{
    output->classes = read_count(reader, parameters, "classification", 0);
    inference_refuse_shared_memory(reader, parameters);
}
