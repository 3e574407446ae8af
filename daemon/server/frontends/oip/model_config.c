/* A model's configuration, as Triton's ModelConfig. Both protocols report it from here. */
#include "daemon/server/frontends/oip/documents.h"
#include "daemon/server/frontends/oip/inference.h"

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

static void pack_config_tensors(struct pack *pack, const struct interface *interface, bool inputs)
{
    pack_array(pack, inputs ? "input" : "output");
    for (size_t i = 0; i < (inputs ? interface->input_count : interface->output_count); i++) {
        struct port port = document_port(interface, inputs, i);
        int skipped = interface->batchable && port.rank > 0;
        char type[16];

        (void)snprintf(type, sizeof type, "TYPE_%s", datatype_name(port.dtype));
        pack_map(pack, NULL);
        pack_string(pack, "name", port.name);
        pack_string(pack, "data_type", type);
        pack_ints(pack, "dims", (size_t)(port.rank - skipped), port.shape + skipped);
        if (inputs) {
            pack_string(pack, "format", format_of(port.rank - skipped, port.shape + skipped));
            pack_bool(pack, "optional", false);
        }
        pack_bool(pack, "is_shape_tensor", false);
        pack_end(pack);
    }
    pack_end(pack);
}

static void pack_ensemble(const struct served_model *model, struct pack *pack)
{
    const struct pipeline *pipeline = model->settings.pipeline;

    pack_string(pack, "backend", "");
    pack_int(pack, "max_batch_size", pipeline->max_batch_size);
    pack_config_tensors(pack, &model->interface, true);
    pack_config_tensors(pack, &model->interface, false);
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
    bool batches = model->interface.batchable;

    pack_string(pack, "name", model->name);
    pack_string(pack, "platform", document_platform(model));
    if (settings->pipeline && settings->pipeline->is_ensemble) {
        pack_ensemble(model, pack);
        return OPD_OK;
    }
    pack_string(pack, "backend", PACKAGE_NAME);
    pack_int(pack, "max_batch_size", batches ? (int64_t)settings->max_batch : 0);
    pack_config_tensors(pack, &model->interface, true);
    pack_config_tensors(pack, &model->interface, false);
    if (batches) {
        pack_map(pack, "dynamic_batching");
        pack_int(pack, "max_queue_delay_microseconds", (int64_t)settings->max_delay_us);
        pack_int(pack, "default_priority_level", DEFAULT_PRIORITY_LEVEL);
        pack_map(pack, "default_queue_policy");
        pack_int(pack, "max_queue_size", (int64_t)settings->max_queue);
        pack_end(pack);
        pack_end(pack);
    }
    return OPD_OK;
}
