#include "daemon/server/frontends/grpc/infer_request.h"

#include <math.h>
#include <stdlib.h>

#include "daemon/base/size.h"
#include "daemon/server/frontends/grpc/typed_contents.h"
#include "daemon/server/frontends/grpc/wire.h"
#include "daemon/server/frontends/oip/inference_rules.h"

enum {
    REQUEST_INPUTS = 5,
    REQUEST_RAW_CONTENTS = 7,
    INPUT_CONTENTS = 5,
};

static bool is_part(const struct wire_field *field, unsigned number)
{
    return field->number == number && field->type == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED;
}

/* Copies a request's fields, or an input's, and leaves the tensors empty. So each field takes some
 * room, which bounds the work. False if the text is malformed. */
static bool copy_envelope(struct byte_span text, bool is_input, struct json_writer *writer)
{
    unsigned tensors = is_input ? INPUT_CONTENTS : REQUEST_RAW_CONTENTS;
    struct wire_field field;

    while (!writer_is_full(writer) && wire_read_field(&text, &field)) {
        if (is_part(&field, tensors)) {
            wire_write_head(writer, tensors, 0);
        } else if (is_part(&field, REQUEST_INPUTS)) {
            size_t start = wire_begin(writer, REQUEST_INPUTS);

            if (!copy_envelope(field.bytes, true, writer)) {
                return false;
            }
            wire_end(writer, start);
        } else {
            write_bytes(writer, field.whole.data, field.whole.size);
        }
    }
    return text.size == 0 || writer_is_full(writer);
}

opd_status infer_request_unpack(struct byte_span message, ProtobufCMessage **envelope,
                                opd_error *error)
{
    char bytes[LONGEST_ENVELOPE];
    struct json_writer writer = {.data = bytes, .capacity = sizeof bytes};

    *envelope = NULL;
    if (!copy_envelope(message, false, &writer)) {
        return wire_malformed(error);
    }
    if (writer_is_full(&writer)) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the request has more than %d bytes outside its tensors", LONGEST_ENVELOPE);
    }
    return wire_unpack(&oip__infer_request__descriptor, (struct byte_span){bytes, writer.size},
                       envelope, error);
}

/* Takes the text up to the end of its next such field. */
static bool next_part(struct byte_span *text, unsigned number, struct byte_span *part)
{
    struct wire_field field;

    while (wire_read_field(text, &field)) {
        if (is_part(&field, number)) {
            *part = field.bytes;
            return true;
        }
    }
    return false;
}

static json_t *parameter_value(const Oip__Parameter *parameter)
{
    switch (parameter ? parameter->value_case : OIP__PARAMETER__VALUE__NOT_SET) {
    case OIP__PARAMETER__VALUE_BOOL_PARAM:
        return json_boolean(parameter->bool_param);
    case OIP__PARAMETER__VALUE_INT64_PARAM:
        return json_integer(parameter->int64_param);
    case OIP__PARAMETER__VALUE_UINT64_PARAM:
        return json_integer((json_int_t)size_min(parameter->uint64_param, INT64_MAX));
    case OIP__PARAMETER__VALUE_STRING_PARAM:
        return json_string(parameter->string_param);
    case OIP__PARAMETER__VALUE_DOUBLE_PARAM: /* JSON has no others, and no reader takes an array */
        return isfinite(parameter->double_param) ? json_real(parameter->double_param)
                                                 : json_array();
    default:
        return json_null();
    }
}

static void add_parameter(struct json_reader *reader, json_t *parameters, const char *key,
                          const Oip__Parameter *value)
{
    if (json_object_set_new(parameters, key, parameter_value(value)) != 0) {
        reader_fail(reader, OPD_OVERLOADED, "out of memory");
    }
}

/* An empty object that lasts as long as the inference, or NULL. */
static json_t *new_parameters(struct json_reader *reader, struct inference *inference)
{
    json_t *parameters = json_object();

    if (json_array_append_new(inference->root, parameters) != 0) {
        reader_fail(reader, OPD_OVERLOADED, "out of memory");
        return NULL;
    }
    return parameters;
}

/* `fields` are the input's own, and `raw` is NULL unless the request has raw contents for it. */
static void read_source(struct json_reader *reader, struct byte_span fields,
                        const struct byte_span *raw, struct infer_input *input)
{
    struct byte_span contents = {"", 0};
    struct byte_span second;

    if (next_part(&fields, INPUT_CONTENTS, &contents) &&
        next_part(&fields, INPUT_CONTENTS, &second)) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "contents appears twice");
    } else if (raw && contents.size > 0) {
        reader_fail(
            reader, OPD_INVALID_ARGUMENT,
            "it has contents, but the request has raw_input_contents; use one or the other");
    }
    input->source = raw ? *raw : contents;
    input->codec = raw ? NULL : &contents_codec;
}

static void read_input(struct json_reader *reader, struct inference *inference,
                       const Oip__Tensor *given, struct infer_input *input)
{
    json_t *parameters = new_parameters(reader, inference);

    input->name = given->name;
    for (size_t i = 0; i < given->n_parameters; i++) {
        add_parameter(reader, parameters, given->parameters[i]->key, given->parameters[i]->value);
    }
    inference_refuse_shared_memory(reader, parameters);
    if (given->n_shape > OPD_MAX_RANK) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "shape has %zu axes; the limit is %d",
                    given->n_shape, OPD_MAX_RANK);
        return;
    }
    for (size_t i = 0; i < given->n_shape; i++) {
        input->tensor.shape[input->tensor.rank++] = given->shape[i];
    }
    inference_settle_input(reader, inference, input, given->datatype, parameters);
}

static void read_inputs(struct json_reader *reader, struct inference *inference,
                        const Oip__InferRequest *envelope)
{
    struct byte_span inputs = inference->body;
    struct byte_span raws = inference->body;
    struct byte_span fields = {0};
    struct byte_span raw;
    size_t raw_count = 0;

    while (next_part(&raws, REQUEST_RAW_CONTENTS, &raw)) {
        raw_count++;
    }
    if (raw_count > 0 && raw_count != envelope->n_inputs) {
        reader_fail(reader, OPD_INVALID_ARGUMENT,
                    "raw_input_contents has %zu items, but inputs has %zu", raw_count,
                    envelope->n_inputs);
    }
    raws = inference->body;
    inference->inputs =
        reader_new_array(reader, "inputs", envelope->n_inputs, sizeof(struct infer_input));
    for (size_t i = 0; reader->status == OPD_OK && i < envelope->n_inputs; i++) {
        struct infer_input *input = &inference->inputs[inference->input_count++];

        (void)next_part(&inputs, REQUEST_INPUTS, &fields);
        read_source(reader, fields, next_part(&raws, REQUEST_RAW_CONTENTS, &raw) ? &raw : NULL,
                    input);
        read_input(reader, inference, envelope->inputs[i], input);
        reader_blame(reader, "input", i, input->name);
    }
}

static void read_outputs(struct json_reader *reader, struct inference *inference,
                         const Oip__InferRequest *envelope)
{
    inference->outputs =
        reader_new_array(reader, "outputs", envelope->n_outputs, sizeof(struct infer_output));
    for (size_t i = 0; reader->status == OPD_OK && i < envelope->n_outputs; i++) {
        struct infer_output *output = &inference->outputs[inference->output_count++];
        const Oip__RequestedOutput *given = envelope->outputs[i];
        json_t *parameters = new_parameters(reader, inference);

        for (size_t k = 0; k < given->n_parameters; k++) {
            add_parameter(reader, parameters, given->parameters[k]->key,
                          given->parameters[k]->value);
        }
        *output = (struct infer_output){.name = given->name, .binary = true};
        inference_settle_output(reader, output, parameters);
        reader_blame(reader, "output", i, output->name);
    }
}

opd_status infer_request_read(struct inference *inference, const Oip__InferRequest *envelope,
                              opd_error *error)
{
    struct json_reader reader = {OPD_OK, error};

    inference->root = json_array();
    inference->id = envelope->id;
    for (size_t i = 0; i < envelope->n_parameters; i++) {
        add_parameter(&reader, inference->parameters, envelope->parameters[i]->key,
                      envelope->parameters[i]->value);
    }
    inference_read_options(&reader, inference);
    inference->binary = true;
    read_inputs(&reader, inference, envelope);
    inference_check_color(&reader, inference);
    read_outputs(&reader, inference, envelope);
    return reader.status;
}
