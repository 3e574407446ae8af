/* tune: runs the rounds of tuning, and prints the kernels that changed. */
#include "client/opctl/commands/commands.h"

#include <string.h>
#include <unistd.h>

#include "client/opctl/io/inputs.h"
#include "client/opctl/output/model_info.h"
#include "client/opctl/output/table.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"

enum {
    BAR_WIDTH = 30
};

/* On a terminal only. The number of rounds is 0 until the first has told it. */
static void show_progress(int64_t done, int64_t rounds)
{
    char bar[BAR_WIDTH + 1] = "";

    if (!isatty(STDERR_FILENO)) {
        return;
    }
    memset(bar, '#', rounds > 0 ? (size_t)(BAR_WIDTH * done / rounds) : 0);
    (void)fprintf(stderr, "\rTuning [%-*s] %3d%%%s", BAR_WIDTH, bar,
                  rounds > 0 ? (int)(100 * done / rounds) : 0,
                  done > 0 && done == rounds ? "\n" : "");
}

static void print_choices(const json_t *result)
{
    struct table table =
        TABLE("OPERATOR", "OUTPUT", ">STEPS", "PLANNED", ">TIME", "TUNED", ">TIME", "NODE");
    double planned = 0;
    double tuned = 0;
    int64_t changed = 0;

    FOR_EACH_JSON (step, index, json_object_get(result, "steps")) {
        planned += field_double(step, "planned_us");
        tuned += field_double(step, "tuned_us");
        if (strcmp(field_text(step, "planned"), field_text(step, "tuned")) != 0) {
            changed += field_int(step, "count");
            TABLE_ROW(&table, field_text(step, "op"), field_shape(step, "shape"),
                      field_text(step, "count"), field_text(step, "planned"),
                      time_text(field_double(step, "planned_us")), field_text(step, "tuned"),
                      time_text(field_double(step, "tuned_us")), field_text(step, "node"));
        }
    }
    table_print(&table);
    if (changed > 0) {
        say_gap();
        say("Another kernel is faster for %s: %s in place of %s in all.",
            count_text(changed, "step"), time_text(tuned), time_text(planned));
    } else {
        say("No other kernel is clearly faster than the planned ones, at %s in all.",
            time_text(planned));
    }
    say("The daemon keeps the result in %s.", field_text(result, "file"));
}

void command_tune(struct cli *cli)
{
    struct opctl_inputs inputs = inputs_for_model(cli, MISSING_HAS_NO_DATA);
    json_auto_t *result = NULL;
    int64_t rounds = 0;

    show_progress(0, 0);
    for (int64_t round = 1; round == 1 || round <= rounds; round++) {
        opd_request *request = inputs_request(&inputs, cli, "tune");

        opd_request_add_int(request, "round", round);
        json_decref(result);
        result = daemon_ask(cli, request);
        rounds = field_int(result, "rounds");
        show_progress(round < rounds ? round : rounds, rounds);
    }
    inputs_print(&inputs);
    print_choices(result);
    report_json(result);
}
