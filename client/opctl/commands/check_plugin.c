/* check-plugin: prints what opd-check found of a plugin's kernels. */
#include "client/opctl/commands/commands.h"

#include "client/opctl/io/checker.h"
#include "client/opctl/io/plugin_cases.h"
#include "client/opctl/output/table.h"
#include "client/opctl/util/report.h"

#include <string.h>

static const char *operator_text(const json_t *entry)
{
    return arena_join(field_text(entry, "domain"), "::", field_text(entry, "op"));
}

static void print_signatures(const json_t *signatures)
{
    struct table table =
        TABLE("OPERATOR", "KERNEL", ">SIGNATURE", "LAYOUT", "VERDICT", "AGAINST", "FAULT");

    FOR_EACH_JSON (entry, index, signatures) {
        bool failed = field_text(entry, "fault")[0] != '\0';

        TABLE_ROW(&table, operator_text(entry), field_text(entry, "kernel"),
                  field_text(entry, "signature"),
                  arena_text("%s%s", field_text(entry, "layout"),
                             field_is_true(entry, "pitched") ? ", pitched" : ""),
                  field_text(entry, "verdict"), failed ? "" : field_text(entry, "against"),
                  field_text(entry, "fault"));
    }
    table_print(&table);
}

static void print_message(const json_t *entry)
{
    char *rest;

    say_gap();
    say("%s, kernel %s, signature %s: %s", operator_text(entry), field_text(entry, "kernel"),
        field_text(entry, "signature"), field_text(entry, "message"));
    for (char *line = strtok_r(arena_text("%s", field_text(entry, "sample")), "\n", &rest); line;
         line = strtok_r(NULL, "\n", &rest)) {
        say("%s", line);
    }
}

/* A case that nothing ran has checked nothing, unless that is because its kernels had failed. */
static int64_t print_bad_cases(const json_t *cases, bool kernels_failed)
{
    int64_t count = 0;

    FOR_EACH_JSON (entry, index, cases) {
        const char *error = field_text(entry, "error");

        if (error[0] != '\0' || (field_int(entry, "runs") == 0 && !kernels_failed)) {
            say_gap();
            say("case %s: %s", field_text(entry, "name"),
                error[0] != '\0' ? error : "no kernel of the plugin takes it");
            count++;
        }
    }
    return count;
}

void command_check_plugin(struct cli *cli)
{
    const char *folder = option_text(cli->options, OPTION_CASES);
    const char *words[] = {"--check-plugin", cli->subject, "--cases",
                           folder ? plugin_cases_pack(folder) : NULL};
    json_auto_t *reply = checker_run(cli->options, (struct words){folder ? 4 : 2, words}, NULL);
    const json_t *signatures = json_object_get(reply, "signatures");
    json_t *counts = json_pack("{s:i, s:i, s:i}", "passed", 0, "unchecked", 0, "failed", 0);

    json_object_set_new(reply, "counts", counts);
    say("%s %s, for %s: its tables are valid, with %s and %s.", field_text(reply, "name"),
        field_text(reply, "version"), field_text(reply, "device"),
        count_text((int64_t)json_array_size(json_object_get(reply, "operators")), "new operator"),
        count_text((int64_t)json_array_size(signatures), "signature"));
    say_gap();
    print_signatures(signatures);
    FOR_EACH_JSON (entry, index, signatures) {
        field_add(counts, field_text(entry, "verdict"), 1);
        if (field_text(entry, "message")[0] != '\0') {
            print_message(entry);
        }
    }
    field_add(counts, "failed",
              print_bad_cases(json_object_get(reply, "cases"), field_int(counts, "failed") > 0));

    const char *summary =
        arena_text("%s passed, %s unchecked, %s failed", field_text(counts, "passed"),
                   field_text(counts, "unchecked"), field_text(counts, "failed"));
    say_gap();
    if (field_int(counts, "failed") > 0) {
        fail_with_report(reply, OPD_INVALID_ARGUMENT, arena_text("%s: %s", cli->subject, summary));
    }
    say("%s", summary);
    report_json(reply);
}
