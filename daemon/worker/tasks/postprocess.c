#include "daemon/worker/tasks/postprocess.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "proto/messages/preprocess.h"
#include "proto/messages/request_check.h"
#include "proto/util/text.h"

enum {
    OPSET = 13
};

static const struct step_kind {
    const char *name;
    const char *op;
    size_t attribute_count; /* of axis and keepdims */
} kinds[] = {
    {"softmax", "Softmax", 1},
    {"sigmoid", "Sigmoid", 0},
    {"argmax", "ArgMax", 2},
};

/* A model that takes its pictures with the channels last gives its classes so too. */
static int64_t default_axis(const struct interface *interface, const struct port *output)
{
    bool last = output->rank == 1;

    for (size_t i = 0; i < interface->input_count; i++) {
        const struct preprocess *preprocess = interface->inputs[i].preprocess;

        last |= preprocess && (preprocess->layout == AXES_NHWC || preprocess->layout == AXES_HWC);
    }
    return last ? -1 : 1;
}

static opd_status append_node(struct model *model, size_t index, const struct step_kind *kind,
                              int64_t axis, opd_error *error)
{
    const struct declaration *declaration =
        registry_find(model->engine->registry, "", kind->op, OPSET);
    struct graph *graph = &model->graph;

    if (!declaration) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "no plugin declares %s", kind->op);
    }
    int64_t *numbers = pool_copy(&graph->pool, (int64_t[]){axis, 0}, 2, sizeof *numbers);
    opd_attribute *attributes = pool_allocate(&graph->pool, 2, sizeof *attributes);
    const opd_attribute **list = pool_allocate(&graph->pool, 2, sizeof *list);
    struct value *result = graph_add_value(graph, model->interface.outputs[index].name);
    struct node *node = graph_add_node(graph, declaration, OPSET, "postprocess", 1, 1);
    if (!numbers || !attributes || !list || !result || !node) {
        return FAIL_NO_MEMORY(error);
    }
    attributes[0] = (opd_attribute){"axis", OPD_ATTRIBUTE_INT, 1, {.ints = &numbers[0]}};
    attributes[1] = (opd_attribute){"keepdims", OPD_ATTRIBUTE_INT, 1, {.ints = &numbers[1]}};
    list[0] = &attributes[0];
    list[1] = &attributes[1];
    node->base.attributes = list;
    node->base.attribute_count = kind->attribute_count;
    node->inputs[0] = &graph->outputs[index]->base;
    node_set_output(node, 0, result);
    graph->outputs[index] = result;
    return node_check(node, error) ? error->status : graph_link(graph, error);
}

static void describe_argmax(struct port *port, int64_t axis)
{
    port->dtype = OPD_INT64;
    if (port->rank == PORT_FREE) {
        return;
    }
    port->rank--;
    for (int64_t i = axis; i < port->rank; i++) {
        port->shape[i] = port->shape[i + 1];
        port->axis_names[i] = port->axis_names[i + 1];
    }
}

opd_status port_keep_labels(struct pool *pool, struct port *port, const msgpack_object *section,
                            opd_error *error)
{
    msgpack_zone *zone = msgpack_zone_new(MSGPACK_ZONE_CHUNK_SIZE);
    bool kept = zone && port_unpack_labels(port, unpack_find(section, "labels"), zone);
    int64_t spare = 0;

    if (kept && port->label_count > 0) {
        port->labels = pool_copy(pool, port->labels, port->label_count, sizeof *port->labels);
        kept = port->labels != NULL;
    }
    for (size_t i = 0; kept && i < port->label_count; i++) {
        if (port->labels[i]) {
            port->labels[i] = pool_string(pool, port->labels[i]);
            kept = port->labels[i] != NULL;
        }
    }
    msgpack_zone_free(zone);
    (void)unpack_int(unpack_find(section, "spare_labels"), &spare);
    port->spare_labels = size_min((size_t)spare, port->label_count);
    port->label_count -= port->spare_labels;
    return kept ? OPD_OK : FAIL_NO_MEMORY(error);
}

static bool labels_fit(const struct port *port, int64_t classes)
{
    return classes >= (int64_t)port->label_count &&
           classes <= (int64_t)(port->label_count + port->spare_labels);
}

/* Where the settings do not tell the classes' axis, it is the one that needs the fewest. */
static void take_spare_labels(struct port *port, const int64_t *axis)
{
    size_t needed = SIZE_MAX;

    for (int i = 0; i < port->rank; i++) {
        if ((!axis || i == *axis) && labels_fit(port, port->shape[i])) {
            needed = size_min(needed, (size_t)port->shape[i] - port->label_count);
        }
    }
    if (needed != SIZE_MAX) {
        port->label_count += needed;
        port->spare_labels -= needed;
    }
}

opd_status postprocess_add_triton(struct model *model, size_t index, const msgpack_object *section,
                                  opd_error *error)
{
    struct port *port = &model->interface.outputs[index];

    if (port->label_count > 0) {
        return OPD_OK;
    }
    port->any_classes = true;
    opd_status status = port_keep_labels(&model->graph.pool, port, section, error);
    take_spare_labels(port, NULL);
    return status;
}

opd_status port_check_labels(const struct port *port, int64_t classes, opd_error *error)
{
    size_t blank = 0;

    if (port->label_count == 0 || port->any_classes || classes == PORT_FREE ||
        labels_fit(port, classes)) {
        return OPD_OK;
    }
    for (size_t i = 0; i < port->label_count; i++) {
        blank += !port->labels[i];
    }
    opd_error_set(error, OPD_INVALID_ARGUMENT,
                  "it has %" PRId64 " classes, but its labels file has %zu lines", classes,
                  port->label_count);
    if (blank > 0) {
        error_append(error, ", of which %zu %s blank", blank, blank == 1 ? "is" : "are");
    }
    error_append(error, "; each line names one class, from class 0 on");
    return OPD_INVALID_ARGUMENT;
}

static bool holds_scores(const struct port *port)
{
    return port->dtype != OPD_INT64 && port->dtype != OPD_INT32 && port->dtype != OPD_UINT64 &&
           port->dtype != OPD_UINT32 && shape_has_classes(port->rank, port->shape);
}

opd_status postprocess_add(struct model *model, size_t index, const msgpack_object *section,
                           opd_error *error)
{
    struct port *port = &model->interface.outputs[index];
    const struct step_kind *kind = NULL;
    int64_t axis = holds_scores(port) ? 1 : default_axis(&model->interface, port);
    bool has_axis = unpack_int(unpack_find(section, "axis"), &axis);

    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        kind = unpack_equals(unpack_find(section, "postprocess"), kinds[i].name) ? &kinds[i] : kind;
    }
    if (port_keep_labels(&model->graph.pool, port, section, error)) {
        return error->status;
    }
    /* A detector's labels name numbers that its outputs hold, and no axis of them. */
    has_axis |= (kind && kind->attribute_count > 0) || holds_scores(port);
    if (has_axis && port->rank != PORT_FREE) {
        if (axis < -port->rank || axis >= port->rank) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "axis is %" PRId64 ", but the output has %d axes", axis, port->rank);
        }
        axis += axis < 0 ? port->rank : 0;
        if (port_check_labels(port, port->shape[axis], error)) {
            return error->status;
        }
    }
    take_spare_labels(port, has_axis ? &axis : NULL);
    if (!kind) {
        return OPD_OK;
    }
    port->postprocess = kind->name;
    if (strcmp(kind->op, "ArgMax") == 0) {
        describe_argmax(port, axis);
    }
    return append_node(model, index, kind, axis, error);
}
