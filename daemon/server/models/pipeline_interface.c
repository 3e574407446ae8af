#include "daemon/server/models/pipeline_interface.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/number.h"
#include "proto/messages/task_request.h"
#include "proto/util/text.h"

/* Steps that crop. */

static const struct port *labelled_output(const struct interface *member)
{
    for (size_t i = 0; i < member->output_count; i++) {
        if (member->outputs[i].label_count > 0) {
            return &member->outputs[i];
        }
    }
    return NULL;
}

enum task_type step_method(const struct pipeline_step *step, const struct interface *member)
{
    if (step->crop.has_method) {
        return step->crop.method;
    }
    if (step->crop.top_k > 0 || (!member->task.type && labelled_output(member))) {
        return TASK_CLASSIFY;
    }
    return member->task.type;
}

const char *step_ranked_output(const struct pipeline_step *step, const struct interface *member)
{
    const struct port *port = labelled_output(member);

    return step->crop.output ? step->crop.output : (port ? port : member->outputs)->name;
}

const struct preprocess *step_preprocess(const struct pipeline_step *step,
                                         const struct interface *member)
{
    size_t input = task_find_input(member);

    if (step_method(step, member) >= TASK_DETECT && member->task_preprocess) {
        return member->task_preprocess;
    }
    return input == SIZE_MAX ? NULL : member->inputs[input].preprocess;
}

bool class_index(const char *item, int64_t *index)
{
    size_t number = 0;
    bool is_index = number_count(item, 0, INT64_MAX, &number);

    *index = (int64_t)number;
    return is_index;
}

static opd_status check_classes(const char *key, const struct class_list *list, const char *model,
                                const struct interface *detector, opd_error *error)
{
    const struct port *port = labelled_output(detector);

    for (size_t i = 0; i < list->count; i++) {
        bool known = class_index(list->items[i], &(int64_t){0});

        for (size_t label = 0; port && !known && label < port->label_count; label++) {
            known = port->labels[label] && strcmp(port->labels[label], list->items[i]) == 0;
        }
        if (!known) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s: model \"%s\" has no label \"%s\"",
                            key, model, list->items[i]);
        }
    }
    return OPD_OK;
}

/* A key that the method would pass over, or NULL. */
static const char *find_stray_key(const struct crop_options *crop, enum task_type method)
{
    if (method != TASK_CLASSIFY && crop->top_k > 0) {
        return "top_k";
    }
    if (method == TASK_DETECT) {
        return crop->output ? "output" : NULL;
    }
    return crop->min_score != SETTING_UNSET  ? "min_score"
           : crop->iou != SETTING_UNSET      ? "iou"
           : crop->max_detections > 0        ? "max_detections"
           : crop->agnostic != SETTING_UNSET ? "agnostic"
           : crop->classes.count > 0         ? "classes"
                                             : NULL;
}

static opd_status check_port(const char *model, const char *kind, const struct port *ports,
                             size_t count, const char *name, opd_error *error)
{
    if (ports_find(ports, count, name)) {
        return OPD_OK;
    }
    opd_error_set(error, OPD_INVALID_ARGUMENT,
                  "model \"%s\" has no %s \"%.100s\"; its %ss are:", model, kind, name, kind);
    return ports_append_names(error, ports, count);
}

static opd_status check_crop_step(const struct pipeline *pipeline,
                                  const struct interface *const *members, size_t index,
                                  opd_error *error)
{
    const struct pipeline_step *step = &pipeline->steps[index];
    const struct crop_options *crop = &step->crop;
    const struct interface *member = members[index];
    enum task_type method = step_method(step, member);
    const char *stray = find_stray_key(crop, method);

    if (method == TASK_DETECT && !member->task.decoder[0]) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "model \"%s\" does not say how its outputs hold boxes; if it is a "
                        "detector, name its decoder under [task] in its settings",
                        step->model);
    }
    if (!step_preprocess(step, member) || member->output_count == 0 ||
        (method < TASK_DETECT && member->input_count > 1)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "model \"%s\" must take a picture and nothing else; an [input] section in "
                        "its settings makes it take pictures",
                        step->model);
    }
    if (stray) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s does not go with the method %s", stray,
                        method ? task_name(method) : "infer");
    }
    if ((crop->output && check_port(step->model, "output", member->outputs, member->output_count,
                                    crop->output, error)) ||
        check_classes("classes", &crop->classes, step->model, member, error)) {
        return error->status;
    }
    return index == 0 ? OPD_OK
                      : check_classes("only", &crop->only, pipeline->steps[crop->source].model,
                                      members[crop->source], error);
}

/* Steps that pass tensors. */

/* What the ensemble declares of a tensor, or else the model that gives it. */
static const struct port *port_of(const struct pipeline *pipeline,
                                  const struct interface *const *members, size_t tensor)
{
    size_t producer = pipeline->tensors[tensor].producer;

    if (producer == PIPELINE_NO_STEP) {
        return &pipeline->inputs[tensor];
    }
    const struct pipeline_binding *binding = pipeline->steps[producer].outputs.items;
    while (binding->tensor != tensor) {
        binding++;
    }
    return ports_find(members[producer]->outputs, members[producer]->output_count, binding->port);
}

/* One of them may have a batch axis that the other lacks. That axis is left to each request, since
 * a model may take more samples than its file says. */
static bool shapes_agree(const struct port *a, const struct port *b)
{
    if (a->rank == PORT_FREE || b->rank == PORT_FREE) {
        return true;
    }
    bool agree = abs(a->rank - b->rank) <= 1;
    for (int i = a->rank - 1, j = b->rank - 1; agree && i >= 0 && j >= 0 && i + j > 0; i--, j--) {
        agree = a->shape[i] == PORT_FREE || b->shape[j] == PORT_FREE || a->shape[i] == b->shape[j];
    }
    return agree;
}

static opd_status check_agreement(const char *name, const struct port *given,
                                  const struct port *taken, opd_error *error)
{
    if (given->dtype && taken->dtype && given->dtype != taken->dtype) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "\"%.100s\" is given as %s, and taken as %s",
                        name, opd_dtype_name(given->dtype), opd_dtype_name(taken->dtype));
    }
    if (!shapes_agree(given, taken)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "\"%.100s\" is given with the shape %s, and taken with %s", name,
                        list_text(given->rank, given->shape).text,
                        list_text(taken->rank, taken->shape).text);
    }
    return OPD_OK;
}

static opd_status check_outputs(const struct pipeline *pipeline,
                                const struct interface *const *members, size_t index,
                                opd_error *error)
{
    const struct pipeline_step *step = &pipeline->steps[index];
    const struct interface *member = members[index];

    for (size_t i = 0; i < step->outputs.count; i++) {
        const struct pipeline_binding *binding = &step->outputs.items[i];
        size_t output = binding->tensor - pipeline->input_count;

        if (check_port(step->model, "output", member->outputs, member->output_count, binding->port,
                       error) ||
            (output < pipeline->output_count &&
             check_agreement(binding->name, port_of(pipeline, members, binding->tensor),
                             &pipeline->outputs[output], error))) {
            return error->status;
        }
    }
    return OPD_OK;
}

static bool takes_files(const struct pipeline *pipeline, size_t tensor)
{
    return tensor < pipeline->input_count && !pipeline->inputs[tensor].dtype;
}

static opd_status check_inputs(const struct pipeline *pipeline,
                               const struct interface *const *members, size_t index,
                               opd_error *error)
{
    const struct pipeline_step *step = &pipeline->steps[index];
    const struct interface *member = members[index];

    for (size_t i = 0; i < step->inputs.count; i++) {
        const struct pipeline_binding *binding = &step->inputs.items[i];

        if (check_port(step->model, "input", member->inputs, member->input_count, binding->port,
                       error)) {
            return error->status;
        }
        const struct port *taker = ports_find(member->inputs, member->input_count, binding->port);
        if (!takes_files(pipeline, binding->tensor)) {
            if (check_agreement(binding->name, port_of(pipeline, members, binding->tensor), taker,
                                error)) {
                return error->status;
            }
        } else if (!taker->preprocess) {
            return OPD_FAIL(error, OPD_UNSUPPORTED,
                            "\"%.100s\" is " TRITON_STRING ", which holds pictures' files here; an "
                            "[input] section in the settings of model \"%s\" makes it take those",
                            binding->name, step->model);
        }
    }
    if (step->inputs.count < member->input_count) {
        opd_error_set(error, OPD_INVALID_ARGUMENT, "its input_map needs a key for each of:");
        return ports_append_names(error, member->inputs, member->input_count);
    }
    return OPD_OK;
}

/* An input has the formats of the first model that takes it, and takes pictures if all of those do.
 * One for files stands for the tensor that this model makes of them, with any number of samples. */
static void inherit_input(const struct pipeline *pipeline, const struct interface *const *members,
                          size_t tensor, struct port *port)
{
    bool is_first = true;

    for (size_t index = 0; index < pipeline->step_count; index++) {
        const struct pipeline_bindings *inputs = &pipeline->steps[index].inputs;

        for (size_t i = 0; i < inputs->count; i++) {
            if (inputs->items[i].tensor != tensor) {
                continue;
            }
            const struct port *taker = ports_find(
                members[index]->inputs, members[index]->input_count, inputs->items[i].port);
            if (is_first && takes_files(pipeline, tensor)) {
                *port = *taker;
                port->name = pipeline->inputs[tensor].name;
                port->shape[0] = members[index]->any_batch ? PORT_FREE : port->shape[0];
            } else if (is_first && taker->rank == port->rank) {
                port->accepts = taker->accepts;
                port->prefers = taker->prefers;
                port->preprocess = taker->preprocess;
            }
            port->preprocess = taker->preprocess ? port->preprocess : NULL;
            is_first = false;
        }
    }
}

static bool outline_ensemble(const struct pipeline *pipeline,
                             const struct interface *const *members, struct pool *pool,
                             struct interface *outline)
{
    *outline = (struct interface){
        .inputs = pool_copy(pool, pipeline->inputs, pipeline->input_count, sizeof(struct port)),
        .input_count = pipeline->input_count,
        .outputs = pool_copy(pool, pipeline->outputs, pipeline->output_count, sizeof(struct port)),
        .output_count = pipeline->output_count,
        .batchable = pipeline->max_batch_size > 0,
        .why_not = pipeline->max_batch_size > 0 ? NULL : "its max_batch_size is 0",
    };
    for (size_t i = 0; outline->inputs && i < outline->input_count; i++) {
        inherit_input(pipeline, members, i, &outline->inputs[i]);
    }
    for (size_t i = 0; outline->outputs && i < outline->output_count; i++) {
        const struct port *given = port_of(pipeline, members, pipeline->input_count + i);

        outline->outputs[i].postprocess = given->postprocess;
        outline->outputs[i].labels = given->labels;
        outline->outputs[i].label_count = given->label_count;
    }
    return outline->inputs && outline->outputs;
}

/* An ensemble's own labels hold over those of its members. */
static bool relabel(struct interface *interface, const msgpack_object *sections, msgpack_zone *zone)
{
    bool done = true;

    for (uint32_t i = 0; unpack_item(sections, i); i++) {
        const msgpack_object *section = unpack_item(sections, i);

        for (size_t output = 0; output < interface->output_count; output++) {
            struct port *port = &interface->outputs[output];

            if (unpack_equals(unpack_find(section, "name"), port->name)) {
                done &= port_unpack_labels(port, unpack_find(section, "labels"), zone);
            }
        }
    }
    return done;
}

/* Copies an interface by way of its description. */
static opd_status settle(const struct interface *outline, const struct settings *settings,
                         msgpack_zone *zone, struct interface *interface, opd_error *error)
{
    msgpack_unpacked unpacked = {0};
    struct pack pack;

    pack_init(&pack);
    pack_map(&pack, NULL);
    interface_pack(outline, &pack);
    interface_pack_labels(outline, &pack);
    interface_pack_metadata(outline, &pack);
    pack_map(&pack, "sections");
    io_settings_pack(&settings->ports, &pack);
    pack_end(&pack);
    pack_end(&pack);
    opd_status status = pack.failed
                            ? FAIL_NO_MEMORY(error)
                            : unpack_message(&unpacked, pack.data, pack.size, SIZE_MAX, error);
    status = status ? status : interface_unpack(interface, &unpacked.data, zone, error);
    if (!status && settings->pipeline->is_ensemble &&
        !relabel(interface, unpack_find(unpack_find(&unpacked.data, "sections"), "outputs"),
                 zone)) {
        status = FAIL_NO_MEMORY(error);
    }
    msgpack_unpacked_destroy(&unpacked);
    pack_fini(&pack);
    return status;
}

typedef opd_status step_check(const struct pipeline *pipeline,
                              const struct interface *const *members, size_t index,
                              opd_error *error);

static opd_status check_steps(const struct pipeline *pipeline,
                              const struct interface *const *members, step_check *check,
                              opd_error *error)
{
    for (size_t i = 0; i < pipeline->step_count; i++) {
        if (check(pipeline, members, i, error)) {
            return pipeline_blame(pipeline, &pipeline->steps[i], error);
        }
    }
    return OPD_OK;
}

/* One that detects takes what its first step's model does, with that step's defaults. */
static struct interface outline_detector(const struct crop_options *crop,
                                         const struct interface *member)
{
    struct interface outline = *member;
    struct task *task = &outline.task;

    task->min_score = crop->min_score == SETTING_UNSET ? task->min_score : crop->min_score;
    task->iou = crop->iou == SETTING_UNSET ? task->iou : crop->iou;
    task->agnostic = crop->agnostic == SETTING_UNSET ? task->agnostic : crop->agnostic;
    task->max_detections = crop->max_detections ? crop->max_detections : task->max_detections;
    return outline;
}

opd_status pipeline_interface(const struct settings *settings,
                              const struct interface *const *members, msgpack_zone *zone,
                              struct interface *interface, opd_error *error)
{
    const struct pipeline *pipeline = settings->pipeline;
    struct interface outline;
    struct pool pool = {0};

    if (!pipeline->is_ensemble) {
        outline = outline_detector(&pipeline->steps->crop, members[0]);
        return check_steps(pipeline, members, check_crop_step, error)
                   ? error->status
                   : settle(&outline, settings, zone, interface, error);
    }
    if (check_steps(pipeline, members, check_outputs, error) ||
        check_steps(pipeline, members, check_inputs, error)) {
        return error->status;
    }
    opd_status status = outline_ensemble(pipeline, members, &pool, &outline)
                            ? settle(&outline, settings, zone, interface, error)
                            : FAIL_NO_MEMORY(error);
    pool_fini(&pool);
    return status;
}
