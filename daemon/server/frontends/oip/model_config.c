/* A model's configuration, as Triton's ModelConfig. Both protocols report it from here. */
#include <stdlib.h>
#include <string.h>

#include "daemon/server/config/triton_batching.h"
#include "daemon/server/frontends/oip/datatype.h"
#include "daemon/server/frontends/oip/documents.h"
#include "daemon/server/frontends/oip/json_writer.h"

static bool could_be_colors(int64_t size)
{
    return size >= 1 && size <= 4;
}

/* For one sample's axes. An ONNX file does not say what they mean, so their sizes must. */
static const char *format_of(int rank, const int64_t *shape)
{
    if (rank != 3) {
        return "FORMAT_NONE";
    }
    return could_be_colors(shape[2]) && !could_be_colors(shape[0]) ? "FORMAT_NHWC" : "FORMAT_NCHW";
}

/* `declared` is NULL unless the model's config.pbtxt has the port. */
static void pack_port(struct pack *pack, const struct port *port, bool is_input, bool batches,
                      const struct triton_port *declared)
{
    const struct textproto_field *fields = declared ? declared->message->fields : NULL;
    const char *format = triton_text(fields, "format");
    int skipped = batches && port->rank > 0;
    char type[16];

    (void)snprintf(type, sizeof type, "TYPE_%s", datatype_name(port->dtype));
    pack_map(pack, NULL);
    pack_string(pack, "name", port->name);
    pack_string(pack, "data_type", declared && declared->is_string ? TRITON_STRING : type);
    pack_ints(pack, "dims", (size_t)(port->rank - skipped), port->shape + skipped);
    if (declared && textproto_find(fields, "reshape")) {
        pack_map(pack, "reshape");
        pack_ints(pack, "shape", (size_t)(declared->model.rank - skipped),
                  declared->model.sizes + skipped);
        pack_end(pack);
    }
    if (is_input) {
        pack_string(pack, "format",
                    format[0]  ? format
                    : declared ? "FORMAT_NONE"
                               : format_of(port->rank - skipped, port->shape + skipped));
        pack_bool(pack, "optional", false);
    } else if (declared) {
        pack_string(pack, "label_filename", triton_text(fields, "label_filename"));
    }
    pack_bool(pack, "is_shape_tensor", false);
    pack_end(pack);
}

static void pack_config_tensors(struct pack *pack, const struct served_model *model, bool inputs)
{
    const struct triton_ports *declared = settings_declared_ports(&model->settings);
    const struct interface *interface = &model->interface;

    pack_array(pack, inputs ? "input" : "output");
    for (size_t i = 0; i < (inputs ? interface->input_count : interface->output_count); i++) {
        struct port port = document_port(model, inputs, i);

        pack_port(pack, &port, inputs, triton_ports_batch(declared, interface),
                  triton_ports_find(declared, inputs, port.name, strlen(port.name)));
    }
    pack_end(pack);
}

/* As a Python dictionary, which JSON's objects of strings are too. */
static void write_metadata(struct json_writer *writer, const struct interface *interface)
{
    for (size_t i = 0; i < interface->metadata_count; i++) {
        const struct metadata_entry *entry = &interface->metadata[i];

        write_text(writer, i == 0 ? "{" : ", ");
        write_string(writer, entry->key, strlen(entry->key));
        write_text(writer, ": ");
        write_string(writer, entry->value, strlen(entry->value));
    }
    write_bytes(writer, "}", sizeof "}");
}

static void pack_parameter(struct pack *pack, const char *key, const char *text)
{
    pack_map(pack, key);
    pack_string(pack, "string_value", text);
    pack_end(pack);
}

/* Unless config.pbtxt gives it, Ultralytics' client gets the ONNX file's metadata. */
static void pack_parameters(const struct served_model *model, const struct triton_config *triton,
                            struct pack *pack)
{
    struct json_writer measure = {0};

    pack_map(pack, "parameters");
    FOR_EACH_FIELD (entry, triton->fields, "parameters") {
        pack_parameter(pack, triton_text(entry->fields, "key"),
                       triton_text(triton_message(entry->fields, "value"), "string_value"));
    }
    if (model->interface.metadata_count > 0 && !triton_parameter(triton, TRITON_METADATA)) {
        write_metadata(&measure, &model->interface);
        struct json_writer writer = {.data = malloc(measure.size), .capacity = measure.size};

        pack->failed |= !writer.data;
        if (writer.data) {
            write_metadata(&writer, &model->interface);
            pack_parameter(pack, TRITON_METADATA, writer.data);
        }
        free(writer.data);
    }
    pack_end(pack);
}

static void pack_batching(const struct settings *settings, struct pack *pack)
{
    pack_map(pack, "dynamic_batching");
    pack_int(pack, "max_queue_delay_microseconds", (int64_t)settings->max_delay_us);
    pack_int(pack, "default_priority_level", DEFAULT_PRIORITY_LEVEL);
    pack_map(pack, "default_queue_policy");
    pack_int(pack, "max_queue_size", (int64_t)settings->max_queue);
    pack_end(pack);
    pack_end(pack);
}

static void pack_ensemble(const struct served_model *model, struct pack *pack)
{
    const struct pipeline *pipeline = model->settings.pipeline;

    pack_map(pack, "ensemble_scheduling");
    pack_array(pack, "step");
    for (size_t i = 0; i < pipeline->step_count; i++) {
        const struct pipeline_step *step = &pipeline->steps[i];

        pack_map(pack, NULL);
        pack_string(pack, "model_name", step->model);
        pack_int(pack, "model_version", step->version ? step->version : -1);
        pipeline_pack_bindings(&step->inputs, "input_map", pack);
        pipeline_pack_bindings(&step->outputs, "output_map", pack);
        pack_end(pack);
    }
    pack_end(pack);
    pack_end(pack);
}

opd_status document_config(const struct document_query *query, struct pack *pack, opd_error *error)
{
    struct served_model *model = NULL;

    if (models_find(query->api->models, query->model, query->version, &model, error) != OPD_OK) {
        return error->status;
    }
    const struct settings *settings = &model->settings;
    const struct triton_config *triton = settings->triton ? settings->triton : &triton_defaults;
    int64_t max_batch_size = triton->ports.max_batch_size;

    if (max_batch_size < 0) {
        max_batch_size = model->interface.batchable ? (int64_t)settings->max_batch : 0;
    }
    pack_string(pack, "name", model->name);
    pack_string(pack, "platform", document_platform(model));
    pack_string(pack, "backend",
                triton->is_ensemble ? ""
                : settings->triton  ? TRITON_BACKEND
                                    : PACKAGE_NAME);
    pack_int(pack, "max_batch_size", max_batch_size);
    pack_config_tensors(pack, model, true);
    pack_config_tensors(pack, model, false);
    pack_parameters(model, triton, pack);
    triton_schema_pack(triton->fields, "version_policy", pack);
    if (triton->is_ensemble) {
        pack_ensemble(model, pack);
        return OPD_OK;
    }
    if (settings->triton) {
        pack_string(pack, "default_model_filename", triton->model_file);
        triton_schema_pack(triton->fields, "instance_group", pack);
        triton_schema_pack(triton->fields, "model_warmup", pack);
    }
    if (textproto_find(triton->fields, "dynamic_batching")) {
        triton_schema_pack(triton->fields, "dynamic_batching", pack);
    } else if (max_batch_size > 0 && model->interface.batchable) {
        pack_batching(settings, pack);
    }
    return OPD_OK;
}
