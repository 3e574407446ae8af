/* The object detection API of DeepStack, with the keys and routes that CodeProject.AI adds. Its
 * answers are never chunked or compressed, which some of its clients cannot read. */
#include <inttypes.h>
#include <math.h>

#include "daemon/server/core/list.h"
#include "daemon/server/frontends/http/route_handlers.h"
#include "daemon/server/frontends/oip/results.h"

enum {
    /* For a request without a threshold, as Frigate's is. It fails on one prediction more. */
    DEFAULT_PREDICTIONS = 20,
};

static const double default_confidence = 0.4;

static void begin_success(struct pack *pack)
{
    pack_init(pack);
    pack_map(pack, NULL);
    pack_bool(pack, "success", true);
    pack_int(pack, "code", MHD_HTTP_OK);
}

static opd_status send_success(struct http_exchange *exchange, struct pack *pack, opd_error *error)
{
    pack_end(pack);
    return exchange_send_document(exchange, pack, error);
}

/* Whether this is the version that requests for its name get, and finds boxes. */
static bool is_detector(const struct models *models, const struct served_model *model)
{
    struct served_model *serving = NULL;
    opd_error error;

    return model->state == MODEL_READY && model->interface.task.type == TASK_DETECT &&
           models_find(models, model->name, 0, &serving, &error) == OPD_OK && serving == model;
}

/* Until the models found at start have loaded, the only detector might be merely the first. */
static opd_status find_only_detector(const struct api *api, const char **name, opd_error *error)
{
    size_t count = 0;

    FOR_EACH_IN_TAILQ (model, &api->models->all, link) {
        if (model->state == MODEL_LOADING && model->at_start &&
            !models_serve(api->models, model->name)) {
            return OPD_FAIL(error, OPD_UNAVAILABLE, "the models are loading; retry later");
        }
        if (is_detector(api->models, model) && !model->settings.pipeline) {
            *name = model->name;
            count++;
        }
    }
    return count == 1 ? OPD_OK
                      : OPD_FAIL(error, OPD_NOT_FOUND,
                                 "the daemon has %zu detectors; name one with --detector, or post "
                                 "to /v1/vision/custom/NAME",
                                 count);
}

static opd_status choose_model(struct http_exchange *exchange, opd_error *error)
{
    const char *name = exchange->api->config->detector;

    if (exchange->target.model) {
        return OPD_OK;
    }
    if (!name && find_only_detector(exchange->api, &name, error)) {
        return error->status;
    }
    exchange->target.model = strdup(name);
    return exchange->target.model ? OPD_OK : OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
}

/* Clients need a label, so a class without one goes by its number. */
static void pack_prediction(struct pack *pack, const msgpack_object *detection, msgpack_zone *zone)
{
    static const char *const corners[] = {"x_min", "y_min", "x_max", "y_max"};
    const char *label = unpack_string(unpack_find(detection, "label"), zone);
    char number[24];
    int64_t index = 0;
    double value = 0;

    (void)unpack_int(unpack_find(detection, "index"), &index);
    (void)snprintf(number, sizeof number, "%" PRId64, index);
    (void)unpack_double(unpack_find(detection, "score"), &value);
    pack_map(pack, NULL);
    pack_string(pack, "label", label ? label : number);
    pack_double(pack, "confidence", value);
    for (uint32_t i = 0; i < 4; i++) {
        (void)unpack_double(unpack_item(unpack_find(detection, "box"), i), &value);
        pack_int(pack, corners[i], llround(value));
    }
    pack_end(pack);
}

static opd_status send_predictions(struct http_exchange *exchange, opd_error *error)
{
    const msgpack_object *reply = &exchange->unpacked.data;
    const msgpack_object_array *found = items_of(unpack_item(unpack_find(reply, "detections"), 0));
    int64_t elapsed_ms = (int64_t)(uv_now(exchange->api->loop) - exchange->received_ms);
    int64_t compute_us = 0;
    char message[48];
    struct pack pack;

    (void)unpack_int(unpack_find(unpack_find(reply, "info"), "compute_us"), &compute_us);
    (void)snprintf(message, sizeof message, "Found %" PRIu32 " object%s", found->size,
                   found->size == 1 ? "" : "s");
    begin_success(&pack);
    pack_string(&pack, "message", message);
    pack_int(&pack, "count", found->size);
    pack_array(&pack, "predictions");
    for (uint32_t i = 0; i < found->size; i++) {
        pack_prediction(&pack, &found->ptr[i], exchange->unpacked.zone);
    }
    pack_end(&pack);
    pack_int(&pack, "inferenceMs", compute_us / 1000);
    pack_int(&pack, "processMs", elapsed_ms);
    pack_int(&pack, "analysisRoundTripMs", elapsed_ms);
    return send_success(exchange, &pack, error);
}

static opd_status after_calling(struct http_exchange *exchange, opd_error *error)
{
    return exchange_work(exchange, exchange->reply.size > LIGHT_TEXT, exchange_read_reply,
                         send_predictions, error);
}

static opd_status after_translating(struct http_exchange *exchange, opd_error *error)
{
    return exchange_call_spare(exchange, after_calling, error);
}

/* Into exchange->spare. While that is empty, this only finds the message's size. */
static opd_status translate(struct http_exchange *exchange, opd_error *error)
{
    const struct detection_form *form = &exchange->form;
    bool has_threshold = form->min_confidence != SETTING_UNSET;
    struct pack pack;

    (void)error;
    pack_init_fixed(&pack, exchange->spare.data, exchange->spare.capacity);
    exchange_pack_request(exchange, "detect", &pack);
    pack_double(&pack, "min_score", has_threshold ? form->min_confidence : default_confidence);
    pack_int_or_nil(&pack, "max_detections", !has_threshold, DEFAULT_PREDICTIONS);
    pack_bool(&pack, "masks", false);
    pack_array(&pack, "inputs");
    pack_map(&pack, NULL);
    void *file = pack_bin(&pack, "image", form->image.size);
    if (file) {
        memcpy(file, form->image.data, form->image.size);
    }
    pack_end(&pack);
    pack_end(&pack);
    pack_end(&pack);
    exchange->spare.size = pack.size;
    return OPD_OK;
}

static opd_status after_reading(struct http_exchange *exchange, opd_error *error)
{
    if (choose_model(exchange, error) || translate(exchange, error) ||
        native_message_new(&exchange->spare, exchange->api->memory, error)) {
        return error->status;
    }
    return exchange_work(exchange, exchange->form.image.size > LIGHT_COPY, translate,
                         after_translating, error);
}

static opd_status read_form(struct http_exchange *exchange, opd_error *error)
{
    struct body_buffer *body = &exchange->body;
    char unused[FORM_MAX_TEXT + 1];

    (void)form_take_key(exchange->form_type, body->data, body->size, unused);
    return form_read(exchange->form_type, (struct byte_span){body->data, body->size},
                     &exchange->form, error);
}

opd_status serve_detection(struct http_exchange *exchange, opd_error *error)
{
    const char *type = exchange_header(exchange, "Content-Type");

    exchange->received_ms = uv_now(exchange->api->loop);
    exchange->form_type = strdup(type ? type : "");
    if (!exchange->form_type) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    return exchange_work(exchange, exchange->body.size > LIGHT_COPY, read_form, after_reading,
                         error);
}

opd_status serve_detector_list(struct http_exchange *exchange, opd_error *error)
{
    const struct models *models = exchange->api->models;
    struct pack pack;

    begin_success(&pack);
    pack_array(&pack, "models");
    FOR_EACH_IN_TAILQ (model, &models->all, link) {
        if (is_detector(models, model)) {
            pack_string(&pack, NULL, model->name);
        }
    }
    pack_end(&pack);
    return send_success(exchange, &pack, error);
}

opd_status serve_ping(struct http_exchange *exchange, opd_error *error)
{
    struct pack pack;

    begin_success(&pack);
    return send_success(exchange, &pack, error);
}

/* Clients send no token here, so it does not tell the daemon's version. */
opd_status serve_update_status(struct http_exchange *exchange, opd_error *error)
{
    static const char *const versions[] = {"current", "latest"};
    struct pack pack;

    begin_success(&pack);
    pack_string(&pack, "message", "opd does not look for updates");
    pack_bool(&pack, "updateAvailable", false);
    for (size_t i = 0; i < 2; i++) {
        pack_map(&pack, versions[i]);
        pack_int(&pack, "major", 0);
        pack_int(&pack, "minor", 0);
        pack_int(&pack, "patch", 0);
        pack_end(&pack);
    }
    return send_success(exchange, &pack, error);
}
