#include "daemon/server/api/crop_steps.h"

#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/server/models/pipeline_interface.h"
#include "proto/messages/task_request.h"

enum {
    MOST_REGIONS = 64,    /* in one request */
    MOST_CROPS = 1 << 16, /* in one run */
    MOST_COVERINGS = 16,  /* of a picture by one request's regions, as preprocess_check() allows */
};

/* One item of a step. */
struct crop {
    size_t part;            /* which of the request's pictures */
    double region[4];       /* x, y, width and height */
    msgpack_object *result; /* its place among the results of its box */
};

/* The replies' own objects are joined into the run's. */
struct crop_values {
    const struct picture *picture;
    const msgpack_object *reply;  /* of the first step */
    struct preprocess preprocess; /* likewise */
    size_t crop_count;
    struct crop *crops[PIPELINE_MAX_STEPS];
};

static opd_status malformed(opd_error *error)
{
    return OPD_FAIL(error, OPD_INTERNAL, "its reply is malformed");
}

static opd_status begin(struct pipeline_run *run, opd_error *error)
{
    const struct request *request = &run->call->request;
    const struct request_input *input = &request->inputs[request->task.input];
    struct crop_values *values = pool_allocate(&run->pool, 1, sizeof *values);

    if (!values) {
        return FAIL_NO_MEMORY(error);
    }
    if (!input->picture) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "a pipeline crops the request's own picture, so it needs an image or "
                        "pixels, and no tensor");
    }
    values->picture = input->picture;
    values->preprocess = *input->preprocess;
    run->values = values;
    run->wanted = run->final = UINT64_MAX >> (PIPELINE_MAX_STEPS - run->pipeline->step_count);
    run->steps->items = 1;
    run->steps->decodings =
        input->picture->files ? input->picture->samples : input->picture->file != NULL;
    return OPD_OK;
}

/* Requests. */

static void write_classes(const struct class_list *classes, struct pack *pack)
{
    pack_array(pack, "classes");
    for (size_t i = 0; i < classes->count; i++) {
        int64_t index;

        if (class_index(classes->items[i], &index)) {
            pack_int(pack, NULL, index);
        } else {
            pack_string(pack, NULL, classes->items[i]);
        }
    }
    pack_end(pack);
}

static void write_fraction(struct pack *pack, const char *key, double asked, double own)
{
    if (asked != SETTING_UNSET || own != SETTING_UNSET) {
        pack_double(pack, key, asked != SETTING_UNSET ? asked : own);
    }
}

/* What is `asked` holds over the step's own. */
static void write_detect_options(const struct task_request *asked, const struct crop_options *own,
                                 struct pack *pack)
{
    int64_t most = asked->max_detections ? asked->max_detections : own->max_detections;
    int agnostic = asked->agnostic != SETTING_UNSET ? asked->agnostic : own->agnostic;

    write_fraction(pack, "min_score", asked->min_score, own->min_score);
    write_fraction(pack, "iou", asked->iou, own->iou);
    pack_int_or_nil(pack, "max_detections", most > 0, most);
    if (agnostic != SETTING_UNSET) {
        pack_bool(pack, "agnostic", agnostic);
    }
    pack_bool(pack, "masks", asked->masks);
    pack_bool(pack, "draw", asked->draw);
    pack_bool(pack, "png", asked->png);
    pack_string(pack, "decoder", asked->decoder);
    if (asked->classes) {
        pack_keyed_object(pack, "classes",
                          &(msgpack_object){MSGPACK_OBJECT_ARRAY, {.array = *asked->classes}});
    } else if (own->classes.count > 0) {
        write_classes(&own->classes, pack);
    }
}

/* Pixels are kept only while memory is plentiful, since decoding again can be done without. */
static void write_first(struct pipeline_run *run, struct step_request *request,
                        struct step_message *message)
{
    const struct request *parent = &run->call->request;

    request->method = TASK_DETECT;
    request->keeps_pixels = run->pipeline->step_count > 1 &&
                            budget_used(run->api->memory) < run->api->config->max_memory_bytes / 4;
    pack_string(&message->pack, "method", task_name(TASK_DETECT));
    write_detect_options(&parent->task, &run->pipeline->steps->crop, &message->pack);
    step_message_forward(message, "inputs", unpack_find(&parent->unpacked.data, "inputs"));
}

static void write_method(const struct pipeline_run *run, const struct step_request *request,
                         const struct interface *member, struct pack *pack)
{
    const struct pipeline_step *step = &run->pipeline->steps[request->step];
    struct task_request asked = {.min_score = SETTING_UNSET,
                                 .iou = SETTING_UNSET,
                                 .agnostic = SETTING_UNSET,
                                 .masks = run->call->request.task.masks};
    bool ranks = request->method == TASK_CLASSIFY;

    pack_string(pack, "method",
                request->method >= TASK_DETECT ? task_name(request->method) : "infer");
    if (request->method == TASK_DETECT) {
        write_detect_options(&asked, &step->crop, pack);
        return;
    }
    if (request->method > TASK_DETECT) {
        pack_string(pack, "output", step->crop.output);
        return;
    }
    pack_string(pack, "format", opd_format_name(OPD_CONTIGUOUS));
    pack_int_or_nil(pack, "top_k", ranks, step->crop.top_k ? step->crop.top_k : 1);
    if (step->crop.output || (ranks && member->output_count > 0)) {
        pack_array(pack, "outputs");
        pack_string(pack, NULL, step_ranked_output(step, member));
        pack_end(pack);
    }
}

/* Whether both lay transparent pixels over the same colour. */
static bool same_background(const struct preprocess *a, const struct preprocess *b)
{
    bool swaps = (a->color == COLOR_BGR) != (b->color == COLOR_BGR);
    bool same = true;

    for (int i = 0; i < 3; i++) {
        same &= a->background[i] == b->background[swaps ? 2 - i : i];
    }
    return same;
}

/* Adds the keys of one of the request's pictures, without its regions. Returns whether that is a
 * file. */
static bool write_picture(const struct crop_values *values, size_t index,
                          const struct preprocess *preprocess, struct step_message *message)
{
    const struct picture *part = picture_part(values->picture, index);
    const msgpack_object *decoded =
        unpack_item(unpack_find(values->reply, "decoded"), (uint32_t)index);
    opd_tensor pixels = part->pixels;
    opd_error ignored;

    if (!part->file) {
        pixels.data = (char *)pixels.data + (int64_t)index * pixels.strides[0];
        pixels.shape[0] = 1;
        step_message_tensor(message, "pixels", &pixels);
        pack_string(&message->pack, "color",
                    part->color == COLOR_GRAY  ? "gray"
                    : part->color == COLOR_BGR ? "bgr"
                                               : "rgb");
    } else if (preprocess &&
               (part->header.format == IMAGE_JPEG ||
                same_background(preprocess, &values->preprocess)) &&
               !unpack_tensor(decoded, TENSOR_IN_REPLY, SIZE_MAX, &pixels, &ignored)) {
        step_message_tensor(message, "pixels", &pixels);
        pack_string(&message->pack, "color", pixels.shape[1] == 1 ? "gray" : "rgb");
    } else {
        pack_string(&message->pack, "frame", part->frame.text);
        step_message_bytes(message, "image", part->file, part->file_size);
        return true;
    }
    return false;
}

/* How many of these crops, at least one, fit one request: they are of one picture, and within its
 * limits. A task takes any regions, whereas `infer` takes those that make one batch. */
static size_t count_regions(const struct pipeline_run *run, const struct step_request *request,
                            const struct interface *member, const struct crop *crops)
{
    const struct preprocess *preprocess =
        step_preprocess(&run->pipeline->steps[request->step], member);
    size_t pixels = preprocess ? (size_t)(preprocess->size[AXIS_X] * preprocess->size[AXIS_Y]) : 0;
    size_t most = size_min(run->steps[request->step].items - request->first, MOST_REGIONS);
    double area = 0;
    size_t count = 0;

    if (request->method < TASK_DETECT && (!pixels || !(member->batchable || member->any_batch))) {
        return 1;
    }
    most = size_min(most, run->api->config->max_request_bytes / size_max(pixels * 3 * 8, 1));
    for (; count < most && crops[count].part == crops->part; count++) {
        area += (crops[count].region[2] + 1) * (crops[count].region[3] + 1);
        if (area > MOST_COVERINGS * (double)run->api->config->max_image_pixels) {
            break;
        }
    }
    return size_max(count, 1);
}

static void write_request(struct pipeline_run *run, struct step_request *request,
                          const struct interface *member, struct step_message *message)
{
    const struct pipeline_step *step = &run->pipeline->steps[request->step];
    const struct crop_values *values = run->values;
    struct pack *pack = &message->pack;

    if (request->step == 0) {
        write_first(run, request, message);
        return;
    }
    const struct crop *crops = values->crops[request->step] + request->first;
    size_t input = task_find_input(member);
    request->method = step_method(step, member);
    request->count = count_regions(run, request, member, crops);
    write_method(run, request, member, pack);
    pack_map(pack, "inputs");
    pack_map(pack, input == SIZE_MAX ? "" : member->inputs[input].name);
    run->steps[request->step].decodings +=
        write_picture(values, crops->part, step_preprocess(step, member), message);
    pack_array(pack, "regions");
    for (size_t i = 0; i < request->count; i++) {
        pack_doubles(pack, NULL, 4, crops[i].region);
    }
    pack_end(pack);
    pack_end(pack);
    pack_end(pack);
}

/* Replies. */

static msgpack_object text_object(const char *text)
{
    return (msgpack_object){MSGPACK_OBJECT_STR, {.str = {(uint32_t)strlen(text), text}}};
}

/* Moves a map's entries to where `more` fit behind them. */
static bool copy_map(struct pool *pool, msgpack_object *map, size_t more)
{
    msgpack_object_map *entries = &map->via.map;
    msgpack_object_kv *copy = pool_allocate(pool, entries->size + more, sizeof *copy);

    if (copy && entries->size > 0) {
        memcpy(copy, entries->ptr, entries->size * sizeof *copy);
    }
    entries->ptr = copy;
    return copy != NULL;
}

/* For a map that has room. The value starts as nil. */
static msgpack_object *add_entry(msgpack_object *map, const char *key)
{
    msgpack_object_kv *entry = &map->via.map.ptr[map->via.map.size++];

    entry->key = text_object(key);
    return &entry->val;
}

static bool is_chosen(const struct class_list *only, const msgpack_object *detection)
{
    bool chosen = only->count == 0;
    int64_t found = -1;

    (void)unpack_int(unpack_find(detection, "index"), &found);
    for (size_t i = 0; !chosen && i < only->count; i++) {
        int64_t index;

        chosen = class_index(only->items[i], &index)
                     ? index == found
                     : unpack_equals(unpack_find(detection, "label"), only->items[i]);
    }
    return chosen;
}

/* False for a box without area, which has nothing to crop. */
static bool find_region(const msgpack_object *detection, double margin, double *region)
{
    const msgpack_object *box = unpack_find(detection, "box");

    for (uint32_t axis = 0; axis < 2; axis++) {
        double start;
        double end;

        if (!unpack_double(unpack_item(box, axis), &start) ||
            !unpack_double(unpack_item(box, 2 + axis), &end) || !(end > start)) {
            return false;
        }
        region[axis] = start - margin * (end - start);
        region[2 + axis] = (end - start) * (1 + 2 * margin);
    }
    return true;
}

/* Gives a detection its `results`, and an item to each of the `croppers` that takes it. */
static opd_status add_crops(struct pipeline_run *run, uint64_t croppers, size_t part,
                            msgpack_object *detection, opd_error *error)
{
    struct crop_values *values = run->values;

    if (detection->type != MSGPACK_OBJECT_MAP) {
        return malformed(error);
    }
    if (!copy_map(&run->pool, detection, 1)) {
        return FAIL_NO_MEMORY(error);
    }
    msgpack_object *results = add_entry(detection, "results");
    results->type = MSGPACK_OBJECT_MAP;
    if (!copy_map(&run->pool, results, (size_t)__builtin_popcountll(croppers))) {
        return FAIL_NO_MEMORY(error);
    }
    for (; croppers; croppers &= croppers - 1) {
        size_t index = (size_t)__builtin_ctzll(croppers);
        const struct pipeline_step *step = &run->pipeline->steps[index];
        struct crop crop = {.part = part};

        if (!is_chosen(&step->crop.only, detection) ||
            !find_region(detection, step->crop.margin, crop.region)) {
            continue;
        }
        if (++values->crop_count > MOST_CROPS) {
            return OPD_FAIL(error, OPD_TOO_LARGE,
                            "its boxes make more than %d crops; lower max_detections", MOST_CROPS);
        }
        crop.result = add_entry(results, step->name);
        if (!POOL_APPEND(&run->pool, values->crops[index], run->steps[index].items, crop)) {
            return FAIL_NO_MEMORY(error);
        }
    }
    return OPD_OK;
}

static opd_status crop_boxes(struct pipeline_run *run, size_t step, size_t part,
                             const msgpack_object *detections, opd_error *error)
{
    uint64_t croppers = 0;

    for (size_t i = 0; i < run->pipeline->step_count; i++) {
        croppers |= run->pipeline->steps[i].needs & step_bit(step) ? step_bit(i) : 0;
    }
    for (uint32_t i = 0; croppers && unpack_item(detections, i); i++) {
        if (add_crops(run, croppers, part, &detections->via.array.ptr[i], error)) {
            return error->status;
        }
    }
    return OPD_OK;
}

static opd_status read_first(struct pipeline_run *run, const msgpack_object *reply,
                             opd_error *error)
{
    struct crop_values *values = run->values;
    const msgpack_object *samples = unpack_find(reply, task_results_key(TASK_DETECT));

    values->reply = reply;
    if (!samples || samples->type != MSGPACK_OBJECT_ARRAY ||
        samples->via.array.size != values->picture->samples) {
        return malformed(error);
    }
    for (uint32_t i = 0; i < samples->via.array.size; i++) {
        if (crop_boxes(run, 0, values->picture->regions ? 0 : i, unpack_item(samples, i), error)) {
            return error->status;
        }
    }
    return OPD_OK;
}

/* Narrows a contiguous tensor of `rows` to one of them, which lacks axis 0. */
static opd_status take_row(struct pool *pool, msgpack_object *object, size_t row, size_t rows,
                           opd_error *error)
{
    opd_tensor tensor;

    if (unpack_tensor(object, TENSOR_IN_REPLY, SIZE_MAX, &tensor, error)) {
        return error->status;
    }
    if (tensor.rank == 0 || tensor.shape[0] != (int64_t)rows) {
        return rows == 1 ? OPD_OK : malformed(error);
    }
    if (!copy_map(pool, object, 0)) {
        return FAIL_NO_MEMORY(error);
    }
    for (uint32_t i = 0; i < object->via.map.size; i++) {
        msgpack_object *value = &object->via.map.ptr[i].val;

        if (value->type == MSGPACK_OBJECT_ARRAY && value->via.array.size > 0) {
            value->via.array.ptr++; /* the shape and the strides */
            value->via.array.size--;
        } else if (value->type == MSGPACK_OBJECT_BIN) {
            value->via.bin.size /= (uint32_t)rows;
            value->via.bin.ptr += row * value->via.bin.size;
        }
    }
    return OPD_OK;
}

static opd_status take_outputs(struct pool *pool, const msgpack_object *outputs, size_t row,
                               size_t rows, msgpack_object *result, opd_error *error)
{
    if (!outputs || outputs->type != MSGPACK_OBJECT_MAP) {
        return malformed(error);
    }
    *result = *outputs;
    opd_status status = copy_map(pool, result, 0) ? OPD_OK : FAIL_NO_MEMORY(error);
    for (uint32_t i = 0; !status && i < result->via.map.size; i++) {
        status = take_row(pool, &result->via.map.ptr[i].val, row, rows, error);
    }
    return status;
}

static opd_status read_crop(struct pipeline_run *run, const struct step_request *request,
                            size_t row, opd_error *error)
{
    const struct crop_values *values = run->values;
    const struct crop *crop = &values->crops[request->step][request->first + row];
    const msgpack_object *reply = &request->unpacked.data;

    if (request->method == TASK_NONE) {
        return take_outputs(&run->pool, unpack_find(reply, "outputs"), row, request->count,
                            crop->result, error);
    }
    const char *key =
        request->method == TASK_CLASSIFY ? "classes" : task_results_key(request->method);
    const msgpack_object *result = unpack_item(unpack_find(reply, key), (uint32_t)row);
    if (!result) {
        return malformed(error);
    }
    *crop->result = *result;
    return crop_boxes(run, request->step, crop->part, result, error);
}

static opd_status read_reply(struct pipeline_run *run, const struct step_request *request,
                             opd_error *error)
{
    opd_status status = OPD_OK;

    if (request->step == 0) {
        return read_first(run, &request->unpacked.data, error);
    }
    for (size_t row = 0; !status && row < request->count; row++) {
        status = read_crop(run, request, row, error);
    }
    return status;
}

static void write_results(const struct pipeline_run *run, struct pack *pack)
{
    static const enum task_type tasks[] = {TASK_DETECT, TASK_RENDER}; /* the second for `draw` */
    const struct crop_values *values = run->values;

    for (size_t i = 0; i < COUNT_OF(tasks); i++) {
        const char *key = task_results_key(tasks[i]);

        if (unpack_find(values->reply, key)) {
            pack_keyed_object(pack, key, unpack_find(values->reply, key));
        }
    }
}

const struct pipeline_kind crop_steps = {begin, write_request, read_reply, write_results};
