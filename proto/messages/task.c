#include "proto/messages/task.h"

#define KEY(field, kind) SETTING_KEY(task, field, kind)

const struct setting_key task_keys[] = {
    {KEY(type, SETTING_CHOICE),
     .choices = {NULL, "classify", "detect", "segment", "embed", "render"}},
    {KEY(decoder, SETTING_TEXT)},
    {KEY(min_score, SETTING_FRACTION)},
    {KEY(iou, SETTING_FRACTION)},
    {KEY(max_detections, SETTING_COUNT)},
    {KEY(agnostic, SETTING_FLAG)},
    {KEY(keypoints, SETTING_PAIR)},
    {KEY(oriented, SETTING_FLAG)},
    {KEY(output, SETTING_TEXT)},
    {KEY(picture, SETTING_CHOICE), .choices = {NULL, "rgb", "bgr", "gray", "alpha"}},
    {KEY(scale, SETTING_NUMBER)},
    {KEY(mean, SETTING_TRIPLE)},
    {KEY(std, SETTING_TRIPLE)},
    {NULL},
};

const struct task task_defaults = {
    .min_score = 0.25,
    .iou = SETTING_UNSET,
    .max_detections = 300,
    .std = {1, 1, 1},
};

const char *task_name(enum task_type type)
{
    return task_keys[0].choices[type];
}

const char *task_results_key(enum task_type type)
{
    static const char *const keys[TASK_TYPES] = {
        [TASK_DETECT] = "detections",
        [TASK_SEGMENT] = "class_maps",
        [TASK_EMBED] = "embeddings",
        [TASK_RENDER] = "pictures",
    };

    return keys[type];
}
