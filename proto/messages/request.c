#include "proto/messages/request.h"

#include <inttypes.h>
#include <string.h>

#include "proto/messages/picture.h"
#include "proto/messages/references.h"
#include "proto/msgpack/pack.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/text.h"

static const char *const method_names[] = {
    [METHOD_INFER] = "infer",       [METHOD_RUN_OP] = "run_op",
    [METHOD_EXPLAIN] = "explain",   [METHOD_DESCRIBE] = "describe",
    [METHOD_LIST_OPS] = "list_ops", [METHOD_LIST_MODELS] = "list_models",
    [METHOD_STATS] = "stats",       [METHOD_HEALTH] = "health",
    [METHOD_TUNE] = "tune",         [METHOD_LOAD] = "load",
    [METHOD_UNLOAD] = "unload",     [METHOD_CANCEL] = "cancel",
};

enum {
    METHOD_COUNT = sizeof method_names / sizeof method_names[0],
    /* The tasks are numbered behind the other methods. */
    TASK_BASE = METHOD_COUNT - TASK_DETECT,
    NAME_COUNT = TASK_BASE + TASK_TYPES,
    /* Sets of methods. */
    ON_NONE = 0,
    ON_ALL = (1 << NAME_COUNT) - 1,
    ON_CANCEL = 1 << METHOD_CANCEL,
    ON_DESCRIBE = 1 << METHOD_DESCRIBE,
    ON_LOAD = 1 << METHOD_LOAD | 1 << METHOD_UNLOAD,
    ON_OP = 1 << METHOD_RUN_OP,
    ON_TUNE = 1 << METHOD_TUNE,
    ON_MODEL = 1 << METHOD_INFER | 1 << METHOD_EXPLAIN | ON_TUNE,
    ON_DETECT = 1 << (TASK_BASE + TASK_DETECT),
    ON_PICTURE = 1 << (TASK_BASE + TASK_SEGMENT) | 1 << (TASK_BASE + TASK_RENDER),
    ON_ONE_OUTPUT = ON_PICTURE | 1 << (TASK_BASE + TASK_EMBED),
    ON_TASK = ON_DETECT | ON_ONE_OUTPUT,
    ON_NAMED = ON_MODEL | ON_TASK | ON_LOAD,
    ON_TENSORS = ON_MODEL | ON_OP,
    ON_RUN = ON_TENSORS | ON_TASK,
};

/* X(constant, key, methods that take it, methods that need it) */
#define KEY_LIST(X)                                                                                \
    X(KEY_V, "v", ON_ALL, ON_ALL)                                                                  \
    X(KEY_METHOD, "method", ON_ALL, ON_ALL)                                                        \
    X(KEY_TOKEN, "token", ON_ALL, ON_NONE)                                                         \
    X(KEY_MODEL, "model", ON_NAMED | ON_DESCRIBE, ON_NAMED)                                        \
    X(KEY_VERSION, "version", ON_NAMED | ON_DESCRIBE, ON_NONE)                                     \
    X(KEY_OP, "op", ON_OP, ON_OP)                                                                  \
    X(KEY_INPUTS, "inputs", ON_RUN, ON_RUN)                                                        \
    X(KEY_OUTPUTS, "outputs", ON_MODEL, ON_NONE)                                                   \
    X(KEY_TOP_K, "top_k", ON_MODEL, ON_NONE)                                                       \
    X(KEY_LABELS, "labels", ON_DESCRIBE, ON_NONE)                                                  \
    X(KEY_METADATA, "metadata", ON_DESCRIBE, ON_NONE)                                              \
    X(KEY_MIN_SCORE, "min_score", ON_DETECT, ON_NONE)                                              \
    X(KEY_IOU, "iou", ON_DETECT, ON_NONE)                                                          \
    X(KEY_MAX_DETECTIONS, "max_detections", ON_DETECT, ON_NONE)                                    \
    X(KEY_CLASSES, "classes", ON_DETECT, ON_NONE)                                                  \
    X(KEY_AGNOSTIC, "agnostic", ON_DETECT, ON_NONE)                                                \
    X(KEY_MASKS, "masks", ON_DETECT, ON_NONE)                                                      \
    X(KEY_DRAW, "draw", ON_DETECT, ON_NONE)                                                        \
    X(KEY_DECODER, "decoder", ON_DETECT, ON_NONE)                                                  \
    X(KEY_OUTPUT, "output", ON_ONE_OUTPUT, ON_NONE)                                                \
    X(KEY_PNG, "png", ON_PICTURE | ON_DETECT, ON_NONE)                                             \
    X(KEY_ROUND, "round", ON_TUNE, ON_NONE)                                                        \
    X(KEY_IDS, "ids", ON_CANCEL, ON_CANCEL)                                                        \
    X(KEY_ATTRS, "attrs", ON_OP, ON_NONE)                                                          \
    X(KEY_DOMAIN, "domain", ON_OP, ON_NONE)                                                        \
    X(KEY_OPSET, "opset", ON_OP, ON_NONE)                                                          \
    X(KEY_NUM_OUTPUTS, "num_outputs", ON_OP, ON_NONE)                                              \
    X(KEY_PLUGIN, "plugin", ON_OP, ON_NONE)                                                        \
    X(KEY_FORMAT, "format", ON_TENSORS, ON_NONE)                                                   \
    X(KEY_STRICT, "strict", ON_TENSORS, ON_NONE)                                                   \
    X(KEY_DEVICE, "device", ON_RUN, ON_NONE)                                                       \
    X(KEY_TIMEOUT_MS, "timeout_ms", ON_RUN, ON_NONE)                                               \
    X(KEY_PRIORITY, "priority", ON_RUN, ON_NONE)                                                   \
    X(KEY_PROFILE, "profile", ON_RUN, ON_NONE)

#define CONSTANT(constant, name, takes, needs) constant,
#define NAME(constant, name, takes, needs) name,
#define TAKES(constant, name, takes, needs) (takes),
#define NEEDS(constant, name, takes, needs) (needs),
enum key {
    KEY_LIST(CONSTANT) KEY_COUNT
};
static const char *const key_names[] = {KEY_LIST(NAME)};
static const unsigned key_taken_by[] = {KEY_LIST(TAKES)};
static const unsigned key_needed_by[] = {KEY_LIST(NEEDS)};

/* Failure is sticky: after the first, the read_* functions do nothing. */
struct parser {
    struct request *request;
    int method; /* its number in the sets above */
    const msgpack_object *field[KEY_COUNT];
    size_t max_tensor_bytes;
    size_t inflated; /* of the metadata of its image files */
    opd_status status;
    opd_error *error;
};

static const msgpack_object *field(const struct parser *parser, enum key key)
{
    return parser->status == OPD_OK ? parser->field[key] : NULL;
}

static void mismatch(struct parser *parser, enum key key, const char *expected)
{
    parser->status = unpack_mismatch(key_names[key], expected, parser->field[key], parser->error);
}

static const char *text_of(struct parser *parser, const char *what, const msgpack_object *object)
{
    if (object->type == MSGPACK_OBJECT_STR && object->via.str.size > REQUEST_MAX_TEXT) {
        parser->status = OPD_FAIL(parser->error, OPD_INVALID_ARGUMENT,
                                  "%s has %" PRIu32 " bytes; the limit is %d", what,
                                  object->via.str.size, REQUEST_MAX_TEXT);
        return NULL;
    }
    const char *text = unpack_string(object, parser->request->unpacked.zone);
    if (!text && object->type == MSGPACK_OBJECT_STR) {
        /* The text is left out, since it may be a token. */
        parser->status =
            OPD_FAIL(parser->error, OPD_INVALID_ARGUMENT, "%s holds a NUL character", what);
    } else if (!text) {
        parser->status = unpack_mismatch(what, "a string", object, parser->error);
    }
    return text;
}

static const char *read_text(struct parser *parser, enum key key)
{
    return field(parser, key) ? text_of(parser, key_names[key], field(parser, key)) : NULL;
}

static bool read_flag(struct parser *parser, enum key key)
{
    bool value = false;

    if (field(parser, key) && !unpack_bool(field(parser, key), &value)) {
        mismatch(parser, key, "true or false");
    }
    return value;
}

static int64_t read_positive(struct parser *parser, enum key key, int64_t most)
{
    int64_t value = 0;

    if (field(parser, key) && (!unpack_int(field(parser, key), &value) || value < 1)) {
        mismatch(parser, key, "a positive integer");
        return 0;
    }
    if (value > most) {
        parser->status =
            OPD_FAIL(parser->error, OPD_INVALID_ARGUMENT,
                     "%s: expected at most %" PRId64 ", got %" PRId64, key_names[key], most, value);
        return 0;
    }
    return value;
}

static double read_fraction(struct parser *parser, enum key key)
{
    double value = SETTING_UNSET;

    if (field(parser, key) &&
        !(unpack_double(field(parser, key), &value) && value >= 0 && value <= 1)) {
        mismatch(parser, key, "a number from 0 to 1");
    }
    return value;
}

/* Any plugin may bring a device, so only the daemon knows which exist. */
static bool is_device_name(const char *text)
{
    size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyz0123456789_");

    return length > 0 && length <= 64 && text[length] == '\0';
}

static void read_options(struct parser *parser)
{
    struct request *request = parser->request;
    const msgpack_object *format = field(parser, KEY_FORMAT);

    request->format = unpack_equals(format, "any") ? OPD_FORMAT_ANY : unpack_format(format);
    if (format && request->format == OPD_FORMAT_NONE && !unpack_equals(format, "preserve")) {
        mismatch(parser, KEY_FORMAT,
                 "preserve, any, contiguous, column_major, channels_last_1d, channels_last or "
                 "channels_last_3d");
    }
    request->strict = read_flag(parser, KEY_STRICT);
    request->profile = read_flag(parser, KEY_PROFILE);
    request->device = read_text(parser, KEY_DEVICE);
    if (request->device && !is_device_name(request->device)) {
        mismatch(parser, KEY_DEVICE, "a name such as cpu or cuda");
    }
    request->timeout_ms = read_positive(parser, KEY_TIMEOUT_MS, INT64_MAX);
    if (field(parser, KEY_PRIORITY) &&
        !unpack_int(field(parser, KEY_PRIORITY), &request->priority)) {
        mismatch(parser, KEY_PRIORITY, "a signed 64-bit integer");
    }
}

/* The value of `key` if it is a container of this type and of a size within the limit. */
static const msgpack_object *read_container(struct parser *parser, enum key key,
                                            msgpack_object_type type, const char *expected)
{
    const msgpack_object *object = field(parser, key);

    if (!object) {
        return NULL;
    }
    if (object->type != type) {
        mismatch(parser, key, expected);
        return NULL;
    }
    uint32_t count = type == MSGPACK_OBJECT_MAP ? object->via.map.size : object->via.array.size;
    if (count > REQUEST_MAX_NAMES) {
        parser->status =
            OPD_FAIL(parser->error, OPD_TOO_LARGE, "%s has %" PRIu32 " entries; the limit is %d",
                     key_names[key], count, REQUEST_MAX_NAMES);
        return NULL;
    }
    return object;
}

static void *allocate(struct parser *parser, size_t count, size_t size)
{
    void *memory = msgpack_zone_malloc(parser->request->unpacked.zone, (count + 1) * size);

    if (!memory) {
        parser->status =
            OPD_FAIL(parser->error, OPD_OVERLOADED, "out of memory while reading a request");
        return NULL;
    }
    return memset(memory, 0, (count + 1) * size);
}

/* Reads `count` distinct names, each `step` objects after the last. NULL on failure. */
static const char **read_names(struct parser *parser, const char *what, const msgpack_object *first,
                               size_t step, size_t count)
{
    const char **names = allocate(parser, count, sizeof *names);

    for (size_t i = 0; names && i < count; i++) {
        names[i] = text_of(parser, what, first + i * step);
        if (!names[i]) {
            return NULL;
        }
        for (size_t earlier = 0; earlier < i; earlier++) {
            if (strcmp(names[earlier], names[i]) == 0) {
                parser->status = OPD_FAIL(parser->error, OPD_INVALID_ARGUMENT,
                                          "%s \"%s\" is repeated", what, names[i]);
                return NULL;
            }
        }
    }
    return names;
}

static const char **read_keys(struct parser *parser, const char *what, const msgpack_object *map)
{
    return read_names(parser, what, (const msgpack_object *)map->via.map.ptr, 2, map->via.map.size);
}

static bool read_tensor(struct parser *parser, const msgpack_object *object, opd_tensor *tensor)
{
    bool data = request_has_data(parser->request);

    parser->status = unpack_tensor(object, data ? TENSOR_IN_REQUEST : TENSOR_WITHOUT_DATA,
                                   parser->max_tensor_bytes, tensor, parser->error);
    return parser->status == OPD_OK;
}

static bool read_picture(struct parser *parser, const msgpack_object *object,
                         struct request_input *input)
{
    struct request *request = parser->request;

    input->picture = allocate(parser, 0, sizeof *input->picture);
    if (input->picture) {
        parser->status = unpack_picture(
            object, request_has_data(request) ? TENSOR_IN_REQUEST : TENSOR_WITHOUT_DATA,
            parser->max_tensor_bytes, request->unpacked.zone, &parser->inflated, input->picture,
            parser->error);
        if (input->picture->fits_channels_last) {
            request->fault = REQUEST_FAULT_CHANNELS_LAST;
        }
    }
    return parser->status == OPD_OK;
}

static bool read_input(struct parser *parser, const msgpack_object *object,
                       struct request_input *input)
{
    return is_picture(object) ? read_picture(parser, object, input)
                              : read_tensor(parser, object, &input->tensor);
}

/* A task's client need not know the name of the model's picture. */
static void read_unnamed_input(struct parser *parser, const msgpack_object_array *list)
{
    struct request *request = parser->request;

    if (list->size != 1) {
        mismatch(parser, KEY_INPUTS, "a map from names to inputs, or an array of one input");
        return;
    }
    request->inputs = allocate(parser, 1, sizeof *request->inputs);
    if (request->inputs) {
        request->input_count = 1;
        (void)read_input(parser, list->ptr, request->inputs);
    }
}

static void read_named_inputs(struct parser *parser)
{
    struct request *request = parser->request;
    const msgpack_object *map =
        read_container(parser, KEY_INPUTS, MSGPACK_OBJECT_MAP, "a map from names to tensors");
    const char **names = map ? read_keys(parser, "input name", map) : NULL;

    if (!names) {
        return;
    }
    request->inputs = allocate(parser, map->via.map.size, sizeof *request->inputs);
    for (uint32_t i = 0; request->inputs && i < map->via.map.size; i++) {
        const msgpack_object *object = &map->via.map.ptr[i].val;

        if (object->type == MSGPACK_OBJECT_NIL) {
            continue;
        }
        struct request_input *input = &request->inputs[request->input_count++];
        input->name = names[i];
        if (!read_input(parser, object, input)) {
            (void)error_prefix(parser->error, "input \"%s\": ", input->name);
            return;
        }
    }
}

static void read_listed_inputs(struct parser *parser)
{
    struct request *request = parser->request;
    const msgpack_object *array =
        read_container(parser, KEY_INPUTS, MSGPACK_OBJECT_ARRAY, "an array of tensors");

    if (!array) {
        return;
    }
    request->inputs = allocate(parser, array->via.array.size, sizeof *request->inputs);
    for (uint32_t i = 0; request->inputs && i < array->via.array.size; i++) {
        const msgpack_object *object = &array->via.array.ptr[i];

        request->input_count++;
        if (object->type != MSGPACK_OBJECT_NIL &&
            !read_tensor(parser, object, &request->inputs[i].tensor)) {
            (void)error_prefix(parser->error, "input %" PRIu32 ": ", i);
            return;
        }
    }
}

static void read_outputs(struct parser *parser)
{
    struct request *request = parser->request;
    const msgpack_object *array =
        read_container(parser, KEY_OUTPUTS, MSGPACK_OBJECT_ARRAY, "an array of names");

    if (!array) {
        return;
    }
    if (array->via.array.size == 0) {
        parser->status = OPD_FAIL(parser->error, OPD_INVALID_ARGUMENT,
                                  "outputs is empty; leave it out to get every output");
        return;
    }
    request->outputs =
        read_names(parser, "output name", array->via.array.ptr, 1, array->via.array.size);
    request->output_count = request->outputs ? array->via.array.size : 0;
}

static void read_top_k(struct parser *parser)
{
    struct request *request = parser->request;
    const msgpack_object *map = field(parser, KEY_TOP_K);

    if (!map || map->type != MSGPACK_OBJECT_MAP) {
        request->top_k = read_positive(parser, KEY_TOP_K, INT64_MAX);
        return;
    }
    map = read_container(parser, KEY_TOP_K, MSGPACK_OBJECT_MAP, "a map");
    request->ranked = map ? read_keys(parser, "top_k's output name", map) : NULL;
    request->ranked_counts = request->ranked ? &map->via.map : NULL;
    for (uint32_t i = 0; request->ranked && i < map->via.map.size; i++) {
        const msgpack_object *value = &map->via.map.ptr[i].val;
        int64_t count = 0;

        if (!unpack_int(value, &count) || count < 1) {
            parser->status = unpack_mismatch("top_k", "a positive integer for each output", value,
                                             parser->error);
            return;
        }
    }
}

static void read_task(struct parser *parser)
{
    struct task_request *task = &parser->request->task;

    task->decoder = read_text(parser, KEY_DECODER);
    task->min_score = read_fraction(parser, KEY_MIN_SCORE);
    task->iou = read_fraction(parser, KEY_IOU);
    task->max_detections = read_positive(parser, KEY_MAX_DETECTIONS, INT64_MAX);
    task->agnostic = field(parser, KEY_AGNOSTIC) ? read_flag(parser, KEY_AGNOSTIC) : SETTING_UNSET;
    task->masks = !field(parser, KEY_MASKS) || read_flag(parser, KEY_MASKS);
    task->draw = read_flag(parser, KEY_DRAW);
    task->output = read_text(parser, KEY_OUTPUT);
    task->png = read_flag(parser, KEY_PNG);

    const msgpack_object *classes =
        read_container(parser, KEY_CLASSES, MSGPACK_OBJECT_ARRAY, "an array of indices or labels");
    task->classes = classes ? &classes->via.array : NULL;
    for (uint32_t i = 0; classes && i < classes->via.array.size; i++) {
        const msgpack_object *item = &classes->via.array.ptr[i];
        int64_t index;

        if (item->type != MSGPACK_OBJECT_STR && !(unpack_int(item, &index) && index >= 0)) {
            parser->status =
                unpack_mismatch("classes", "indices from 0, or labels", item, parser->error);
            return;
        }
    }
}

static void read_ids(struct parser *parser)
{
    struct request *request = parser->request;
    const msgpack_object *array =
        read_container(parser, KEY_IDS, MSGPACK_OBJECT_ARRAY, "an array of request ids");

    request->ids = array ? allocate(parser, array->via.array.size, sizeof *request->ids) : NULL;
    for (uint32_t i = 0; request->ids && i < array->via.array.size; i++) {
        const msgpack_object *value = &array->via.array.ptr[i];
        int64_t id = 0;

        if (!unpack_int(value, &id) || id <= INT32_MAX || id > UINT32_MAX) {
            parser->status = unpack_mismatch("ids", "a request id of 32 bits with the top one set",
                                             value, parser->error);
            return;
        }
        request->ids[request->id_count++] = (uint32_t)id;
    }
}

static void read_attributes(struct parser *parser)
{
    const msgpack_object *map =
        read_container(parser, KEY_ATTRS, MSGPACK_OBJECT_MAP, "a map from names to values");

    if (!map || !read_keys(parser, "attribute name", map)) {
        return;
    }
    /* Nil means absent. The objects are the request's own, so they may be changed. */
    msgpack_object_map *entries = (msgpack_object_map *)&map->via.map;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < entries->size; i++) {
        if (entries->ptr[i].val.type != MSGPACK_OBJECT_NIL) {
            entries->ptr[kept++] = entries->ptr[i];
        }
    }
    entries->size = kept;
    parser->request->attrs = map;
}

static const char *method_name(int method)
{
    return method < METHOD_COUNT ? method_names[method]
                                 : task_name((enum task_type)(method - TASK_BASE));
}

/* These come before the other keys, which a later version or method may define. */
static opd_status read_envelope(struct parser *parser)
{
    struct request *request = parser->request;
    opd_error *error = parser->error;
    const msgpack_object *version = unpack_find(&request->unpacked.data, "v");
    const msgpack_object *method = unpack_find(&request->unpacked.data, "method");
    int64_t number;

    if (!unpack_int(version, &number)) {
        return unpack_mismatch("\"v\"", "the protocol version, 1", version, error);
    }
    if (number != PROTOCOL_VERSION) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "\"v\" is %" PRId64 ", but this daemon speaks protocol version %d", number,
                        PROTOCOL_VERSION);
    }
    if (!method || method->type != MSGPACK_OBJECT_STR) {
        return unpack_mismatch("method", "a string", method, error);
    }
    for (int known = 0; known < NAME_COUNT; known++) {
        if (unpack_equals(method, method_name(known))) {
            bool is_task = known >= METHOD_COUNT;

            parser->method = known;
            request->method = is_task ? METHOD_INFER : (enum method)known;
            request->task.type = is_task ? (enum task_type)(known - TASK_BASE) : TASK_NONE;
            return OPD_OK;
        }
    }
    opd_error_set(error, OPD_NOT_FOUND, "unknown method %s; expected", object_text(method).text);
    for (int known = 0; known < NAME_COUNT; known++) {
        error_append(error, "%s %s", known ? "," : "", method_name(known));
    }
    return OPD_NOT_FOUND;
}

/* Finds the method's keys. To the reader of an error, the other methods' keys are unknown. */
static opd_status read_fields(struct parser *parser)
{
    int method = parser->method;
    const char *names[KEY_COUNT];
    const msgpack_object *values[KEY_COUNT];
    size_t count = 0;

    for (int key = 0; key < KEY_COUNT; key++) {
        if (key_taken_by[key] >> method & 1) {
            names[count++] = key_names[key];
        }
    }
    opd_status status =
        unpack_fields(&parser->request->unpacked.data, names, count, false, values, parser->error);
    if (status != OPD_OK) {
        (void)error_prefix(parser->error, "%s: ", method_name(method));
        return status;
    }
    count = 0;
    for (int key = 0; key < KEY_COUNT; key++) {
        parser->field[key] = key_taken_by[key] >> method & 1 ? values[count++] : NULL;
        if (!parser->field[key] && key_needed_by[key] >> method & 1) {
            return OPD_FAIL(parser->error, OPD_INVALID_ARGUMENT, "%s needs the key \"%s\"",
                            method_name(method), key_names[key]);
        }
    }
    if (parser->field[KEY_VERSION] && !parser->field[KEY_MODEL]) {
        return OPD_FAIL(parser->error, OPD_INVALID_ARGUMENT, "version needs the key \"model\"");
    }
    return OPD_OK;
}

opd_status request_parse(struct request *request, const void *message, size_t size,
                         size_t max_tensor_bytes, opd_error *error)
{
    return request_parse_shared(request, message, size, NULL, max_tensor_bytes, error);
}

opd_status request_parse_shared(struct request *request, const void *message, size_t size,
                                const struct bytes *memories, size_t max_tensor_bytes,
                                opd_error *error)
{
    opd_error ignored;
    struct parser parser = {
        .request = request,
        .max_tensor_bytes = max_tensor_bytes,
        .error = error ? error : &ignored,
    };

    *request = (struct request){0};
    opd_status status =
        unpack_message(&request->unpacked, message, size, REQUEST_MAX_ITEMS, parser.error);
    if (!status && memories) {
        status = references_resolve(&request->unpacked.data, memories, parser.error);
    }
    status = status ? status : read_envelope(&parser);
    parser.status = status ? status : read_fields(&parser);

    request->token = read_text(&parser, KEY_TOKEN);
    request->model = read_text(&parser, KEY_MODEL);
    request->version = read_positive(&parser, KEY_VERSION, INT64_MAX);
    request->round = read_positive(&parser, KEY_ROUND, INT32_MAX);
    read_top_k(&parser);
    request->labels = read_flag(&parser, KEY_LABELS);
    request->metadata = read_flag(&parser, KEY_METADATA);
    request->op = read_text(&parser, KEY_OP);
    request->domain = read_text(&parser, KEY_DOMAIN);
    request->plugin = read_text(&parser, KEY_PLUGIN);
    request->opset = (int32_t)read_positive(&parser, KEY_OPSET, INT32_MAX);
    request->num_outputs = (uint32_t)read_positive(&parser, KEY_NUM_OUTPUTS, REQUEST_MAX_NAMES);
    read_options(&parser);
    read_outputs(&parser);
    read_task(&parser);
    read_ids(&parser);
    read_attributes(&parser);
    if (request->method == METHOD_RUN_OP) {
        read_listed_inputs(&parser);
    } else if (request->task.type && field(&parser, KEY_INPUTS) &&
               field(&parser, KEY_INPUTS)->type == MSGPACK_OBJECT_ARRAY) {
        read_unnamed_input(&parser, &field(&parser, KEY_INPUTS)->via.array);
    } else {
        read_named_inputs(&parser);
    }
    return parser.status;
}

void request_fini(struct request *request)
{
    msgpack_unpacked_destroy(&request->unpacked);
}

int64_t request_top_k_of(const struct request *request, const char *output)
{
    for (uint32_t i = 0; request->ranked && i < request->ranked_counts->size; i++) {
        if (strcmp(request->ranked[i], output) == 0) {
            return request->ranked_counts->ptr[i].val.via.i64;
        }
    }
    return 0;
}

opd_format request_output_format(const struct request *request, int rank)
{
    opd_format channels_last = opd_format_channels_last(rank);

    if (request->format == OPD_FORMAT_ANY) {
        return OPD_FORMAT_ANY;
    }
    if (request->format != OPD_FORMAT_NONE) {
        return opd_format_fits(request->format, rank) ? request->format : OPD_CONTIGUOUS;
    }
    for (size_t i = 0; channels_last != OPD_FORMAT_NONE && i < request->input_count; i++) {
        const struct request_input *input = &request->inputs[i];

        if ((input->picture ? input->picture->preserved : input->tensor.format) == channels_last) {
            return channels_last;
        }
    }
    return OPD_CONTIGUOUS;
}
