/* What the daemon says of itself and its models: list-models, describe and status. */
#include "client/opctl/commands.h"

#include "client/opctl/report.h"
#include "client/opctl/table.h"

void print_model_states(const json_t *models)
{
    struct table table = TABLE("MODEL", ">VERSION", "STATE", "ERROR");
    json_t *model;
    size_t index;

    json_array_foreach (models, index, model) {
        TABLE_ROW(&table, field_text(model, "name"), field_text(model, "version"),
                  field_text(model, "state"), field_text(model, "error"));
    }
    table_print(&table);
}

void command_list_models(struct session *session)
{
    json_auto_t *reply = session_ask(session, opd_request_new("list_models"));
    const json_t *models = json_object_get(reply, "models");

    print_model_states(models);
    if (json_array_size(models) == 0) {
        say("There are no models. opd serves NAME.onnx and NAME/VERSION/model.onnx from the folder "
            "given by --models.");
    }
    report_json(reply);
}

static void add_ports(struct table *table, const char *role, const json_t *ports)
{
    json_t *port;
    size_t index;

    json_array_foreach (ports, index, port) {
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

        text = scratch_join(text, "x", json_integer_value(side) ? json_text(side) : "any");
    }
    return text;
}

static void print_settings(const json_t *description)
{
    json_t *port;
    size_t index;

    json_array_foreach (json_object_get(description, "inputs"), index, port) {
        const json_t *steps = json_object_get(port, "preprocess");

        if (json_is_object(steps)) {
            say("Input %s takes images: %s to %s (%s%s), size %s, %s %s.", field_text(port, "name"),
                field_text(steps, "fit"), sides_text(steps, "resize"),
                field_text(steps, "interpolation"),
                field_is_true(steps, "antialias") ? ", antialiased" : "", sides_text(steps, "size"),
                field_text(steps, "color"), field_text(steps, "layout"));
        }
    }
    json_array_foreach (json_object_get(description, "outputs"), index, port) {
        const char *text = field_text(port, "postprocess");
        int64_t labels = field_int(port, "label_count");

        text = labels ? scratch_join(text, " and ", count_text(labels, "label")) : text;
        if (text[0]) {
            say("Output %s has %s.", field_text(port, "name"), text);
        }
    }
}

void print_interface(const json_t *description)
{
    struct table table = TABLE("ROLE", "NAME", "DTYPE", "SHAPE", "PREFERS", "ACCEPTS");

    add_ports(&table, "input", json_object_get(description, "inputs"));
    add_ports(&table, "output", json_object_get(description, "outputs"));
    table_print(&table);
    say_gap();
    print_settings(description);
    if (!field_is_true(description, "batchable")) {
        say("Requests are not batched: %s", field_text(description, "why_not"));
    } else if (field_is_true(description, "any_batch")) {
        say("Requests are batched, and may have any batch size although the file says 1.");
    } else {
        say("Requests are batched.");
    }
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

void command_describe(struct session *session)
{
    json_auto_t *reply = session_ask(session, session_model_request(session, "describe"));

    if (session->subject) {
        print_interface(reply);
    } else {
        print_daemon(reply);
    }
    report_json(reply);
}

static const char *time_cell(const json_t *counters, const char *key)
{
    return scratch_text("%.3f s", field_double(counters, key) / 1e6);
}

static void print_workers(const json_t *workers)
{
    struct table table = TABLE(">WORKER", ">PID", "DEVICE", "STATE", ">THREADS", ">MODELS", ">JOBS",
                               ">RESTARTS", "FEATURES");
    json_t *worker;
    size_t index;

    json_array_foreach (workers, index, worker) {
        TABLE_ROW(&table, field_text(worker, "id"), field_text(worker, "pid"),
                  field_text(worker, "device"), field_text(worker, "state"),
                  field_text(worker, "threads"), field_text(worker, "models"),
                  field_text(worker, "jobs"), field_text(worker, "restarts"),
                  field_text(worker, "cpu_features"));
    }
    say_gap();
    table_print(&table);
    json_array_foreach (workers, index, worker) {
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
    json_t *model;
    size_t index;

    json_array_foreach (json_object_get(stats, "models"), index, model) {
        add_counters(&table, field_text(model, "name"), model);
    }
    if (field_int(operators, "requests") > 0) {
        add_counters(&table, "(run-op)", operators);
    }
    if (table_has_rows(&table)) {
        say_gap();
    }
    table_print(&table);
}

void command_status(struct session *session)
{
    json_auto_t *result = session_ask(session, opd_request_new("health"));
    json_auto_t *description = session_ask(session, opd_request_new("describe"));
    const char *url = opd_client_url(session->client);

    json_object_set_new(result, "url", json_from_text(url));
    json_object_set(result, "version", json_object_get(description, "version"));
    json_object_update_missing_new(result, session_ask(session, opd_request_new("stats")));

    say("opd %s at %s is %s: %s loading, %s failed.", field_text(result, "version"), url,
        field_is_true(result, "ready") ? "ready" : "not ready",
        count_text(field_int(result, "loading"), "model"), field_text(result, "failed"));
    say("Up for %.0f s, with %s and %s of requests and replies in memory.",
        field_double(result, "uptime_us") / 1e6,
        count_text(field_int(result, "connections"), "connection"),
        bytes_text(field_int(result, "memory_bytes")));
    if (json_is_string(json_object_get(result, "reload_error"))) {
        say("The last reload kept old workers, because %s", field_text(result, "reload_error"));
    }
    print_workers(json_object_get(result, "workers"));
    print_counters(result);
    report_json(result);
}
