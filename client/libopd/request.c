/* A request records what was added, and is packed when it is sent: its size is known by then, so
 * that elements are copied once, straight into the outgoing message. */
#include "client/libopd/message.h"

#include "proto/messages/request.h"
#include "proto/util/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_DEPTH = PACK_MAX_DEPTH - 3, /* the request, a tensor and its shape are containers too */
};

enum entry_kind {
    ENTRY_BOOL,
    ENTRY_INT,
    ENTRY_DOUBLE,
    ENTRY_STRING, /* or nil */
    ENTRY_BYTES,
    ENTRY_TENSOR,
    ENTRY_REGION,
    ENTRY_FRAME,
    ENTRY_MAP,
    ENTRY_LIST,
    ENTRY_END,
};

struct entry {
    enum entry_kind kind;
    bool is_input;
    char *key;
    char *text;
    union {
        int64_t integer;
        double real;
        opd_tensor tensor;
        opd_rect region;
        opd_frame frame;
        struct {
            const void *bytes;
            size_t size;
        };
    };
};

struct opd_request {
    struct entry *entries;
    size_t count;
    size_t capacity;
    bool with_data;
    bool has_token;
    int64_t timeout_ms; /* kept apart, because a retry lowers it */
    size_t named_inputs;
    size_t unnamed_inputs;
    int depth;
    bool in_list[MAX_DEPTH + 1];
    opd_error error; /* the first; nothing is added after it */
};

static bool accepts(const opd_request *request)
{
    return request && request->error.status == OPD_OK;
}

static void refuse(opd_request *request, const char *message)
{
    opd_error_set(&request->error, OPD_INVALID_ARGUMENT, "%s", message);
}

static bool make_room(opd_request *request)
{
    if (request->count < request->capacity) {
        return true;
    }
    size_t capacity = request->capacity * 2 + 8;
    struct entry *entries = reallocarray(request->entries, capacity, sizeof *entries);
    if (!entries) {
        return false;
    }
    request->entries = entries;
    request->capacity = capacity;
    return true;
}

static void append(opd_request *request, struct entry entry, const char *key, const char *text)
{
    if (!accepts(request)) {
        return;
    }
    entry.key = key ? strdup(key) : NULL;
    entry.text = text ? strdup(text) : NULL;
    if ((key && !entry.key) || (text && !entry.text) || !make_room(request)) {
        free(entry.key);
        free(entry.text);
        opd_error_set(&request->error, OPD_TOO_LARGE, "out of memory for the request");
        return;
    }
    request->entries[request->count++] = entry;
}

static void add(opd_request *request, struct entry entry, const char *key, const char *text)
{
    if (!accepts(request)) {
        return;
    }
    if (request->in_list[request->depth] && key) {
        opd_error_set(&request->error, OPD_INVALID_ARGUMENT,
                      "an item of a list has the key \"%s\"; expected NULL", key);
    } else if (!request->in_list[request->depth] && !key) {
        refuse(request, "an item of a map has no key");
    } else {
        append(request, entry, key, text);
    }
}

opd_request *opd_request_new(const char *method)
{
    opd_request *request = calloc(1, sizeof *request);

    if (request) {
        request->with_data =
            !method || (strcmp(method, "explain") != 0 && strcmp(method, "tune") != 0);
        opd_request_add_int(request, "v", PROTOCOL_VERSION);
        opd_request_add_string(request, "method", method);
    }
    return request;
}

void opd_request_free(opd_request *request)
{
    if (!request) {
        return;
    }
    for (size_t i = 0; i < request->count; i++) {
        free(request->entries[i].key);
        free(request->entries[i].text);
    }
    free(request->entries);
    free(request);
}

void opd_request_add_bool(opd_request *request, const char *key, bool value)
{
    add(request, (struct entry){.kind = ENTRY_BOOL, .integer = value}, key, NULL);
}

static bool is_own_key(const opd_request *request, const char *key, const char *name)
{
    return accepts(request) && request->depth == 0 && key && strcmp(key, name) == 0;
}

void opd_request_add_int(opd_request *request, const char *key, int64_t value)
{
    if (is_own_key(request, key, "timeout_ms") && value > 0 && request->timeout_ms == 0) {
        request->timeout_ms = value;
        return;
    }
    add(request, (struct entry){.kind = ENTRY_INT, .integer = value}, key, NULL);
}

void opd_request_add_double(opd_request *request, const char *key, double value)
{
    add(request, (struct entry){.kind = ENTRY_DOUBLE, .real = value}, key, NULL);
}

void opd_request_add_string(opd_request *request, const char *key, const char *text)
{
    if (is_own_key(request, key, "token")) {
        request->has_token = true;
    }
    add(request, (struct entry){.kind = ENTRY_STRING}, key, text);
}

static opd_status check_data(const void *data, size_t size, opd_error *error)
{
    if (!data && size > 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "data is NULL; expected %zu bytes", size);
    }
    if (size > UINT32_MAX) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "%zu bytes are past msgpack's limit of %" PRIu32,
                        size, UINT32_MAX);
    }
    return OPD_OK;
}

void opd_request_add_bytes(opd_request *request, const char *key, const void *bytes, size_t size)
{
    if (accepts(request) && check_data(bytes, size, &request->error) == OPD_OK) {
        add(request, (struct entry){.kind = ENTRY_BYTES, .bytes = bytes, .size = size}, key, NULL);
    }
}

static bool make_tensor_entry(opd_request *request, const char *name, const opd_tensor *tensor,
                              struct entry *entry)
{
    opd_error *error = &request->error;

    if (!tensor) {
        *entry = (struct entry){.kind = ENTRY_STRING};
        return true;
    }
    *entry = (struct entry){.kind = ENTRY_TENSOR, .tensor = *tensor};
    if (opd_tensor_check(tensor, error) == OPD_OK &&
        (!request->with_data ||
         check_data(tensor->data, opd_tensor_bytes(tensor), error) == OPD_OK)) {
        return true;
    }
    if (name) {
        error_prefix(error, "tensor \"%s\": ", name);
    }
    return false;
}

void opd_request_add_tensor(opd_request *request, const char *key, const opd_tensor *tensor)
{
    struct entry entry;

    if (accepts(request) && make_tensor_entry(request, key, tensor, &entry)) {
        add(request, entry, key, NULL);
    }
}

static void append_input(opd_request *request, struct entry entry, const char *key,
                         const char *text)
{
    entry.is_input = true;
    append(request, entry, key, text);
}

static void begin_input(opd_request *request, const char *name, struct entry entry)
{
    *(name ? &request->named_inputs : &request->unnamed_inputs) += 1;
    if (request->named_inputs > 0 && request->unnamed_inputs > 0) {
        refuse(request, "some inputs have names and some do not; infer names all, run_op none");
    }
    append_input(request, entry, name, NULL);
}

void opd_request_add_input(opd_request *request, const char *name, const opd_tensor *tensor)
{
    struct entry entry;

    if (accepts(request) && make_tensor_entry(request, name, tensor, &entry)) {
        begin_input(request, name, entry);
    }
}

static void end_picture(opd_request *request, const opd_rect *regions, size_t count)
{
    if (count > 0 && !regions) {
        refuse(request, "regions is NULL, but their count is not 0");
        return;
    }
    if (regions) {
        append_input(request, (struct entry){.kind = ENTRY_LIST}, "regions", NULL);
        for (size_t i = 0; i < count; i++) {
            append_input(request, (struct entry){.kind = ENTRY_REGION, .region = regions[i]}, NULL,
                         NULL);
        }
        append_input(request, (struct entry){.kind = ENTRY_END}, NULL, NULL);
    }
    append_input(request, (struct entry){.kind = ENTRY_END}, NULL, NULL);
}

void opd_request_add_image(opd_request *request, const char *name, const void *bytes, size_t size,
                           const opd_rect *regions, size_t region_count)
{
    if (accepts(request) && check_data(bytes, size, &request->error) == OPD_OK) {
        begin_input(request, name, (struct entry){.kind = ENTRY_MAP});
        append_input(request, (struct entry){.kind = ENTRY_BYTES, .bytes = bytes, .size = size},
                     "image", NULL);
        end_picture(request, regions, region_count);
    }
}

void opd_request_add_pixels(opd_request *request, const char *name, const opd_tensor *pixels,
                            const char *color, const opd_rect *regions, size_t region_count)
{
    struct entry entry;

    if (accepts(request) && make_tensor_entry(request, name, pixels, &entry)) {
        begin_input(request, name, (struct entry){.kind = ENTRY_MAP});
        append_input(request, entry, "pixels", NULL);
        append_input(request, (struct entry){.kind = ENTRY_STRING}, "color", color);
        end_picture(request, regions, region_count);
    }
}

/* Its bytes across and its rows, which are none for the plane that NV12 lacks. */
static opd_rect plane_of(const opd_frame *frame, int plane)
{
    int64_t samples = frame->planes[2] ? 1 : plane == 1 ? 2 : 0;

    if (plane == 0) {
        return (opd_rect){.width = frame->width, .height = frame->height};
    }
    return (opd_rect){.width = (frame->width + 1) / 2 * samples,
                      .height = samples ? (frame->height + 1) / 2 : 0};
}

static const char *find_frame_fault(const opd_frame *frame)
{
    if (!frame || !frame->planes[0] || !frame->planes[1]) {
        return "the frame, or one of its first two planes, is NULL";
    }
    if (frame->width < 1 || frame->width > PICTURE_MAX_SIDE || frame->height < 1 ||
        frame->height > PICTURE_MAX_SIDE) {
        return "the frame's width and height must be from 1 to 65535";
    }
    for (int plane = 0; plane < 3; plane++) {
        int64_t width = plane_of(frame, plane).width;

        if (frame->strides[plane] < width && frame->strides[plane] > -width) {
            return "a stride of the frame is shorter than a row of its plane";
        }
    }
    return NULL;
}

void opd_request_add_frame(opd_request *request, const char *name, const opd_frame *frame,
                           const opd_rect *regions, size_t region_count)
{
    const char *fault = find_frame_fault(frame);
    char text[FRAME_MAX_TEXT + 1];

    if (accepts(request) && fault) {
        refuse(request, fault);
    }
    if (fault || !accepts(request)) {
        return;
    }
    (void)snprintf(text, sizeof text, "%s,%" PRId64 "x%" PRId64 ",%s,%s",
                   frame->planes[2] ? "i420" : "nv12", frame->width, frame->height,
                   frame->bt709 ? "bt709" : "bt601", frame->full_range ? "full" : "limited");
    begin_input(request, name, (struct entry){.kind = ENTRY_MAP});
    append_input(request, (struct entry){.kind = ENTRY_FRAME, .frame = *frame}, "image", NULL);
    append_input(request, (struct entry){.kind = ENTRY_STRING}, "frame", text);
    end_picture(request, regions, region_count);
}

static void begin(opd_request *request, const char *key, enum entry_kind kind)
{
    if (accepts(request) && request->depth == MAX_DEPTH) {
        opd_error_set(&request->error, OPD_TOO_LARGE, "maps and lists nest more than %d deep",
                      MAX_DEPTH);
    }
    add(request, (struct entry){.kind = kind}, key, NULL);
    if (accepts(request)) {
        request->in_list[++request->depth] = kind == ENTRY_LIST;
    }
}

void opd_request_begin_map(opd_request *request, const char *key)
{
    begin(request, key, ENTRY_MAP);
}

void opd_request_begin_list(opd_request *request, const char *key)
{
    begin(request, key, ENTRY_LIST);
}

void opd_request_end(opd_request *request)
{
    if (!accepts(request)) {
        return;
    }
    if (request->depth == 0) {
        refuse(request, "opd_request_end() was called with no map or list open");
        return;
    }
    request->depth--;
    append(request, (struct entry){.kind = ENTRY_END}, NULL, NULL);
}

opd_status message_check(const opd_request *request, opd_error *error)
{
    if (!request) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "out of memory for the request");
    }
    if (request->error.status != OPD_OK) {
        return OPD_FAIL(error, request->error.status, "%s", request->error.message);
    }
    if (request->depth > 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "a map or list of the request is still open; call opd_request_end()");
    }
    return OPD_OK;
}

static void pack_frame(struct pack *pack, const char *key, const opd_frame *frame)
{
    int64_t bytes = 0;

    for (int plane = 0; plane < 3; plane++) {
        bytes += plane_of(frame, plane).width * plane_of(frame, plane).height;
    }
    char *to = pack_bin(pack, key, (size_t)bytes);
    for (int plane = 0; to && plane < 3; plane++) {
        opd_rect size = plane_of(frame, plane);

        for (int64_t row = 0; row < size.height; row++, to += size.width) {
            memcpy(to, frame->planes[plane] + row * frame->strides[plane], (size_t)size.width);
        }
    }
}

static void pack_entry(struct pack *pack, const struct entry *entry, bool with_data)
{
    switch (entry->kind) {
    case ENTRY_BOOL:
        pack_bool(pack, entry->key, entry->integer != 0);
        break;
    case ENTRY_INT:
        pack_int(pack, entry->key, entry->integer);
        break;
    case ENTRY_DOUBLE:
        pack_double(pack, entry->key, entry->real);
        break;
    case ENTRY_STRING:
        pack_string(pack, entry->key, entry->text);
        break;
    case ENTRY_BYTES: {
        void *bytes = pack_bin(pack, entry->key, entry->size);

        if (bytes && entry->size > 0) {
            memcpy(bytes, entry->bytes, entry->size);
        }
        break;
    }
    case ENTRY_TENSOR:
        message_pack_tensor(pack, entry->key, &entry->tensor, with_data);
        break;
    case ENTRY_FRAME:
        pack_frame(pack, entry->key, &entry->frame);
        break;
    case ENTRY_REGION: {
        const opd_rect *region = &entry->region;

        pack_ints(pack, NULL, 4, (int64_t[]){region->x, region->y, region->width, region->height});
        break;
    }
    case ENTRY_MAP:
        pack_map(pack, entry->key);
        break;
    case ENTRY_LIST:
        pack_array(pack, entry->key);
        break;
    case ENTRY_END:
        pack_end(pack);
        break;
    }
}

static void pack_entries(struct pack *pack, const opd_request *request, bool inputs)
{
    for (size_t i = 0; i < request->count; i++) {
        if (request->entries[i].is_input == inputs) {
            pack_entry(pack, &request->entries[i], request->with_data);
        }
    }
}

int64_t message_timeout_ms(const opd_request *request)
{
    return request->timeout_ms;
}

size_t message_pack(const opd_request *request, const char *token, struct pack *pack)
{
    size_t timeout_at = 0;

    pack_map(pack, NULL);
    pack_entries(pack, request, false);
    if (token && !request->has_token) {
        pack_string(pack, "token", token);
    }
    if (request->timeout_ms > 0) {
        timeout_at = pack_placeholder(pack, "timeout_ms");
        pack_patch(pack, timeout_at, (uint64_t)request->timeout_ms);
    }
    if (request->named_inputs + request->unnamed_inputs > 0) {
        (request->named_inputs > 0 ? pack_map : pack_array)(pack, "inputs");
        pack_entries(pack, request, true);
        pack_end(pack);
    }
    pack_end(pack);
    return timeout_at;
}
