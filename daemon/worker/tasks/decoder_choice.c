#include "daemon/worker/tasks/decoder_choice.h"

#include <stdlib.h>

#include "daemon/base/memory.h"
#include "daemon/worker/decoders/queries.h"
#include "daemon/worker/decoders/yolo_head.h"
#include "plugins/common/element.h"
#include "proto/messages/task_request.h"

static bool fits(const struct decoder *decoder, const struct decoding *decoding)
{
    return decoder->layouts[0]->fits(decoding);
}

static const struct decoder *guess_yolo(const struct interface *interface,
                                        const struct decoding *decoding)
{
    /* Ultralytics' own files have a task. Before `end2end` was a key, only rows were so narrow. */
    if (interface_find_metadata(interface, "task")) {
        bool has_rows =
            fits(&decoder_yolov10, decoding) && decoding->outputs->shape[2] != PORT_FREE;

        return has_rows ? &decoder_yolov10 : &decoder_yolov8;
    }
    bool has_objectness = fits(&decoder_yolov5, decoding);
    if (has_objectness != fits(&decoder_yolov8, decoding)) {
        return has_objectness ? &decoder_yolov5 : &decoder_yolov8;
    }
    return &decoder_yolo;
}

static const struct decoder *guess(const struct interface *interface,
                                   const struct decoding *decoding)
{
    const struct output_view *first = decoding->outputs;
    int64_t classes = decoding->task->classes;
    int64_t cells = yolo_cells(decoding);

    if (ports_find(interface->inputs, interface->input_count, "orig_target_sizes")) {
        return dfine_rows.fits(decoding) ? &decoder_dfine : NULL;
    }
    if (interface->input_count != 1) {
        return NULL;
    }
    if (decoding_named(decoding, "dets") && decoding_named(decoding, "labels") &&
        fits(&decoder_rfdetr, decoding)) {
        return &decoder_rfdetr;
    }
    if (decoding_named(decoding, "boxes") && decoding_named(decoding, "labels") &&
        decoding_named(decoding, "scores") && fits(&decoder_torchvision, decoding)) {
        return &decoder_torchvision;
    }
    if (classes == 0 || cells == PORT_FREE || first->rank != 3) {
        return NULL;
    }
    if (first->shape[1] == 4 + classes && first->shape[2] == cells) {
        return &decoder_yolov8;
    }
    return first->shape[1] == 3 * cells && first->shape[2] == 5 + classes ? &decoder_yolov5 : NULL;
}

/* Returns whether the file gives the rank of each. */
static bool declare_outputs(const struct interface *interface, struct output_view *views)
{
    bool ranked = true;

    for (size_t i = 0; i < interface->output_count; i++) {
        const struct port *port = &interface->outputs[i];

        views[i] = (struct output_view){.name = port->name,
                                        .is_integer = port->dtype && !dtype_is_float(port->dtype),
                                        .rank = port->rank};
        for (int axis = 0; axis < port->rank; axis++) {
            views[i].shape[axis] = port->shape[axis];
        }
        ranked &= port->rank != PORT_FREE;
    }
    return ranked;
}

static void declare_size(const struct port *input, int64_t *size)
{
    enum axes layout =
        input->preprocess ? input->preprocess->layout : layout_guess(input->rank, input->shape);
    bool known = layout && input->rank != PORT_FREE;

    size[AXIS_X] = known ? layout_size(layout, 'w', input->shape) : PORT_FREE;
    size[AXIS_Y] = known ? layout_size(layout, 'h', input->shape) : PORT_FREE;
    if (size[AXIS_X] > PICTURE_MAX_SIDE || size[AXIS_Y] > PICTURE_MAX_SIDE) {
        size[AXIS_X] = PORT_FREE;
    }
}

opd_status decoder_choose(const struct interface *interface, struct task *task, bool is_yolo,
                          const struct decoder **decoder, opd_error *error)
{
    struct output_view *views = calloc(interface->output_count, sizeof *views);
    struct decoding decoding = {
        .outputs = views, .output_count = interface->output_count, .rows = PORT_FREE, .task = task};
    const struct box_layout *layout = NULL;
    opd_status status = OPD_OK;

    *decoder = NULL;
    if (!views) {
        return FAIL_NO_MEMORY(error);
    }
    bool ranked = declare_outputs(interface, views);
    declare_size(&interface->inputs[task_find_input(interface)], decoding.size);
    if (task->decoder[0]) {
        status = decoder_find(task->decoder, decoder, error);
    } else {
        *decoder = (is_yolo ? guess_yolo : guess)(interface, &decoding);
    }
    if (*decoder && ranked) {
        status = decoder_choose_layout(*decoder, &decoding, &layout, error);
    }
    if (*decoder) {
        (void)snprintf(task->decoder, sizeof task->decoder, "%s", (*decoder)->names[0]);
    }
    if (layout && task->iou == SETTING_UNSET && !(*decoder)->guesses) {
        task->iou = layout->iou;
    }
    free(views);
    return status;
}
