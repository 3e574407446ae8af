/* explain: a plan's steps, and the cause of each conversion. */
#include "client/opctl/commands/commands.h"

#include "client/opctl/io/inputs.h"
#include "client/opctl/output/dot.h"
#include "client/opctl/output/model_info.h"
#include "client/opctl/output/steps.h"
#include "client/opctl/output/table.h"
#include "client/opctl/util/report.h"

static void print_steps(const json_t *steps)
{
    struct table table = TABLE(">STEP", "OPERATORS", "PLUGIN", "KERNEL", "DEVICE", ">THREADS",
                               "FORMATS", "DTYPE", "OUTPUT", "NODE", "NOTE");

    FOR_EACH_JSON (step, index, steps) {
        const json_t *output = step_tensor(step, "outputs");

        TABLE_ROW(&table, arena_text("%zu", index + 1), step_operators(step),
                  field_text(step, "plugin"), field_text(step, "kernel"), step_device(steps, step),
                  field_text(step, "threads"), step_formats(step), step_dtype(steps, step),
                  output ? field_shape(output, "shape") : "", step_node(step),
                  field_is_true(step, "conversion") ? "" : field_text(step, "reason"));
    }
    table_print(&table);
}

static void print_conversion(const json_t *step, size_t index)
{
    const json_t *tensor = step_tensor(step, "inputs");
    const json_t *cause = json_object_get(step, "forced_by");
    const char *node = field_text(cause, "node");
    const char *forcing_op = field_text(cause, "op");

    say_gap();
    say("Step %zu converts \"%s\": %s", index + 1, field_text(tensor, "name"), step_formats(step));
    say("  tensor     %s %s, strides %s, %s bytes", field_text(tensor, "dtype"),
        field_shape(tensor, "shape"), field_shape(tensor, "strides"), field_text(step, "bytes"));
    if (forcing_op[0] != '\0') {
        say("  forced by  %s%s", forcing_op, node[0] != '\0' ? arena_text(" \"%s\"", node) : "");
    }
    if (json_is_string(json_object_get(step, "reason"))) {
        say("  because    %s", field_text(step, "reason"));
    }
}

static void print_plan(const json_t *plan)
{
    const json_t *steps = json_object_get(plan, "steps");
    int64_t conversions = field_int(plan, "conversions");

    print_steps(steps);
    FOR_EACH_JSON (step, index, steps) {
        if (field_is_true(step, "conversion")) {
            print_conversion(step, index);
        }
    }
    say_gap();
    say("%s, %s%s, an arena of %s.", count_text((int64_t)json_array_size(steps), "step"),
        count_text(conversions, "conversion"),
        conversions ? arena_text(" of %s", bytes_text(field_int(plan, "conversion_bytes"))) : "",
        bytes_text(field_int(plan, "arena_bytes")));
    if (field_int(plan, "device_arena_bytes") > 0) {
        say("On %s, an arena of %s.", field_text(plan, "device"),
            bytes_text(field_int(plan, "device_arena_bytes")));
    }
    if (field_int(plan, "runs") > 1) {
        say("The request takes %s; this is the first.", count_text(field_int(plan, "runs"), "run"));
    }
    if (json_is_false(json_object_get(plan, "complete"))) {
        size_t first = 0;

        FOR_EACH_JSON (step, index, steps) {
            first += !field_is_true(step, "later");
        }
        say("What follows step %zu depends on the data. These steps are those of a trial run.",
            first);
    }
}

void command_explain(struct cli *cli)
{
    struct opctl_inputs inputs = inputs_for_model(cli, MISSING_HAS_NO_DATA);
    json_auto_t *plan = daemon_ask(cli, inputs_request(&inputs, cli, "explain"));

    if (!option_is_set(cli->options, OPTION_DOT)) {
        inputs_print(&inputs);
        print_plan(plan);
    } else if (report_is_json()) {
        json_object_set_new(plan, "dot", json_from_text(plan_as_dot(cli->subject, plan)));
    } else {
        (void)fputs(plan_as_dot(cli->subject, plan), stdout);
    }
    report_json(plan);
}
