/* What the daemon and its models are: the protocol's metadata, and Triton's model configuration. */
#include "daemon/base/size.h"
#include "daemon/server/core/list.h"
#include "daemon/server/frontends/http/inference.h"
#include "daemon/server/frontends/http/json_tensor.h"
#include "daemon/server/frontends/http/route_handlers.h"

opd_status serve_server_metadata(struct http_exchange *exchange, opd_error *error)
{
    static const char *const extensions[] = {
        "binary_tensor_data", "classification",  "model_configuration", "model_repository",
        "parameters",         "schedule_policy", "statistics",
    };
    struct pack pack;

    pack_init(&pack);
    pack_map(&pack, NULL);
    pack_string(&pack, "name", PACKAGE_NAME);
    pack_string(&pack, "version", PACKAGE_VERSION);
    pack_array(&pack, "extensions");
    for (size_t i = 0; i < COUNT_OF(extensions); i++) {
        pack_string(&pack, NULL, extensions[i]);
    }
    pack_end(&pack);
    pack_end(&pack);
    return exchange_send_document(exchange, &pack, error);
}

/* The port as a client may use it. The protocol cannot say that a rank is free: that is [-1]. */
static struct port port_at(const struct interface *interface, bool input, size_t index)
{
    struct port port = input ? interface->inputs[index] : interface->outputs[index];
    bool has_samples = input ? input_has_samples(interface, index) : port.shape[0] == 1;

    if (port.rank == PORT_FREE) {
        port.rank = 1;
        port.shape[0] = PORT_FREE;
    } else if (interface->batchable || (interface->any_batch && has_samples)) {
        port.shape[0] = PORT_FREE;
    }
    return port;
}

static void pack_tensors(struct pack *pack, const struct interface *interface, bool inputs)
{
    pack_array(pack, inputs ? "inputs" : "outputs");
    for (size_t i = 0; i < (inputs ? interface->input_count : interface->output_count); i++) {
        struct port port = port_at(interface, inputs, i);

        pack_map(pack, NULL);
        pack_string(pack, "name", port.name);
        pack_string(pack, "datatype", datatype_name(port.dtype));
        pack_ints(pack, "shape", (size_t)port.rank, port.shape);
        pack_end(pack);
    }
    pack_end(pack);
}

static void pack_metadata(struct pack *pack, const struct http_exchange *exchange,
                          const struct served_model *model)
{
    pack_array(pack, "versions");
    FOR_EACH_IN_TAILQ (other, &exchange->api->models->all, link) {
        if (other->state == MODEL_READY && strcmp(other->name, model->name) == 0 &&
            (exchange->target.version == 0 || other == model)) {
            pack_version(pack, NULL, other->version);
        }
    }
    pack_end(pack);
    pack_string(pack, "platform", "onnx_onnxv1");
    pack_tensors(pack, &model->interface, true);
    pack_tensors(pack, &model->interface, false);
}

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
        struct port port = port_at(interface, inputs, i);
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

static void pack_config(struct pack *pack, const struct http_exchange *exchange,
                        const struct served_model *model)
{
    const struct settings *settings = &model->settings;
    bool batches = model->interface.batchable;

    (void)exchange;
    pack_string(pack, "platform", "onnx_onnxv1");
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
}

static opd_status describe(struct http_exchange *exchange,
                           void (*fill)(struct pack *, const struct http_exchange *,
                                        const struct served_model *),
                           opd_error *error)
{
    struct served_model *model = NULL;
    struct pack pack;

    if (models_find(exchange->api->models, exchange->target.model, exchange->target.version, &model,
                    error) != OPD_OK) {
        return error->status;
    }
    pack_init(&pack);
    pack_map(&pack, NULL);
    pack_string(&pack, "name", model->name);
    fill(&pack, exchange, model);
    pack_end(&pack);
    return exchange_send_document(exchange, &pack, error);
}

opd_status serve_metadata(struct http_exchange *exchange, opd_error *error)
{
    return describe(exchange, pack_metadata, error);
}

opd_status serve_config(struct http_exchange *exchange, opd_error *error)
{
    return describe(exchange, pack_config, error);
}
