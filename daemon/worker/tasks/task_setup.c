#include "daemon/worker/tasks/task_setup.h"

#include <string.h>

#include "daemon/base/log.h"
#include "daemon/base/memory.h"
#include "daemon/worker/tasks/decoder_choice.h"
#include "daemon/worker/tasks/postprocess.h"
#include "daemon/worker/tasks/preprocess.h"
#include "daemon/worker/tasks/task_options.h"
#include "daemon/worker/tasks/ultralytics.h"
#include "proto/messages/task_request.h"
#include "proto/util/text.h"

struct setup {
    struct interface *interface;
    struct pool *pool;
    const msgpack_object *settings;
    const msgpack_object *input; /* the section, as is the next; either may be NULL */
    const msgpack_object *section;
    struct ultralytics metadata;
    struct task task;
    struct preprocess preprocess;
};

static opd_status read_section(struct setup *setup, opd_error *error)
{
    struct task *task = &setup->task;

    *task = setup->metadata.task;
    if (!setting_keys_unpack(task_keys, task, setup->section)) {
        return OPD_FAIL(error, OPD_INTERNAL, "the section is malformed");
    }
    if (!unpack_find(setup->section, "type")) {
        task->type = task->decoder[0] ? TASK_DETECT : task->picture ? TASK_RENDER : task->type;
    }
    if (task->keypoints[0] && task->keypoints[1] != 2 && task->keypoints[1] != 3) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "keypoints is their number and the 2 or 3 values of each, such as 17x3");
    }
    return OPD_OK;
}

static bool has_labels(const struct interface *interface)
{
    for (size_t i = 0; i < interface->output_count; i++) {
        if (interface->outputs[i].label_count > 0) {
            return true;
        }
    }
    return false;
}

/* Those of the metadata count last, but their number is that of the classes. */
static opd_status add_labels(struct setup *setup, opd_error *error)
{
    struct task *task = &setup->task;
    size_t index;

    if (task_find_output(setup->interface, task->type ? task->type : TASK_DETECT, task->output,
                         &index, error)) {
        return error->status;
    }
    struct port *port = &setup->interface->outputs[index];
    if (unpack_find(setup->section, "labels")) {
        if (port_keep_labels(setup->pool, port, setup->section, error)) {
            return error->status;
        }
        port->any_classes = task->type != TASK_CLASSIFY;
    } else if (setup->metadata.names && !has_labels(setup->interface)) {
        port->labels = setup->metadata.names;
        port->label_count = (size_t)task->classes;
        port->any_classes = true;
    }
    task->classes = task->classes ? task->classes : (int64_t)port->label_count;
    return OPD_OK;
}

/* The defaults are for a model that takes any size. Where one is fixed, pictures are fitted to it.
 */
static opd_status settle_preprocess(struct setup *setup, const struct port *port, opd_error *error)
{
    struct preprocess *preprocess = &setup->preprocess;
    enum axes layout =
        port->preprocess ? port->preprocess->layout : layout_guess(port->rank, port->shape);
    bool fixed = layout && port->rank != PORT_FREE &&
                 layout_size(layout, 'w', port->shape) != PORT_FREE &&
                 layout_size(layout, 'h', port->shape) != PORT_FREE;

    if (fixed || unpack_find(setup->input, "size")) {
        preprocess->fit = preprocess->max_side ? FIT_STRETCH : preprocess->fit;
        preprocess->resize[AXIS_X] = preprocess->resize[AXIS_Y] = preprocess->max_side = 0;
        preprocess->multiple = 1;
    } else if (setup->task.type == TASK_CLASSIFY && !unpack_find(setup->input, "resize")) {
        memcpy(preprocess->size, preprocess->resize, sizeof preprocess->size);
    }
    (void)unpack_int(unpack_find(setup->settings, "max_pixels"), &preprocess->max_pixels);
    if (setup->input && !preprocess_unpack(preprocess, setup->input)) {
        return OPD_FAIL(error, OPD_INTERNAL, "the section is malformed");
    }
    if (preprocess_resolve(preprocess, port, error)) {
        return error_prefix(error, "input \"%s\": ", port->name);
    }
    return OPD_OK;
}

static opd_status find_task(struct setup *setup, opd_error *error)
{
    struct interface *interface = setup->interface;
    size_t input = task_find_input(interface);
    const struct decoder *decoder = NULL;
    struct task *task = &setup->task;
    bool is_yolo = setup->metadata.task.type == TASK_DETECT;

    if (input == SIZE_MAX) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "no input has the axes of a picture");
    }
    if (read_section(setup, error) || add_labels(setup, error) ||
        ((!task->type || task->type == TASK_DETECT) &&
         decoder_choose(interface, task, is_yolo, &decoder, error))) {
        return error->status;
    }
    task->type = decoder ? TASK_DETECT : task->type;
    if (!task->type || (task->type == TASK_DETECT && !decoder)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "nothing tells what the outputs mean; set %s",
                        task->type ? "decoder" : "decoder or type");
    }
    setup->preprocess = setup->metadata.task.type ? setup->metadata.preprocess
                        : decoder                 ? *decoder->preprocess
                                                  : preprocess_defaults;
    return settle_preprocess(setup, &interface->inputs[input], error);
}

opd_status task_setup(struct model *model, const msgpack_object *settings,
                      const msgpack_object *input, opd_error *error)
{
    struct interface *interface = &model->interface;
    struct setup setup = {interface, &model->graph.pool, settings, input,
                          .section = unpack_item(unpack_find(settings, "tasks"), 0)};

    if (ultralytics_read(&setup.metadata, interface, setup.pool, error)) {
        return error->status;
    }
    opd_status status = find_task(&setup, error);
    if (status == OPD_INVALID_ARGUMENT && !setup.section) {
        if (setup.metadata.task.type) {
            log_warning("a model's metadata does not fit it, so it has no task: %s",
                        error->message);
        }
        return error->status = OPD_OK;
    }
    if (status) {
        return status;
    }
    interface->task = setup.task;
    interface->task_preprocess =
        pool_copy(setup.pool, &setup.preprocess, 1, sizeof setup.preprocess);
    return interface->task_preprocess ? OPD_OK : FAIL_NO_MEMORY(error);
}
