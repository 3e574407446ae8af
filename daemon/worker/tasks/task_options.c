#include "daemon/worker/tasks/task_options.h"

#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/worker/decoders/decoders.h"
#include "proto/messages/request_check.h"
#include "proto/messages/task_request.h"
#include "proto/util/text.h"

static bool suits(const struct port *port, enum task_type type)
{
    switch (type) {
    case TASK_DETECT:
        return port->label_count > 0;
    case TASK_SEGMENT:
    case TASK_RENDER:
        return port->rank == 3 || port->rank == 4;
    default:
        return shape_has_classes(port->rank, port->shape);
    }
}

opd_status task_find_output(const struct interface *interface, enum task_type type,
                            const char *name, size_t *index, opd_error *error)
{
    const struct port *named = ports_find(interface->outputs, interface->output_count, name);

    if (name[0] && !named) {
        opd_error_set(error, OPD_INVALID_ARGUMENT,
                      "unknown output \"%.200s\"; the model's outputs are:", name);
        return ports_append_names(error, interface->outputs, interface->output_count);
    }
    *index = named ? (size_t)(named - interface->outputs) : 0;
    for (size_t i = interface->output_count; !named && i-- > 0;) {
        *index = suits(&interface->outputs[i], type) ? i : *index;
    }
    return OPD_OK;
}

/* A name that leaves the layout open yields to what the model knows of itself. */
static opd_status choose_decoder(struct task_options *options, opd_error *error)
{
    const struct decoder *asked = NULL;

    if ((options->task.decoder[0] &&
         decoder_find(options->task.decoder, &options->decoder, error)) ||
        (options->request->decoder && decoder_find(options->request->decoder, &asked, error))) {
        return error->status;
    }
    if (asked && asked != options->decoder && !(options->decoder && asked->guesses)) {
        options->decoder = asked;
        options->task.iou = SETTING_UNSET;
    }
    if (!options->decoder) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the model does not say how its outputs hold boxes; if it is a detector, "
                        "name its decoder under [task] in its settings");
    }
    return OPD_OK;
}

static opd_status choose_classes(struct task_options *options, struct pool *pool, opd_error *error)
{
    const msgpack_object_array *list = options->request->classes;
    const struct port *port = options->port;
    size_t count = port->label_count;

    for (const msgpack_object *item = list->ptr; item < list->ptr + list->size; item++) {
        if (item->type != MSGPACK_OBJECT_STR && item->via.u64 < DECODING_MAX_CLASSES) {
            count = size_max(count, item->via.u64 + 1);
        }
    }
    bool *wanted = pool_allocate(pool, count, sizeof *wanted);
    if (!wanted) {
        return FAIL_NO_MEMORY(error);
    }
    for (const msgpack_object *item = list->ptr; item < list->ptr + list->size; item++) {
        bool known = item->type != MSGPACK_OBJECT_STR;

        if (known && item->via.u64 < count) {
            wanted[item->via.u64] = true;
        }
        for (size_t i = 0; item->type == MSGPACK_OBJECT_STR && i < port->label_count; i++) {
            if (port->labels[i] && unpack_equals(item, port->labels[i])) {
                known = wanted[i] = true;
            }
        }
        if (!known) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "classes: the model has no label %s",
                            object_text(item).text);
        }
    }
    options->classes = wanted;
    options->class_count = count;
    return OPD_OK;
}

static opd_status settle_detection(struct task_options *options, struct pool *pool,
                                   opd_error *error)
{
    const struct task_request *request = options->request;
    struct task *task = &options->task;

    if (choose_decoder(options, error)) {
        return error->status;
    }
    task->min_score = request->min_score == SETTING_UNSET ? task->min_score : request->min_score;
    task->iou = request->iou == SETTING_UNSET ? task->iou : request->iou;
    task->agnostic = request->agnostic == SETTING_UNSET ? task->agnostic : request->agnostic;
    task->max_detections = request->max_detections ? request->max_detections : task->max_detections;
    return request->classes ? choose_classes(options, pool, error) : OPD_OK;
}

opd_status task_options_init(struct task_options *options, const struct interface *interface,
                             const struct request *request, struct pool *pool, opd_error *error)
{
    const struct preprocess *preprocess = interface->task_preprocess
                                              ? interface->task_preprocess
                                              : interface->inputs[request->task.input].preprocess;
    enum task_type type = request->task.type;

    *options = (struct task_options){
        .task = interface->task.type ? interface->task : task_defaults,
        .request = &request->task,
        .layout = task_input_layout(interface, request),
        .color = preprocess ? preprocess->color : COLOR_RGB,
    };
    if (task_find_output(interface, type,
                         request->task.output ? request->task.output : options->task.output,
                         &options->output, error)) {
        return error->status;
    }
    options->port = &interface->outputs[options->output];
    return type == TASK_DETECT ? settle_detection(options, pool, error) : OPD_OK;
}
