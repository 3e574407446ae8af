#include "daemon/worker/tasks/ports.h"

#include "daemon/base/memory.h"
#include "daemon/worker/tasks/postprocess.h"
#include "daemon/worker/tasks/preprocess.h"
#include "daemon/worker/tasks/task_setup.h"
#include "proto/messages/task_request.h"
#include "proto/util/text.h"

/* The inputs or the outputs of a model. */
struct side {
    const char *kind;
    struct port *ports;
    size_t count;
    int least_rank; /* of a port that a section without a name can mean */
    opd_status (*apply)(struct model *model, size_t index, const msgpack_object *section,
                        opd_error *error);
    const msgpack_object **sections; /* by port, once they are applied */
};

static opd_status add_preprocess(struct model *model, size_t index, const msgpack_object *section,
                                 opd_error *error)
{
    struct preprocess *preprocess = pool_allocate(&model->graph.pool, 1, sizeof *preprocess);
    struct port *port = &model->interface.inputs[index];

    if (!preprocess) {
        return FAIL_NO_MEMORY(error);
    }
    *preprocess = preprocess_defaults;
    if (!preprocess_unpack(preprocess, section)) {
        return OPD_FAIL(error, OPD_INTERNAL, "the section is malformed");
    }
    port->preprocess = preprocess;
    return preprocess_resolve(preprocess, port, error);
}

static opd_status find_port(const struct side *side, const msgpack_object *name, size_t *index,
                            opd_error *error)
{
    size_t matches = 0;

    for (size_t i = 0; i < side->count; i++) {
        const struct port *port = &side->ports[i];

        if (name ? unpack_equals(name, port->name)
                 : side->count == 1 || port->rank >= side->least_rank) {
            *index = i;
            matches++;
        }
    }
    if (matches == 1) {
        return OPD_OK;
    }
    if (name) {
        opd_error_set(error, OPD_INVALID_ARGUMENT, "the model has no %s %s", side->kind,
                      object_text(name).text);
    } else {
        opd_error_set(error, OPD_INVALID_ARGUMENT, "say which %s is meant, as in [%s NAME]",
                      side->kind, side->kind);
    }
    error_append(error, "; its %ss are:", side->kind);
    return ports_append_names(error, side->ports, side->count);
}

static opd_status apply_section(struct model *model, const struct side *side,
                                const msgpack_object *section, opd_error *error)
{
    size_t index = 0;
    bool is_triton = false;

    if (find_port(side, unpack_find(section, "name"), &index, error)) {
        return error->status;
    }
    if (unpack_bool(unpack_find(section, "triton"), &is_triton) && is_triton) {
        return postprocess_add_triton(model, index, section, error);
    }
    if (side->sections[index]) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "an earlier section is also for %s \"%s\"",
                        side->kind, side->ports[index].name);
    }
    side->sections[index] = section;
    if (side->apply(model, index, section, error)) {
        return error_prefix(error, "%s \"%s\": ", side->kind, side->ports[index].name);
    }
    return OPD_OK;
}

static opd_status prefix_place(const msgpack_object *section, opd_error *error)
{
    const msgpack_object *where = unpack_find(section, "where");

    return where && where->type == MSGPACK_OBJECT_STR
               ? error_prefix(error, "%.*s: ", (int)where->via.str.size, where->via.str.ptr)
               : error->status;
}

static opd_status apply_sections(struct model *model, struct side *side,
                                 const msgpack_object *sections, opd_error *error)
{
    const msgpack_object *section;

    side->sections = pool_allocate(&model->graph.pool, side->count, sizeof *side->sections);
    if (!side->sections) {
        return FAIL_NO_MEMORY(error);
    }
    for (uint32_t i = 0; (section = unpack_item(sections, i)); i++) {
        if (apply_section(model, side, section, error)) {
            return prefix_place(section, error);
        }
    }
    return OPD_OK;
}

opd_status ports_apply(struct model *model, void *settings, opd_error *error)
{
    struct interface *interface = &model->interface;
    struct side inputs = {"input", interface->inputs, interface->input_count,
                          3,       add_preprocess,    NULL};
    struct side outputs = {"output",  interface->outputs, interface->output_count,
                           PORT_FREE, postprocess_add,    NULL};

    const msgpack_object *input_sections = unpack_find(settings, "inputs");
    /* A lone [input] may leave open what the model's task supplies, so its fault counts later. */
    bool incomplete = apply_sections(model, &inputs, input_sections, error);
    opd_error fault = incomplete ? *error : (opd_error){0};

    if ((incomplete && (!inputs.sections || unpack_item(input_sections, 1))) ||
        apply_sections(model, &outputs, unpack_find(settings, "outputs"), error)) {
        return error->status;
    }
    size_t picture = task_find_input(interface);
    const msgpack_object *section = picture == SIZE_MAX ? NULL : inputs.sections[picture];
    opd_status status = task_setup(model, settings, section, error);
    if (incomplete && !(section && interface->task_preprocess)) {
        *error = fault;
        return error->status;
    }
    if (status) {
        return prefix_place(unpack_item(unpack_find(settings, "tasks"), 0), error);
    }
    /* Without [task], a complete [input] is all that `infer` goes by. */
    if (interface->task_preprocess &&
        (!section || incomplete || unpack_item(unpack_find(settings, "tasks"), 0))) {
        interface->inputs[picture].preprocess = interface->task_preprocess;
    }
    return OPD_OK;
}

void ports_finish(struct model *model)
{
    struct interface *interface = &model->interface;

    /* The operators may treat a picture's rows as independent, but they are no samples. */
    for (size_t i = 0; i < interface->input_count; i++) {
        const struct preprocess *preprocess = interface->inputs[i].preprocess;

        if (preprocess && layout_axis(preprocess->layout, 'n') < 0 &&
            (interface->batchable || interface->any_batch) && input_has_samples(interface, i)) {
            interface->batchable = false;
            interface->any_batch = false;
            interface->why_not = "it takes a picture without a batch axis";
        }
    }
}
