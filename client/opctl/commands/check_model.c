/* check-model: whether a model will run, and on which plugins. */
#include "client/opctl/commands/commands.h"

#include "client/opctl/io/checker.h"
#include "client/opctl/output/model_info.h"
#include "client/opctl/output/table.h"
#include "client/opctl/util/report.h"

static json_t *member(json_t *object, const char *key)
{
    if (!json_object_get(object, key)) {
        json_object_set_new(object, key, json_object());
    }
    return json_object_get(object, key);
}

/* {plugin: {operator: steps}} */
static json_t *count_steps(const json_t *plan)
{
    json_t *plugins = json_object();

    FOR_EACH_JSON (step, index, json_object_get(plan, "steps")) {
        field_add(member(plugins, field_text(step, "plugin")), field_text(step, "op"), 1);
    }
    return plugins;
}

static void print_plugins(json_t *plugins)
{
    struct table table = TABLE("PLUGIN", ">STEPS", "OPERATORS");
    const char *plugin;
    json_t *operators;

    json_object_foreach (plugins, plugin, operators) {
        const char *text = "";
        json_int_t steps = 0;
        const char *name;
        json_t *count;

        json_object_foreach (operators, name, count) {
            text = arena_join(text, ", ", arena_text("%s %s", json_text(count), name));
            steps += json_integer_value(count);
        }
        TABLE_ROW(&table, plugin, arena_text("%" JSON_INTEGER_FORMAT, steps), text);
    }
    table_print(&table);
}

static const char *inputs_text(const json_t *plan)
{
    const char *text = "";

    FOR_EACH_JSON (input, index, json_object_get(plan, "inputs")) {
        text = arena_join(
            text, " and ",
            arena_text("%s %s", field_shape(input, "shape"), field_text(input, "format")));
    }
    return text[0] != '\0' ? text : "no input";
}

void command_check_model(struct cli *cli)
{
    const char *file = cli->subject;
    const char *task[] = {"--check-model", file};
    json_auto_t *reply = checker_run(cli->options, (struct words){COUNT_OF(task), task}, NULL);
    const json_t *plan = json_object_get(reply, "explain");

    print_interface(reply);
    if (!json_is_object(plan)) {
        fail(OPD_UNSUPPORTED, "%s loads, but does not run at the default shape: %s", file,
             field_text(reply, "explain_error"));
    }
    json_object_set_new(reply, "plugins", count_steps(plan));
    say_gap();
    print_plugins(json_object_get(reply, "plugins"));
    say_gap();
    say("%s will run. With %s it makes %s, in an arena of %s.", file, inputs_text(plan),
        count_text(field_int(plan, "conversions"), "conversion"),
        bytes_text(field_int(plan, "arena_bytes")));
    if (json_is_false(json_object_get(plan, "complete"))) {
        say("Steps that depend on the data are counted as they ran on zeros.");
    }
    report_json(reply);
}
