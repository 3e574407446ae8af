#include "daemon/server/config/pipeline_file.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "daemon/base/memory.h"
#include "daemon/base/number.h"
#include "daemon/base/size.h"
#include "daemon/server/config/values.h"
#include "proto/util/inifile.h"
#include "proto/util/text.h"

enum key {
    KEY_MODEL,
    KEY_VERSION,
    KEY_CROP,
    KEY_ONLY,
    KEY_MARGIN,
    KEY_METHOD,
    KEY_OUTPUT,
    KEY_TOP_K,
    KEY_MIN_SCORE,
    KEY_IOU,
    KEY_MAX_DETECTIONS,
    KEY_AGNOSTIC,
    KEY_CLASSES,
    KEY_COUNT
};

static const char *const key_names[KEY_COUNT] = {
    "model", "version",   "crop", "only",           "margin",   "method",  "output",
    "top_k", "min_score", "iou",  "max_detections", "agnostic", "classes",
};

struct reading {
    struct pipeline *pipeline;
    const char *sources[PIPELINE_MAX_STEPS]; /* what each step's `crop` names, or NULL */
    int lines[KEY_COUNT];                    /* where the current step set each key, or 0 */
};

bool is_pipeline_file(const char *path)
{
    const char *dot = strrchr(path, '.');

    return dot && strcmp(dot, PIPELINE_SUFFIX) == 0;
}

static size_t find_step(const struct pipeline *pipeline, const char *name)
{
    for (size_t i = 0; i < pipeline->step_count; i++) {
        if (strcmp(pipeline->steps[i].name, name) == 0) {
            return i;
        }
    }
    return PIPELINE_NO_STEP;
}

static opd_status keep(struct pool *pool, const char *text, const char **kept, opd_error *error)
{
    *kept = pool_string(pool, text);
    return *kept ? OPD_OK : FAIL_NO_MEMORY(error);
}

static opd_status read_name(struct pool *pool, const struct inifile_entry *entry, const char **name,
                            opd_error *error)
{
    return entry->value[0] ? keep(pool, entry->value, name, error)
                           : inifile_mismatch(entry, "a name", error);
}

static opd_status read_count(const struct inifile_entry *entry, int64_t *value, opd_error *error)
{
    size_t count;

    if (!number_count(entry->value, 1, INT64_MAX, &count)) {
        return inifile_mismatch(entry, "a whole number from 1", error);
    }
    *value = (int64_t)count;
    return OPD_OK;
}

static opd_status read_fraction(const struct inifile_entry *entry, double *value, opd_error *error)
{
    char *end;

    *value = strtod(entry->value, &end);
    return end > entry->value && !*end && *value >= 0 && *value <= 1
               ? OPD_OK
               : inifile_mismatch(entry, "a number from 0 to 1", error);
}

static opd_status read_switch(const struct inifile_entry *entry, int *value, opd_error *error)
{
    bool flag = false;
    bool valid = value_boolean(entry->value, &flag);

    *value = flag;
    return valid ? OPD_OK : inifile_mismatch(entry, VALUE_BOOLEANS, error);
}

static opd_status read_classes(struct pool *pool, const struct inifile_entry *entry,
                               struct class_list *list, opd_error *error)
{
    char *rest = pool_string(pool, entry->value);

    if (!rest) {
        return FAIL_NO_MEMORY(error);
    }
    for (char *item; (item = strsep(&rest, ","));) {
        item += strspn(item, " ");
        for (size_t size = strlen(item); size > 0 && item[size - 1] == ' '; size--) {
            item[size - 1] = '\0';
        }
        if (!item[0]) {
            return inifile_mismatch(entry, "labels or indices, with commas between them", error);
        }
        if (!POOL_APPEND(pool, list->items, list->count, item)) {
            return FAIL_NO_MEMORY(error);
        }
    }
    return OPD_OK;
}

static opd_status read_method(const struct inifile_entry *entry, struct crop_options *crop,
                              opd_error *error)
{
    crop->has_method = true;
    for (crop->method = TASK_NONE; crop->method < TASK_TYPES; crop->method++) {
        if (strcasecmp(entry->value, crop->method ? task_name(crop->method) : "infer") == 0) {
            return OPD_OK;
        }
    }
    return inifile_mismatch(entry, "detect, classify, embed, segment, render or infer", error);
}

static opd_status set(struct reading *reading, enum key key, const struct inifile_entry *entry,
                      opd_error *error)
{
    struct pool *pool = &reading->pipeline->pool;
    size_t index = reading->pipeline->step_count - 1;
    struct pipeline_step *step = &reading->pipeline->steps[index];
    struct crop_options *crop = &step->crop;

    switch (key) {
    case KEY_MODEL:
        return read_name(pool, entry, &step->model, error);
    case KEY_VERSION:
        return read_count(entry, &step->version, error);
    case KEY_CROP:
        return read_name(pool, entry, &reading->sources[index], error);
    case KEY_ONLY:
        return read_classes(pool, entry, &crop->only, error);
    case KEY_MARGIN:
        return read_fraction(entry, &crop->margin, error);
    case KEY_METHOD:
        return read_method(entry, crop, error);
    case KEY_OUTPUT:
        return read_name(pool, entry, &crop->output, error);
    case KEY_TOP_K:
        return read_count(entry, &crop->top_k, error);
    case KEY_MIN_SCORE:
        return read_fraction(entry, &crop->min_score, error);
    case KEY_IOU:
        return read_fraction(entry, &crop->iou, error);
    case KEY_MAX_DETECTIONS:
        return read_count(entry, &crop->max_detections, error);
    case KEY_AGNOSTIC:
        return read_switch(entry, &crop->agnostic, error);
    default:
        return read_classes(pool, entry, &crop->classes, error);
    }
}

static opd_status begin_step(struct reading *reading, const struct inifile_entry *entry,
                             opd_error *error)
{
    struct pipeline *pipeline = reading->pipeline;

    if (strncmp(entry->section, "step ", strlen("step ")) != 0 || !entry->subject[0]) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected [step NAME], not [%s]",
                        entry->section);
    }
    size_t namesake = find_step(pipeline, entry->subject);
    if (namesake != PIPELINE_NO_STEP) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "step \"%s\" is already on line %d",
                        entry->subject, pipeline->steps[namesake].line);
    }
    struct pipeline_step *step = pipeline_add_step(pipeline, entry->line, error);
    if (!step || keep(&pipeline->pool, entry->subject, &step->name, error)) {
        return error->status;
    }
    step->model = step->name;
    memset(reading->lines, 0, sizeof reading->lines);
    return OPD_OK;
}

static opd_status apply(void *context, const struct inifile_entry *entry, opd_error *error)
{
    struct reading *reading = context;

    if (!entry->key) {
        return begin_step(reading, entry, error);
    }
    if (reading->pipeline->step_count == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "\"%s\" comes before the first [step NAME]",
                        entry->key);
    }
    for (enum key key = 0; key < KEY_COUNT; key++) {
        if (strcmp(key_names[key], entry->key) == 0) {
            return inifile_set_once(entry, &reading->lines[key], error)
                       ? error->status
                       : set(reading, key, entry, error);
        }
    }
    opd_error_set(error, OPD_INVALID_ARGUMENT, "unknown key \"%s\"; the keys are:", entry->key);
    for (size_t i = 0; i < COUNT_OF(key_names); i++) {
        error_append(error, "%s %s", i ? "," : "", key_names[i]);
    }
    return OPD_INVALID_ARGUMENT;
}

static opd_status check_first(const struct crop_options *crop, const char *source, opd_error *error)
{
    if (source || crop->only.count > 0 || crop->margin > 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the first step takes the whole picture, so it has no crop, only or "
                        "margin; classes chooses what it finds");
    }
    return crop->has_method && crop->method != TASK_DETECT
               ? OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the first step's method must be detect")
               : OPD_OK;
}

/* A step crops one above it, so there is no cycle. */
static opd_status link_step(struct pipeline *pipeline, size_t index, const char *source,
                            opd_error *error)
{
    struct pipeline_step *step = &pipeline->steps[index];
    size_t found = source ? find_step(pipeline, source) : 0;
    size_t depth = 0;

    if (found >= index) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "crop must name a step above this one, not \"%s\"", source);
    }
    step->crop.source = found;
    step->needs = step_bit(found);
    for (; index > 0; index = pipeline->steps[index].crop.source) {
        depth++;
    }
    if (depth > PIPELINE_MAX_CROP_DEPTH) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "crops may be nested at most %d deep",
                        PIPELINE_MAX_CROP_DEPTH);
    }
    struct crop_options *cropped = &pipeline->steps[found].crop;
    if (cropped->has_method && cropped->method != TASK_DETECT) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "step \"%s\" has no boxes to crop, since its method is not detect", source);
    }
    cropped->has_method = true;
    cropped->method = TASK_DETECT;
    return OPD_OK;
}

opd_status pipeline_file_read(struct pipeline *pipeline, opd_error *error)
{
    struct reading reading = {.pipeline = pipeline};

    if (inifile_read(pipeline->path, apply, &reading, error)) {
        return error->status;
    }
    if (pipeline->step_count == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s has no [step NAME]", pipeline->path);
    }
    for (size_t i = 0; i < pipeline->step_count; i++) {
        if (i == 0 ? check_first(&pipeline->steps->crop, reading.sources[0], error)
                   : link_step(pipeline, i, reading.sources[i], error)) {
            return pipeline_blame(pipeline, &pipeline->steps[i], error);
        }
    }
    pipeline->steps->crop.has_method = true;
    pipeline->steps->crop.method = TASK_DETECT;
    return OPD_OK;
}
