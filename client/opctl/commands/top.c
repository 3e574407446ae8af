/* opctl top: the daemon's rates, live on a terminal and otherwise as reports. */
#include "client/opctl/commands/commands.h"
#include "client/opctl/output/rates.h"
#include "client/opctl/output/screen.h"
#include "client/opctl/output/table.h"
#include "client/opctl/util/report.h"
#include "client/opctl/util/timing.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum {
    LIVE_TIMEOUT_MS = 2000, /* keys wait meanwhile */
    FIRST_FRAME_US = 250000,
    FIGURE_COLUMNS = 66, /* of a model's row */
    LOAD_COLUMNS = 18,   /* more, where the terminal is wide enough */
    WIDE_COLUMNS = 100,
    SHORTEST_NAME = 8,
};

struct top {
    struct cli *cli;
    double interval_us;
    int64_t count;   /* of reports; 0 for no end */
    json_t *stats;   /* the last that came */
    json_t *rates;   /* up to then */
    opd_error fault; /* why the last try brought none */
};

static const char *number_cell(const json_t *object, const char *key)
{
    double value = field_double(object, key);

    if (!json_is_number(json_object_get(object, key))) {
        return "-";
    }
    return arena_text("%.*f", value > 0 && value < 99.95, value);
}

static const char *duration_cell(const json_t *object, const char *key)
{
    double ms = field_double(object, key) / 1000;

    if (!json_is_number(json_object_get(object, key))) {
        return "-";
    }
    return arena_text("%.*f", (ms < 9.995) + (ms < 99.95), ms);
}

/* The name gives way so that the figures fit. */
static const char *name_cell(const json_t *model, int columns)
{
    const char *state = field_text(model, "state");
    const char *name = field_text(model, "name");

    if (!json_object_get(model, "name")) {
        return "(run-op)";
    }
    bool ready = strcmp(state, "ready") == 0;
    int figures = FIGURE_COLUMNS + (columns >= WIDE_COLUMNS ? LOAD_COLUMNS : 0);
    const char *suffix =
        arena_text("/%s%s%s", field_text(model, "version"), ready ? "" : " ", ready ? "" : state);
    int room = columns - figures - (int)strlen(suffix);
    int kept = (room > SHORTEST_NAME ? room : SHORTEST_NAME) - 1;

    if ((int)strlen(name) - 1 <= kept) {
        return arena_text("%s%s", name, suffix);
    }
    while ((name[kept] & 0xc0) == 0x80) {
        kept--;
    }
    return arena_text("%.*s~%s", kept, name, suffix);
}

static const char *memory_cell(const json_t *model)
{
    if (field_is_true(model, "resident")) {
        return arena_text("%.0f", field_double(model, "bytes") / (1 << 20));
    }
    return json_object_get(model, "resident") && strcmp(field_text(model, "state"), "ready") == 0
               ? "idle"
               : "-";
}

static void add_model(struct table *table, const json_t *model, int columns)
{
    const char *largest = field_text(model, "largest_batch");
    bool wide = columns >= WIDE_COLUMNS;

    TABLE_ROW(table, name_cell(model, columns), number_cell(model, "requests_per_s"),
              number_cell(model, "failures_per_s"), field_text(model, "queued"),
              largest[0] ? arena_text("%s/%s", number_cell(model, "mean_batch"), largest) : "-",
              duration_cell(model, "mean_run_us"), duration_cell(model, "p50_us"),
              duration_cell(model, "p90_us"), duration_cell(model, "p99_us"), memory_cell(model),
              wide ? field_text(model, "loads") : "", wide ? field_text(model, "evictions") : "");
}

struct ranked {
    const json_t *model;
    double activity;
    size_t place;
};

static int busiest_first(const void *left, const void *right)
{
    const struct ranked *a = left;
    const struct ranked *b = right;

    if (a->activity != b->activity) {
        return a->activity > b->activity ? -1 : 1;
    }
    return a->place < b->place ? -1 : 1;
}

/* `rows` includes the headings. */
static void print_models(const json_t *rates, int rows, int columns)
{
    const json_t *models = json_object_get(rates, "models");
    size_t total = json_array_size(models);
    struct ranked *ranked = arena_array(total + 1, sizeof *ranked);
    struct table table = TABLE("MODEL", ">REQ/S", ">FAIL/S", ">QUEUED", ">BATCH", ">RUN", ">P50",
                               ">P90", ">P99", ">MIB", ">LOADS", ">EVICTIONS");

    for (size_t i = 0; i <= total; i++) {
        const json_t *model =
            i < total ? json_array_get(models, i) : json_object_get(rates, "run_op");

        ranked[i] = (struct ranked){
            model, field_double(model, "requests_per_s") + field_double(model, "queued"), i};
    }
    total += ranked[total].activity > 0;
    qsort(ranked, total, sizeof *ranked, busiest_first);
    size_t shown = (int64_t)total < rows ? total : rows > 2 ? (size_t)rows - 2 : 0;
    for (size_t i = 0; i < shown; i++) {
        add_model(&table, ranked[i].model, columns);
    }
    table_print(&table);
    if (shown < total || total == 0) {
        say("%s", total ? arena_text("and %zu more", total - shown) : "No models.");
    }
}

/* Returns the rows that it took. */
static int print_workers(const json_t *workers, int rows)
{
    struct table table =
        TABLE(">WORKER", ">PID", "DEVICE", "STATE", ">MODELS", ">JOBS/S", ">BUSY", ">RESTARTS");
    int total = (int)json_array_size(workers);
    int shown = total < rows ? total : rows > 2 ? rows - 2 : 0;

    for (int i = 0; i < shown; i++) {
        const json_t *worker = json_array_get(workers, (size_t)i);

        TABLE_ROW(&table, field_text(worker, "id"), field_text(worker, "pid"),
                  field_text(worker, "device"), field_text(worker, "state"),
                  field_text(worker, "models"), number_cell(worker, "jobs_per_s"),
                  arena_text("%.0f%%", 100 * field_double(worker, "busy")),
                  field_text(worker, "restarts"));
    }
    table_print(&table);
    if (shown < total) {
        say("and %d more workers", total - shown);
    }
    return (shown > 0) + shown + (shown < total);
}

static void print_rates(const json_t *rates, int rows, int columns)
{
    int64_t up_s = field_int(rates, "uptime_us") / 1000000;

    say("opd at %s is %s", field_text(rates, "url"),
        field_is_true(rates, "ready") ? "ready" : "not ready");
    say("Up %" PRId64 ":%02d:%02d, %s, %s in use; the last %.1f s, times in ms", up_s / 3600,
        (int)(up_s / 60 % 60), (int)(up_s % 60),
        count_text(field_int(rates, "connections"), "connection"),
        bytes_text(field_int(rates, "memory_bytes")), field_double(rates, "interval_us") / 1e6);
    say_gap();
    rows -= 4; /* those, and the gap below */
    rows -= print_workers(json_object_get(rates, "workers"), rows / 2);
    say_gap();
    print_models(rates, rows, columns);
}

static void sample(struct top *top)
{
    json_auto_t *health = daemon_try(top->cli, "health", &top->fault);
    json_t *stats = health ? daemon_try(top->cli, "stats", &top->fault) : NULL;

    if (!stats) {
        return;
    }
    json_decref(top->rates);
    top->rates = rates_between(top->stats, stats);
    json_object_set_new(top->rates, "url", json_from_text(opd_client_url(top->cli->client)));
    json_object_set(top->rates, "ready", json_object_get(health, "ready"));
    json_decref(top->stats);
    top->stats = stats;
}

static void draw(const struct top *top)
{
    struct screen_size size = screen_clear();

    if (top->fault.status != OPD_OK) {
        say("%s", top->fault.message);
        say("Trying again; q quits.");
    } else if (top->rates) {
        /* A line that ends on the last row would scroll. */
        print_rates(top->rates, size.rows - 1, size.columns);
    }
}

static void show_live(struct top *top)
{
    double due_us = now_us() + FIRST_FRAME_US;
    const struct arena_block *mark = arena_mark();
    int64_t frames = 0;

    opd_client_set_timeout(top->cli->client, LIVE_TIMEOUT_MS);
    screen_open();
    for (enum screen_event event; (event = screen_wait(due_us)) != SCREEN_QUIT;) {
        if (event == SCREEN_TIME_IS_UP) {
            if (top->count > 0 && frames++ == top->count) {
                break;
            }
            sample(top);
            due_us = now_us() + top->interval_us;
        }
        draw(top);
        arena_release(mark);
    }
    screen_close();
}

static void show_reports(struct top *top)
{
    const struct arena_block *mark = arena_mark();

    for (int64_t done = 0; top->count == 0 || done < top->count; done++) {
        (void)screen_wait(now_us() + top->interval_us);
        sample(top);
        fail_unless_ok(top->fault.status, &top->fault, NULL);
        if (done > 0) {
            say_gap();
        }
        print_rates(top->rates, INT_MAX, INT_MAX);
        report_json(top->rates);
        report_fini();
        arena_release(mark);
    }
}

void command_top(struct cli *cli)
{
    bool live = !report_is_json() && screen_is_usable();
    double seconds = option_seconds(cli->options, OPTION_INTERVAL, 1, 0.01, 86400);
    struct top top = {
        .cli = cli,
        .interval_us = seconds * 1e6,
        .count = option_int(cli->options, OPTION_REPORTS, live ? 0 : 1, 0, INT64_MAX),
    };
    top.stats = daemon_ask(cli, opd_request_new("stats"));
    (live ? show_live : show_reports)(&top);
    json_decref(top.stats);
    json_decref(top.rates);
}
