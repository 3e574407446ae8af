#include "daemon/server/frontends/zmq/frigate.h"

#include <strings.h>

#include "daemon/base/size.h"
#include "daemon/server/frontends/oip/json_reader.h"
#include "proto/messages/task_request.h"
#include "proto/util/text.h"

#define SUFFIX ".onnx"

enum {
    MOST_HEADER = 4096,
    RANK = 4,
};

/* Frigate's own decoders keep what scores above this, and suppress across classes at this IoU. */
static const double frigate_threshold = 0.4;

static void read_text(struct json_reader *reader, const json_t *root, const char *key, char *to,
                      size_t capacity)
{
    const char *text = read_string(reader, root, key);

    if ((size_t)snprintf(to, capacity, "%s", text ? text : "") >= capacity) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "%s has more than %zu bytes", key, capacity - 1);
    }
}

static void read_model(struct json_reader *reader, const json_t *root,
                       struct frigate_header *header)
{
    read_text(reader, root, "model_name", header->model, sizeof header->model);
    char *dot = strrchr(header->model, '.');
    if (dot && strcasecmp(dot, SUFFIX) == 0) {
        *dot = '\0';
    }
    if (!header->model[0]) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "model_name is missing");
    }
}

static bool is_channels(int64_t size)
{
    return size == 1 || size == 3;
}

/* The header does not give Frigate's `input_tensor`, but the shape shows it. */
static opd_status put_axes_in_order(opd_tensor *frame, opd_error *error)
{
    /* Where N, C, H and W are in NCHW, NHWC, HWNC and HWCN. */
    static const int layouts[][RANK] = {{0, 1, 2, 3}, {0, 3, 1, 2}, {2, 3, 0, 1}, {3, 2, 0, 1}};
    const opd_tensor sent = *frame;

    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        const int *axes = layouts[i];

        if (sent.shape[axes[0]] == 1 && is_channels(sent.shape[axes[1]])) {
            for (int axis = 0; axis < RANK; axis++) {
                frame->shape[axis] = sent.shape[axes[axis]];
                frame->strides[axis] = sent.strides[axes[axis]];
            }
            return OPD_OK;
        }
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "shape %s is not one picture of 1 or 3 channels",
                    list_text(RANK, sent.shape).text);
}

static opd_status read_frame(struct json_reader *reader, const json_t *root, size_t payload,
                             struct frigate_header *header, opd_error *error)
{
    const json_t *sizes = read_array(reader, root, "shape");
    const char *name = read_string(reader, root, "dtype");
    opd_dtype dtype = name ? opd_dtype_from_name(name) : OPD_DTYPE_NONE;
    int64_t shape[RANK];

    read_text(reader, root, "model_type", header->model_type, sizeof header->model_type);
    for (size_t axis = 0; axis < RANK; axis++) {
        shape[axis] = json_integer_value(json_array_get(sizes, axis));
        if (shape[axis] < 1 || json_array_size(sizes) != RANK) {
            reader_fail(reader, OPD_INVALID_ARGUMENT, "shape: expected four positive sizes");
        }
    }
    if (dtype == OPD_DTYPE_NONE) {
        reader_fail(reader, OPD_INVALID_ARGUMENT, "dtype: expected a name such as float32");
    }
    if (reader->status ||
        opd_tensor_init(&header->frame, NULL, dtype, RANK, shape, OPD_CONTIGUOUS, error)) {
        return error->status;
    }
    if (payload != opd_tensor_bytes(&header->frame)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "shape %s of %s needs %zu bytes, not %zu",
                        list_text(RANK, shape).text, name, opd_tensor_bytes(&header->frame),
                        payload);
    }
    return put_axes_in_order(&header->frame, error);
}

opd_status frigate_read_header(struct byte_span text, size_t payload, struct frigate_header *header,
                               opd_error *error)
{
    json_auto_t *root = text.size <= MOST_HEADER ? json_loadb(text.data, text.size, 0, NULL) : NULL;
    struct json_reader reader = {OPD_OK, error};

    *header = (struct frigate_header){
        .kind = json_is_true(json_object_get(root, "model_request")) ? FRIGATE_MODEL_REQUEST
                : json_is_true(json_object_get(root, "model_data"))  ? FRIGATE_MODEL_DATA
                                                                     : FRIGATE_FRAME};
    if (!json_is_object(root)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the header is no JSON object of at most %d bytes", MOST_HEADER);
    }
    if (header->kind == FRIGATE_FRAME) {
        return read_frame(&reader, root, payload, header, error);
    }
    read_model(&reader, root, header);
    return reader.status;
}

/* NULL leaves it to the model. `ssd` is what Frigate sends if the user has set nothing. */
static const char *decoder_of(const char *model_type)
{
    if (strcmp(model_type, "rfdetr") == 0) {
        return "frigate_rfdetr";
    }
    return model_type[0] && strcmp(model_type, "ssd") != 0 ? model_type : NULL;
}

/* Strides show the frame in the model's order, so no element moves here. */
static void pack_frame(struct pack *pack, const char *key, const opd_tensor *frame,
                       enum axes layout, struct byte_span payload)
{
    static const char letters[] = "nchw";
    int64_t shape[RANK];
    int64_t strides[RANK];
    size_t rank = 0;

    for (const char *letter = layout_name(layout); *letter; letter++, rank++) {
        shape[rank] = frame->shape[strchr(letters, *letter) - letters];
        strides[rank] = frame->strides[strchr(letters, *letter) - letters];
    }
    pack_map(pack, key);
    pack_string(pack, "dtype", opd_dtype_name(frame->dtype));
    pack_ints(pack, "shape", rank, shape);
    pack_ints(pack, "strides", rank, strides);
    void *data = pack_bin(pack, "data", payload.size);
    if (data) {
        memcpy(data, payload.data, payload.size);
    }
    pack_end(pack);
}

/* Bytes for a model that takes floats have not been scaled, and so go through its preprocessing.
 * Their colours are in the model's order, as any frame's are. */
static void pack_input(const opd_tensor *frame, struct byte_span payload,
                       const struct interface *interface, struct pack *pack)
{
    size_t index = task_find_input(interface);
    const struct port *port = index == SIZE_MAX ? &(struct port){0} : &interface->inputs[index];
    const struct preprocess *preprocess =
        interface->task_preprocess ? interface->task_preprocess : port->preprocess;
    enum axes layout = preprocess ? preprocess->layout : layout_guess(port->rank, port->shape);

    if (preprocess && frame->dtype == OPD_UINT8 && port->dtype != OPD_UINT8) {
        pack_map(pack, NULL);
        pack_string(pack, "color",
                    frame->shape[1] == 1             ? "gray"
                    : preprocess->color == COLOR_BGR ? "bgr"
                                                     : "rgb");
        pack_frame(pack, "pixels", frame, AXES_NCHW, payload);
        pack_end(pack);
    } else {
        bool drops_colors = layout == AXES_NHW && frame->shape[1] > 1;

        pack_frame(pack, NULL, frame, layout && !drops_colors ? layout : AXES_NCHW, payload);
    }
}

void frigate_pack_request(const struct frigate_header *header, struct byte_span payload,
                          const struct interface *interface, struct pack *pack)
{
    pack_string(pack, "decoder", decoder_of(header->model_type));
    pack_int(pack, "max_detections", FRIGATE_ROWS);
    pack_bool(pack, "masks", false);
    if (strcmp(header->model_type, "yolonas") == 0) { /* Frigate takes its rows as they are */
        pack_double(pack, "min_score", 0);
    } else {
        pack_double(pack, "min_score", frigate_threshold);
        pack_double(pack, "iou", frigate_threshold);
        pack_bool(pack, "agnostic", true);
    }
    pack_array(pack, "inputs");
    pack_input(&header->frame, payload, interface, pack);
    pack_end(pack);
    pack_end(pack);
}

static double number_of(const msgpack_object *object)
{
    double value;

    return unpack_double(object, &value) ? value : 0;
}

void frigate_read_reply(const struct frigate_header *header, const msgpack_object *reply,
                        struct frigate_rows *rows)
{
    const msgpack_object *detections = unpack_item(unpack_find(reply, "detections"), 0);

    for (uint32_t i = 0; i < FRIGATE_ROWS; i++) {
        const msgpack_object *detection = unpack_item(detections, i);
        float *row = rows->values[i];

        row[0] = (float)number_of(unpack_find(detection, "index"));
        row[1] = (float)number_of(unpack_find(detection, "score"));
        for (uint32_t side = 0; side < 4; side++) {
            double place = number_of(unpack_item(unpack_find(detection, "box"), side ^ 1));

            row[2 + side] = (float)(place / (double)header->frame.shape[2 + side % 2]);
        }
    }
}
