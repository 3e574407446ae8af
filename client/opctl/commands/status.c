/* The commands that show or change what the daemon serves: list-models, load, unload, describe
 * and status. */
#include "client/opctl/commands/commands.h"

#include "client/opctl/output/model_info.h"
#include "client/opctl/output/table.h"
#include "client/opctl/util/report.h"

void command_list_models(struct cli *cli)
{
    json_auto_t *reply = daemon_ask(cli, opd_request_new("list_models"));
    const json_t *models = json_object_get(reply, "models");

    print_model_states(models);
    if (json_array_size(models) == 0) {
        say("There are no models. opd serves NAME.onnx and NAME/VERSION/model.onnx from the folder "
            "given by --models.");
    }
    report_json(reply);
}

void command_load(struct cli *cli)
{
    json_auto_t *reply = daemon_ask(cli, model_request(cli, "load"));

    print_model_states(json_object_get(reply, "models"));
    report_json(reply);
}

void command_unload(struct cli *cli)
{
    json_auto_t *reply = daemon_ask(cli, model_request(cli, "unload"));
    const json_t *left = json_object_get(reply, "models");

    say("Unloaded, until the next load.%s",
        json_array_size(left) > 0 ? " These versions stay:" : "");
    print_model_states(left);
    report_json(reply);
}

static void print_daemon(const json_t *description)
{
    struct table table = TABLE("LIMIT", ">VALUE");
    const char *key;
    json_t *value;

    say("opd %s", field_text(description, "version"));
    say("Features: %s", field_text(description, "features"));
    say_gap();
    json_object_foreach (json_object_get(description, "limits"), key, value) {
        TABLE_ROW(&table, key, json_text(value));
    }
    table_print(&table);
}

void command_describe(struct cli *cli)
{
    json_auto_t *reply = daemon_ask(cli, model_request(cli, "describe"));

    if (cli->subject) {
        print_interface(reply);
    } else {
        print_daemon(reply);
    }
    report_json(reply);
}

static const char *time_cell(const json_t *counters, const char *key)
{
    return arena_text("%.3f s", field_double(counters, key) / 1e6);
}

static void print_workers(const json_t *workers)
{
    struct table table = TABLE(">WORKER", ">PID", "DEVICE", "STATE", ">THREADS", ">MODELS", ">JOBS",
                               ">RESTARTS", "FEATURES");

    FOR_EACH_JSON (worker, index, workers) {
        TABLE_ROW(&table, field_text(worker, "id"), field_text(worker, "pid"),
                  field_text(worker, "device"), field_text(worker, "state"),
                  field_text(worker, "threads"), field_text(worker, "models"),
                  field_text(worker, "jobs"), field_text(worker, "restarts"),
                  field_text(worker, "cpu_features"));
    }
    say_gap();
    table_print(&table);
    FOR_EACH_JSON (worker, index, workers) {
        if (json_is_string(json_object_get(worker, "error"))) {
            say("Worker %s cannot start: %s", field_text(worker, "id"),
                field_text(worker, "error"));
        }
    }
}

static void add_counters(struct table *table, const char *name, const json_t *counters)
{
    TABLE_ROW(table, name, field_text(counters, "version"), field_text(counters, "state"),
              field_text(counters, "requests"), field_text(counters, "failures"),
              field_text(counters, "queued"), field_text(counters, "samples"),
              field_text(counters, "runs"), time_cell(counters, "compute_us"),
              field_text(counters, "conversions"),
              bytes_text(field_int(counters, "conversion_bytes")));
}

static void print_counters(const json_t *stats)
{
    struct table table = TABLE("MODEL", ">VERSION", "STATE", ">REQUESTS", ">FAILURES", ">QUEUED",
                               ">SAMPLES", ">RUNS", ">COMPUTE", ">CONVERSIONS", ">CONVERTED");
    const json_t *operators = json_object_get(stats, "run_op");

    FOR_EACH_JSON (model, index, json_object_get(stats, "models")) {
        add_counters(&table, field_text(model, "name"), model);
    }
    if (field_int(operators, "requests") > 0) {
        add_counters(&table, "(run-op)", operators);
    }
    table.gap_before = true;
    table_print(&table);
}

void command_status(struct cli *cli)
{
    json_auto_t *result = daemon_ask(cli, opd_request_new("health"));
    json_auto_t *description = daemon_ask(cli, opd_request_new("describe"));
    const char *url = opd_client_url(cli->client);

    json_object_set_new(result, "url", json_from_text(url));
    json_object_set(result, "version", json_object_get(description, "version"));
    json_object_update_missing_new(result, daemon_ask(cli, opd_request_new("stats")));

    say("opd %s at %s is %s: %s loading, %s failed.", field_text(result, "version"), url,
        field_is_true(result, "ready") ? "ready" : "not ready",
        count_text(field_int(result, "loading"), "model"), field_text(result, "failed"));
    say("Up for %.0f s, with %s, %s of models and %s of requests and replies in memory.",
        field_double(result, "uptime_us") / 1e6,
        count_text(field_int(result, "connections"), "connection"),
        bytes_text(field_int(result, "model_bytes")),
        bytes_text(field_int(result, "memory_bytes")));
    if (json_is_string(json_object_get(result, "reload_error"))) {
        say("The last reload kept old workers, because %s", field_text(result, "reload_error"));
    }
    print_workers(json_object_get(result, "workers"));
    print_counters(result);
    report_json(result);
}
