#include "client/opctl/output/model_info.h"

#include "client/opctl/output/table.h"
#include "client/opctl/util/report.h"

static const char *residency_text(const json_t *model)
{
    if (!field_is_true(model, "resident")) {
        return "no";
    }
    return field_is_true(model, "pinned") ? "pinned" : "yes";
}

void print_model_states(const json_t *models)
{
    struct table table =
        TABLE("MODEL", ">VERSION", "STATE", "RESIDENT", ">MEMORY", ">LOADS", ">EVICTIONS", "ERROR");

    FOR_EACH_JSON (model, index, models) {
        TABLE_ROW(&table, field_text(model, "name"), field_text(model, "version"),
                  field_text(model, "state"), residency_text(model),
                  bytes_text(field_int(model, "bytes")), field_text(model, "loads"),
                  field_text(model, "evictions"), field_text(model, "error"));
    }
    table_print(&table);
}

static void add_ports(struct table *table, const char *role, const json_t *ports)
{
    FOR_EACH_JSON (port, index, ports) {
        TABLE_ROW(table, role, field_text(port, "name"), field_text(port, "dtype"),
                  field_shape(port, "shape"), field_text(port, "prefers"),
                  field_text(port, "accepts"));
    }
}

static const char *sides_text(const json_t *preprocess, const char *key)
{
    const json_t *pair = json_object_get(preprocess, key);
    const char *text = "";

    for (size_t i = 0; i < 2; i++) {
        const json_t *side = json_array_get(pair, i);

        text = arena_join(text, "x", json_integer_value(side) ? json_text(side) : "any");
    }
    return text;
}

static void print_settings(const json_t *description)
{
    FOR_EACH_JSON (port, index, json_object_get(description, "inputs")) {
        const json_t *steps = json_object_get(port, "preprocess");

        if (json_is_object(steps)) {
            say("Input %s takes images: %s to %s (%s%s), size %s, %s %s.", field_text(port, "name"),
                field_text(steps, "fit"), sides_text(steps, "resize"),
                field_text(steps, "interpolation"),
                field_is_true(steps, "antialias") ? ", antialiased" : "", sides_text(steps, "size"),
                field_text(steps, "color"), field_text(steps, "layout"));
        }
    }
    FOR_EACH_JSON (port, index, json_object_get(description, "outputs")) {
        const char *text = field_text(port, "postprocess");
        int64_t labels = field_int(port, "label_count");

        text = labels ? arena_join(text, " and ", count_text(labels, "label")) : text;
        if (text[0]) {
            say("Output %s has %s.", field_text(port, "name"), text);
        }
    }
}

static void print_task(const json_t *task)
{
    if (!field_text(task, "decoder")[0]) {
        say("Its task is %s.", field_text(task, "type"));
        return;
    }
    const json_t *iou = json_object_get(task, "iou");
    say("Its task is detect, with the decoder %s: min_score %s, iou %s, max_detections %s.",
        field_text(task, "decoder"), field_text(task, "min_score"),
        json_is_number(iou) ? json_text(iou) : "by layout", field_text(task, "max_detections"));
}

static const char *bindings_text(const json_t *bindings)
{
    const char *text = "";
    const char *port;
    json_t *tensor;

    json_object_foreach ((json_t *)bindings, port, tensor) {
        text = arena_join(text, ", ", json_text(tensor));
    }
    return text;
}

static void print_steps(const json_t *steps)
{
    struct table table = TABLE("STEP", "MODEL", ">VERSION", "TAKES", "GIVES");

    FOR_EACH_JSON (step, index, steps) {
        const json_t *inputs = json_object_get(step, "inputs");
        const char *crop = field_text(step, "crop");

        TABLE_ROW(&table, field_text(step, "step"), field_text(step, "model"),
                  field_int(step, "version") ? field_text(step, "version") : "highest",
                  inputs    ? bindings_text(inputs)
                  : crop[0] ? arena_text("the boxes of %s", crop)
                            : "the picture",
                  bindings_text(json_object_get(step, "outputs")));
    }
    table_print(&table);
    say_gap();
}

void print_interface(const json_t *description)
{
    struct table table = TABLE("ROLE", "NAME", "DTYPE", "SHAPE", "PREFERS", "ACCEPTS");

    add_ports(&table, "input", json_object_get(description, "inputs"));
    add_ports(&table, "output", json_object_get(description, "outputs"));
    table_print(&table);
    say_gap();
    if (json_is_array(json_object_get(description, "pipeline"))) {
        print_steps(json_object_get(description, "pipeline"));
    }
    print_settings(description);
    if (json_is_object(json_object_get(description, "task"))) {
        print_task(json_object_get(description, "task"));
    }
    if (!field_is_true(description, "batchable")) {
        say("Requests are not batched: %s", field_text(description, "why_not"));
    } else if (field_is_true(description, "any_batch")) {
        say("Requests are batched, and may have any batch size although the file says 1.");
    } else {
        say("Requests are batched.");
    }
}

json_t *inputs_json(const struct opctl_inputs *inputs)
{
    json_t *list = json_array();

    for (size_t i = 0; i < inputs->names.count; i++) {
        const opd_tensor *tensor = &inputs->items[i].tensor;

        json_array_append_new(list,
                              json_pack("{s:s, s:s, s:o, s:o, s:s}", "name", inputs->names.items[i],
                                        "dtype", opd_dtype_name(tensor->dtype), "shape",
                                        json_from_ints(tensor->rank, tensor->shape), "strides",
                                        json_from_ints(tensor->rank, tensor->strides), "format",
                                        input_format_name(&inputs->items[i])));
    }
    return list;
}

void inputs_print(const struct opctl_inputs *inputs)
{
    json_auto_t *list = inputs_json(inputs);
    struct table table = TABLE("INPUT", "DTYPE", "SHAPE", "STRIDES", "FORMAT", "ASSUMED");

    FOR_EACH_JSON (layout, i, list) {
        TABLE_ROW(&table, inputs->names.items[i], field_text(layout, "dtype"),
                  field_shape(layout, "shape"), field_shape(layout, "strides"),
                  field_text(layout, "format"), inputs->items[i].defaults);
    }
    table_print(&table);
    say_gap();
}
