#include "daemon/server/config/ensemble.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/server/config/triton_ports.h"
#include "proto/util/text.h"

enum {
    MOST_TENSORS = 4096
};

struct reading {
    struct pipeline *pipeline;
    int line; /* that a fault names */
    opd_error *error;
};

static opd_status mismatch(struct reading *reading, const struct textproto_field *field,
                           const char *expected)
{
    reading->line = field->line;
    return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT, "%s must be %s", field->name, expected);
}

/* `names` ends with NULL. */
static opd_status check_message(struct reading *reading, const struct textproto_field *message,
                                const char *const *names)
{
    if (message->kind != TEXTPROTO_MESSAGE) {
        return mismatch(reading, message, "a message in braces");
    }
    for (const struct textproto_field *field = message->fields; field; field = field->next) {
        const char *const *name = names;

        while (*name && strcmp(*name, field->name) != 0) {
            name++;
        }
        if (!*name) {
            reading->line = field->line;
            return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT, "unknown field \"%.100s\"",
                            field->name);
        }
    }
    reading->line = message->line;
    return OPD_OK;
}

/* Sets *found to a field that does not repeat, or to NULL. */
static opd_status find_single(struct reading *reading, const struct textproto_field *fields,
                              const char *name, const struct textproto_field **found)
{
    *found = textproto_find(fields, name);
    const struct textproto_field *second = *found ? textproto_find((*found)->next, name) : NULL;

    return second ? mismatch(reading, second, "set only once") : OPD_OK;
}

static opd_status read_name(struct reading *reading, const struct textproto_field *message,
                            const char *key, const char **name)
{
    const struct textproto_field *field;
    char escaped[REQUEST_MAX_TEXT + 1];

    if (find_single(reading, message->fields, key, &field)) {
        return reading->error->status;
    }
    if (!field) {
        reading->line = message->line;
        return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT, "%s needs a %s", message->name, key);
    }
    text_escape(escaped, sizeof escaped, field->text, strlen(field->text));
    if (field->kind != TEXTPROTO_STRING || !escaped[0] || strcmp(escaped, field->text) != 0) {
        return mismatch(reading, field, "a printable name in quotes, of at most 1024 bytes");
    }
    *name = field->text;
    return OPD_OK;
}

static opd_status read_integer(struct reading *reading, const struct textproto_field *field,
                               int64_t least, int64_t *value)
{
    char *end;

    errno = 0;
    *value = strtoll(field->text, &end, 0);
    if (field->kind != TEXTPROTO_WORD || *end || errno != 0 || *value < least) {
        return mismatch(reading, field, least < 0 ? "a whole number, or -1" : "a whole number");
    }
    return OPD_OK;
}

/* Tensors. */

static size_t find_tensor(const struct pipeline *pipeline, const char *name)
{
    size_t index = 0;

    while (index < pipeline->tensor_count && strcmp(pipeline->tensors[index].name, name) != 0) {
        index++;
    }
    return index;
}

static opd_status add_tensor(struct reading *reading, const char *name)
{
    struct pipeline *pipeline = reading->pipeline;
    struct pipeline_tensor tensor = {name, PIPELINE_NO_STEP};

    if (pipeline->tensor_count == MOST_TENSORS) {
        return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT, "there may be at most %d tensors",
                        MOST_TENSORS);
    }
    return POOL_APPEND(&pipeline->pool, pipeline->tensors, pipeline->tensor_count, tensor)
               ? OPD_OK
               : FAIL_NO_MEMORY(reading->error);
}

/* An input of TYPE_STRING has none. */
static opd_status read_dtype(struct reading *reading, const struct textproto_field *message,
                             opd_dtype *dtype)
{
    const struct textproto_field *field = textproto_find(message->fields, "data_type");

    if (!field) {
        return mismatch(reading, message, "given a data_type");
    }
    *dtype = triton_dtype(field->text);
    bool is_string = strcmp(field->text, TRITON_STRING) == 0;
    if (*dtype != OPD_DTYPE_NONE || (is_string && strcmp(message->name, "input") == 0)) {
        return OPD_OK;
    }
    if (is_string) {
        reading->line = field->line;
        return OPD_FAIL(reading->error, OPD_UNSUPPORTED,
                        "an output cannot be " TRITON_STRING ", since no model here gives strings");
    }
    return mismatch(reading, field, "a type such as TYPE_FP32");
}

static opd_status read_port(struct reading *reading, const struct textproto_field *message,
                            struct port *port)
{
    *port = (struct port){
        .name = "", .rank = reading->pipeline->max_batch_size > 0, .shape = {PORT_FREE}};
    port->axis_names[0] = port->rank > 0 ? "N" : NULL;
    reading->line = message->line;
    if (read_name(reading, message, "name", &port->name) ||
        read_dtype(reading, message, &port->dtype)) {
        return reading->error->status;
    }
    FOR_EACH_FIELD (size, message->fields, "dims") {
        if (port->rank == OPD_MAX_RANK) {
            return mismatch(reading, size, "shorter, since a tensor has at most 8 axes");
        }
        if (read_integer(reading, size, PORT_FREE, &port->shape[port->rank++])) {
            return reading->error->status;
        }
    }
    if (find_tensor(reading->pipeline, port->name) < reading->pipeline->tensor_count) {
        return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT,
                        "\"%.100s\" is already an input or an output", port->name);
    }
    return add_tensor(reading, port->name);
}

static opd_status read_ports(struct reading *reading, const struct textproto_field *fields,
                             const char *key, struct port **ports, size_t *count)
{
    FOR_EACH_FIELD (message, fields, key) {
        struct port port;

        if (read_port(reading, message, &port)) {
            return reading->error->status;
        }
        if (!POOL_APPEND(&reading->pipeline->pool, *ports, *count, port)) {
            return FAIL_NO_MEMORY(reading->error);
        }
    }
    return *count > 0
               ? OPD_OK
               : OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT, "an ensemble needs an %s", key);
}

/* Steps. */

static opd_status read_binding(struct reading *reading, const struct textproto_field *entry,
                               struct pipeline_bindings *bindings)
{
    static const char *const names[] = {"key", "value", NULL};
    struct pipeline *pipeline = reading->pipeline;
    struct pipeline_binding binding = {.port = "", .name = ""};

    if (check_message(reading, entry, names) || read_name(reading, entry, "key", &binding.port) ||
        read_name(reading, entry, "value", &binding.name)) {
        return reading->error->status;
    }
    if (bindings->count == REQUEST_MAX_NAMES) {
        return mismatch(reading, entry, "given at most 1024 keys");
    }
    for (size_t i = 0; i < bindings->count; i++) {
        if (strcmp(bindings->items[i].port, binding.port) == 0) {
            return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT, "%s has the key \"%.100s\" twice",
                            entry->name, binding.port);
        }
    }
    binding.tensor = find_tensor(pipeline, binding.name);
    if (binding.tensor == pipeline->tensor_count && add_tensor(reading, binding.name)) {
        return reading->error->status;
    }
    return POOL_APPEND(&pipeline->pool, bindings->items, bindings->count, binding)
               ? OPD_OK
               : FAIL_NO_MEMORY(reading->error);
}

static opd_status read_output(struct reading *reading, const struct textproto_field *entry,
                              struct pipeline_step *step)
{
    struct pipeline *pipeline = reading->pipeline;

    if (read_binding(reading, entry, &step->outputs)) {
        return reading->error->status;
    }
    size_t index = step->outputs.items[step->outputs.count - 1].tensor;
    struct pipeline_tensor *tensor = &pipeline->tensors[index];
    if (index < pipeline->input_count || tensor->producer != PIPELINE_NO_STEP) {
        return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT,
                        "\"%.100s\" is already an input, or another output of a step",
                        tensor->name);
    }
    tensor->producer = (size_t)(step - pipeline->steps);
    return OPD_OK;
}

static opd_status read_step(struct reading *reading, const struct textproto_field *message)
{
    static const char *const names[] = {"model_name", "model_version",   "input_map",
                                        "output_map", "model_namespace", NULL};
    const struct textproto_field *version;

    if (check_message(reading, message, names)) {
        return reading->error->status;
    }
    struct pipeline_step *step =
        pipeline_add_step(reading->pipeline, message->line, reading->error);
    if (!step || read_name(reading, message, "model_name", &step->model) ||
        find_single(reading, message->fields, "model_version", &version) ||
        (version && read_integer(reading, version, -1, &step->version))) {
        return reading->error->status;
    }
    step->name = step->model;
    step->version = step->version > 0 ? step->version : 0;
    FOR_EACH_FIELD (entry, message->fields, "input_map") {
        if (read_binding(reading, entry, &step->inputs)) {
            return reading->error->status;
        }
    }
    FOR_EACH_FIELD (entry, message->fields, "output_map") {
        if (read_output(reading, entry, step)) {
            return reading->error->status;
        }
    }
    return step->outputs.count > 0 ? OPD_OK : mismatch(reading, message, "given an output_map");
}

static bool is_taken(const struct pipeline *pipeline, size_t tensor)
{
    bool taken = false;

    for (size_t i = 0; i < pipeline->step_count; i++) {
        for (size_t input = 0; input < pipeline->steps[i].inputs.count; input++) {
            taken |= pipeline->steps[i].inputs.items[input].tensor == tensor;
        }
    }
    return taken;
}

/* The data's flow sets the order. */
static opd_status link_steps(struct reading *reading)
{
    struct pipeline *pipeline = reading->pipeline;

    for (size_t i = pipeline->input_count; i < pipeline->tensor_count; i++) {
        if (pipeline->tensors[i].producer == PIPELINE_NO_STEP) {
            return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT,
                            "\"%.100s\" is no input, and no step's output_map gives it",
                            pipeline->tensors[i].name);
        }
    }
    for (size_t i = 0; i < pipeline->input_count; i++) {
        if (!pipeline->inputs[i].dtype && !is_taken(pipeline, i)) {
            return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT,
                            "no step's input_map takes \"%.100s\"", pipeline->inputs[i].name);
        }
    }
    for (size_t i = 0; i < pipeline->step_count; i++) {
        struct pipeline_step *step = &pipeline->steps[i];

        for (size_t input = 0; input < step->inputs.count; input++) {
            step->needs |= step_bit(pipeline->tensors[step->inputs.items[input].tensor].producer);
        }
    }
    return OPD_OK;
}

static opd_status read_fields(struct reading *reading, const struct textproto_field *fields)
{
    static const char *const names[] = {"step", "max_inflight_requests", NULL};
    struct pipeline *pipeline = reading->pipeline;
    const struct textproto_field *batch = textproto_find(fields, "max_batch_size");
    const struct textproto_field *scheduling = textproto_find(fields, "ensemble_scheduling");

    if (!scheduling) {
        return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT,
                        "an ensemble needs ensemble_scheduling");
    }
    if ((batch && read_integer(reading, batch, 0, &pipeline->max_batch_size)) ||
        read_ports(reading, fields, "input", &pipeline->inputs, &pipeline->input_count) ||
        read_ports(reading, fields, "output", &pipeline->outputs, &pipeline->output_count) ||
        check_message(reading, scheduling, names)) {
        return reading->error->status;
    }
    FOR_EACH_FIELD (step, scheduling->fields, "step") {
        if (read_step(reading, step)) {
            return reading->error->status;
        }
    }
    reading->line = scheduling->line;
    return link_steps(reading);
}

opd_status ensemble_read(struct pipeline *pipeline, opd_error *error)
{
    struct reading reading = {.pipeline = pipeline, .line = 1, .error = error};
    const struct textproto_field *fields;

    pipeline->is_ensemble = true;
    if (textproto_read(pipeline->path, &pipeline->pool, &fields, error)) {
        return error->status;
    }
    if (read_fields(&reading, fields)) {
        return error_prefix(error, "%s:%d: ", pipeline->path, reading.line);
    }
    return pipeline_check_order(pipeline, error);
}
