#include "daemon/worker/tasks/ultralytics.h"

#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/number.h"
#include "daemon/base/size.h"
#include "daemon/worker/decoders/yolo_head.h"
#include "daemon/worker/tasks/python_literal.h"

enum {
    MOST_NAMES = 1 << 18
};

static const char *const literal_keys[] = {"names", "stride",  "imgsz",
                                           "args",  "end2end", "kpt_shape"};

static const struct {
    const char *name;
    enum task_type type;
} tasks[] = {
    {"detect", TASK_DETECT}, {"segment", TASK_DETECT},   {"pose", TASK_DETECT},
    {"obb", TASK_DETECT},    {"semantic", TASK_SEGMENT}, {"classify", TASK_CLASSIFY},
};

static bool says(const struct interface *interface, const char *key, const char *value)
{
    const char *found = interface_find_metadata(interface, key);

    return found && strcmp(found, value) == 0;
}

static bool is_true(const msgpack_object *object)
{
    bool value = false;

    return unpack_bool(object, &value) && value;
}

static bool read_side(const msgpack_object *object, int64_t *side)
{
    int64_t value;
    bool valid = unpack_int(object, &value) && value >= 1 && value <= PICTURE_MAX_SIDE;

    *side = valid ? value : *side;
    return valid;
}

/* Entry `place` of a list or a dictionary of names, and its class; NULL past the last. */
static const msgpack_object *name_at(const msgpack_object *names, uint32_t place,
                                     msgpack_zone *zone, size_t *index)
{
    *index = place;
    if (!names || names->type != MSGPACK_OBJECT_MAP) {
        return unpack_item(names, place);
    }
    if (place >= names->via.map.size) {
        return NULL;
    }
    const char *digits = unpack_string(&names->via.map.ptr[place].key, zone);
    if (!digits || !number_count(digits, 0, MOST_NAMES, index)) {
        *index = MOST_NAMES;
    }
    return &names->via.map.ptr[place].val;
}

static bool read_names(struct ultralytics *result, const msgpack_object *names, msgpack_zone *zone,
                       struct pool *pool)
{
    const msgpack_object *name;
    size_t count = 0;
    size_t index;

    for (uint32_t place = 0; name_at(names, place, zone, &index); place++) {
        count = size_max(count, index + 1);
    }
    if (count == 0 || count > MOST_NAMES) {
        return true;
    }
    result->names = pool_allocate(pool, count, sizeof *result->names);
    result->task.classes = (int64_t)count;
    for (uint32_t place = 0; result->names && (name = name_at(names, place, zone, &index));
         place++) {
        /* A data set's YAML file may name a class by a number. */
        struct object_text number = object_text(name);
        const char *text =
            name->type == MSGPACK_OBJECT_POSITIVE_INTEGER ? number.text : unpack_string(name, zone);

        if (index < count && text && !(result->names[index] = pool_string(pool, text))) {
            return false;
        }
    }
    return result->names != NULL;
}

static const char *name_decoder(const struct interface *interface, const msgpack_object *values)
{
    const char *description = interface_find_metadata(interface, "description");

    if (interface_find_metadata(interface, "head")
            ? says(interface, "head", "RTDETRDecoder")
            : description &&
                  (strcasestr(description, " rtdetr") || strcasestr(description, " rt-detr"))) {
        return "rtdetr";
    }
    if (is_true(unpack_find(values, "end2end")) ||
        is_true(unpack_find(unpack_find(values, "args"), "nms"))) {
        return "yolov10";
    }
    return unpack_find(values, "end2end") ? "yolov8" : "";
}

static void read_detector(struct ultralytics *result, const struct interface *interface,
                          const msgpack_object *values)
{
    const msgpack_object *shape = unpack_find(values, "kpt_shape");
    struct task *task = &result->task;
    int64_t keypoints[2] = {0};

    (void)snprintf(task->decoder, sizeof task->decoder, "%s", name_decoder(interface, values));
    task->oriented = says(interface, "task", "obb");
    if (read_side(unpack_item(shape, 0), &keypoints[0]) &&
        read_side(unpack_item(shape, 1), &keypoints[1]) && keypoints[1] >= 2) {
        memcpy(task->keypoints, keypoints, sizeof keypoints);
    }
    if (strcmp(task->decoder, "rtdetr") == 0) {
        result->preprocess.fit = FIT_STRETCH;
    }
}

static void read_preprocess(struct preprocess *preprocess, enum task_type type,
                            const msgpack_object *values)
{
    const msgpack_object *size = unpack_find(values, "imgsz");
    bool is_pair = unpack_item(size, 1);

    *preprocess = yolo_letterbox;
    (void)read_side(is_pair ? unpack_item(size, 0) : size, &preprocess->resize[AXIS_Y]);
    (void)read_side(is_pair ? unpack_item(size, 1) : size, &preprocess->resize[AXIS_X]);
    if (type == TASK_CLASSIFY) {
        preprocess->fit = FIT_CROP;
        preprocess->antialias = true;
        preprocess->multiple = 1;
    } else {
        (void)read_side(unpack_find(values, "stride"), &preprocess->multiple);
    }
}

static enum task_type find_type(const struct interface *interface, const msgpack_object *values)
{
    if (!unpack_find(values, "stride")) {
        return TASK_NONE;
    }
    for (size_t i = 0; i < COUNT_OF(tasks); i++) {
        if (says(interface, "task", tasks[i].name)) {
            return tasks[i].type;
        }
    }
    /* YOLOv5 and YOLOv9 write only the stride and the names. */
    return !interface_find_metadata(interface, "task") && unpack_find(values, "names") ? TASK_DETECT
                                                                                       : TASK_NONE;
}

opd_status ultralytics_read(struct ultralytics *result, const struct interface *interface,
                            struct pool *pool, opd_error *error)
{
    msgpack_unpacked unpacked = {0};
    struct pack values;

    *result = (struct ultralytics){.task = task_defaults};
    pack_init(&values);
    pack_map(&values, NULL);
    for (size_t i = 0; i < COUNT_OF(literal_keys); i++) {
        const char *text = interface_find_metadata(interface, literal_keys[i]);

        if (text) {
            (void)python_literal_pack(text, &values, literal_keys[i]);
        }
    }
    pack_end(&values);
    bool read =
        !values.failed && !unpack_message(&unpacked, values.data, values.size, values.size, error);
    result->task.type = read ? find_type(interface, &unpacked.data) : TASK_NONE;
    if (result->task.type) {
        read_preprocess(&result->preprocess, result->task.type, &unpacked.data);
        read = read_names(result, unpack_find(&unpacked.data, "names"), unpacked.zone, pool);
    }
    if (result->task.type == TASK_DETECT) {
        read_detector(result, interface, &unpacked.data);
    }
    msgpack_unpacked_destroy(&unpacked);
    pack_fini(&values);
    return read ? OPD_OK : FAIL_NO_MEMORY(error);
}
