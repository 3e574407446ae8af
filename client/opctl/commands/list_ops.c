/* list-ops: the plugins, operators and kernels. */
#include "client/opctl/commands/commands.h"

#include "client/opctl/output/table.h"
#include "client/opctl/util/report.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const opd_format formats[] = {
    OPD_CONTIGUOUS, OPD_CHANNELS_LAST, OPD_CHANNELS_LAST_1D, OPD_CHANNELS_LAST_3D, OPD_COLUMN_MAJOR,
};

static const char *operator_name(const json_t *entry)
{
    return arena_join(field_text(entry, "domain"), ".", field_text(entry, "op"));
}

static bool is_named(const json_t *entry, const char *name)
{
    return strcasecmp(field_text(entry, "op"), name) == 0 ||
           strcasecmp(operator_name(entry), name) == 0;
}

static bool has_operator(const json_t *entries, const char *name)
{
    FOR_EACH_JSON (entry, index, entries) {
        if (is_named(entry, name)) {
            return true;
        }
    }
    return false;
}

struct sortable {
    const char *key;
    json_t *entry;
};

static int compare_keys(const void *a, const void *b)
{
    return strcmp(((const struct sortable *)a)->key, ((const struct sortable *)b)->key);
}

/* Sorts a list of the reply, and keeps only the named operators if there are any. */
static void arrange(json_t *reply, const char *list, const struct words *names)
{
    const json_t *entries = json_object_get(reply, list);
    struct sortable *kept = arena_array(json_array_size(entries), sizeof *kept);
    json_t *sorted = json_array();
    size_t count = 0;

    FOR_EACH_JSON (entry, index, entries) {
        bool wanted = names->count == 0;

        for (size_t i = 0; i < names->count; i++) {
            wanted |= is_named(entry, names->items[i]);
        }
        if (wanted) {
            kept[count].key = arena_text("%s %s %020zu", operator_name(entry),
                                         field_text(entry, "plugin"), index);
            kept[count++].entry = entry;
        }
    }
    qsort(kept, count, sizeof *kept, compare_keys);
    for (size_t i = 0; i < count; i++) {
        json_array_append(sorted, kept[i].entry);
    }
    json_object_set_new(reply, list, sorted);
}

static int support_rank(const char *support)
{
    return strcmp(support, "native") == 0 ? 2 : strcmp(support, "strided") == 0;
}

/* A row for each operator and plugin, from sorted kernels. */
static json_t *best_support(const json_t *kernels)
{
    json_t *rows = json_array();
    json_t *row = NULL;

    FOR_EACH_JSON (kernel, index, kernels) {
        if (!row || strcmp(operator_name(row), operator_name(kernel)) != 0 ||
            strcmp(field_text(row, "plugin"), field_text(kernel, "plugin")) != 0) {
            row = json_pack("{s:s, s:s, s:s, s:{}}", "op", field_text(kernel, "op"), "domain",
                            field_text(kernel, "domain"), "plugin", field_text(kernel, "plugin"),
                            "support");
            json_array_append_new(rows, row);
        }
        json_t *best = json_object_get(row, "support");
        for (size_t i = 0; i < COUNT_OF(formats); i++) {
            const char *format = opd_format_name(formats[i]);
            const char *support = field_text(json_object_get(kernel, "support"), format);

            if (support_rank(support) >= support_rank(field_text(best, format))) {
                json_object_set_new(best, format, json_string(support));
            }
        }
    }
    return rows;
}

static void print_support(const json_t *rows)
{
    const char *headings[2 + COUNT_OF(formats)] = {"OPERATOR", "PLUGIN"};

    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        headings[2 + i] = opd_format_name(formats[i]);
    }
    struct table table = table_make(COUNT_OF(headings), headings);
    FOR_EACH_JSON (row, index, rows) {
        TABLE_ROW(&table, operator_name(row), field_text(row, "plugin"));
        for (size_t i = 0; i < COUNT_OF(formats); i++) {
            TABLE_ROW(&table, field_text(json_object_get(row, "support"), headings[2 + i]));
        }
    }
    table_print(&table);
    say_gap();
    say("native: as it lies.  strided: as it lies, on the slow path.  converts: copied first.");
}

static const char *dtypes_text(const json_t *kernel)
{
    const json_t *dtypes = json_object_get(kernel, "dtypes");

    if (field_is_true(kernel, "quantized")) {
        return arena_text("%s, quantised", json_text(dtypes));
    }
    return opd_dtype_size((opd_dtype)(json_array_size(dtypes) + 1)) == 0 ? "all"
                                                                         : json_text(dtypes);
}

static void print_kernels(const json_t *kernels)
{
    struct table table = TABLE("OPERATOR", "PLUGIN", "KERNEL", "DEVICE", "DTYPES", "FUSES");

    FOR_EACH_JSON (kernel, index, kernels) {
        TABLE_ROW(&table, operator_name(kernel), field_text(kernel, "plugin"),
                  field_text(kernel, "kernel"), field_text(kernel, "device"), dtypes_text(kernel),
                  field_text(kernel, "fuses"));
    }
    table_print(&table);
}

static void print_plugins(const json_t *plugins, bool unavailable_only)
{
    struct table table = TABLE("PLUGIN", "VERSION", "DEVICE", "AVAILABLE", "REASON");

    FOR_EACH_JSON (plugin, index, plugins) {
        if (!unavailable_only || !field_is_true(plugin, "available")) {
            TABLE_ROW(&table, field_text(plugin, "name"), field_text(plugin, "version"),
                      field_text(plugin, "device"), field_text(plugin, "available"),
                      field_text(plugin, "reason"));
        }
    }
    table.gap_after = true;
    table_print(&table);
}

static void print_kernelless(const json_t *operators, const json_t *kernels)
{
    json_auto_t *seen = json_object();
    const char *names = "";

    FOR_EACH_JSON (entry, index, kernels) {
        json_object_set_new(seen, operator_name(entry), json_true());
    }
    FOR_EACH_JSON (entry, index, operators) {
        if (!json_object_get(seen, operator_name(entry))) {
            json_object_set_new(seen, operator_name(entry), json_true());
            names = arena_join(names, ", ", operator_name(entry));
        }
    }
    if (names[0] != '\0') {
        say_gap();
        say("Without a kernel, as views, in place or folded at planning: %s", names);
    }
}

void command_list_ops(struct cli *cli)
{
    const struct words *arguments = &cli->options->arguments;
    struct words names = {arguments->count - 1, arguments->items + 1};
    bool matrix = option_is_set(cli->options, OPTION_FORMAT_SUPPORT);
    json_auto_t *reply = daemon_ask(cli, opd_request_new("list_ops"));

    arrange(reply, "operators", &names);
    arrange(reply, "kernels", &names);
    const json_t *operators = json_object_get(reply, "operators");
    const json_t *kernels = json_object_get(reply, "kernels");
    for (size_t i = 0; i < names.count; i++) {
        if (!has_operator(operators, names.items[i]) && !has_operator(kernels, names.items[i])) {
            fail(OPD_NOT_FOUND, "no plugin has the operator \"%s\"; opctl list-ops shows them all",
                 names.items[i]);
        }
    }
    print_plugins(json_object_get(reply, "plugins"), matrix);
    if (matrix) {
        json_object_set_new(reply, "format_support", best_support(kernels));
        print_support(json_object_get(reply, "format_support"));
    } else {
        print_kernels(kernels);
    }
    print_kernelless(operators, kernels);
    report_json(reply);
}
