#include "client/opctl/output/rates.h"

#include "client/opctl/util/arena.h"
#include "client/opctl/util/json.h"
#include "client/opctl/util/report.h"

#include <math.h>

/* One set of counters at two times. The first may be NULL. */
struct change {
    const json_t *before;
    const json_t *after;
    double seconds;
};

static double growth(struct change change, const char *key)
{
    double before = field_double(change.before, key);
    double after = field_double(change.after, key);

    return after >= before ? after - before : after;
}

/* Null where it has no meaning. */
static json_t *ratio(double amount, double per)
{
    return per > 0 ? json_from_double(amount / per) : json_null();
}

static double number_at(const json_t *row, size_t index)
{
    return json_number_value(json_array_get(row, index));
}

/* For a list of rows that start with their key and end with their count. */
static double row_growth(struct change change, const char *key, const json_t *row)
{
    size_t last = json_array_size(row) - 1;

    FOR_EACH_JSON (earlier, index, json_object_get(change.before, key)) {
        if (number_at(earlier, 0) == number_at(row, 0)) {
            return number_at(row, last) - number_at(earlier, last);
        }
    }
    return number_at(row, last);
}

/* Takes the latencies of a range to be spread evenly over it. */
static json_t *percentile(struct change change, double share)
{
    const json_t *ranges = json_object_get(change.after, "latencies");
    double left = 0;

    FOR_EACH_JSON (range, index, ranges) {
        left += row_growth(change, "latencies", range);
    }
    left *= share;
    FOR_EACH_JSON (range, index, ranges) {
        double count = row_growth(change, "latencies", range);
        double width = fmax(number_at(range, 1) - number_at(range, 0), 0);

        if (count > 0 && left <= count) {
            return json_from_double(number_at(range, 0) + width * left / count);
        }
        left -= count;
    }
    return json_null();
}

static json_t *largest_batch(struct change change)
{
    json_t *largest = NULL;

    FOR_EACH_JSON (row, index, json_object_get(change.after, "batch_sizes")) {
        largest = row_growth(change, "batch_sizes", row) > 0 ? json_array_get(row, 0) : largest;
    }
    return largest ? json_incref(largest) : json_null();
}

static json_t *with_keys(const json_t *source, size_t count, const char *const *keys)
{
    json_t *object = json_object();

    for (size_t i = 0; i < count; i++) {
        if (json_object_get(source, keys[i])) {
            json_object_set(object, keys[i], json_object_get(source, keys[i]));
        }
    }
    return object;
}

static json_t *model_rates(struct change change)
{
    static const char *const kept[] = {"name",     "version", "state", "queued",
                                       "resident", "bytes",   "loads", "evictions"};
    json_t *model = with_keys(change.after, COUNT_OF(kept), kept);

    if (field_int(change.before, "requests") > field_int(change.after, "requests")) {
        change.before = NULL;
    }
    double runs = growth(change, "runs");
    json_object_set_new(model, "requests_per_s", ratio(growth(change, "requests"), change.seconds));
    json_object_set_new(model, "failures_per_s", ratio(growth(change, "failures"), change.seconds));
    json_object_set_new(model, "samples_per_s", ratio(growth(change, "samples"), change.seconds));
    json_object_set_new(model, "mean_batch", ratio(growth(change, "samples"), runs));
    json_object_set_new(model, "largest_batch", largest_batch(change));
    json_object_set_new(model, "mean_run_us", ratio(growth(change, "compute_us"), runs));
    json_object_set_new(model, "p50_us", percentile(change, 0.50));
    json_object_set_new(model, "p90_us", percentile(change, 0.90));
    json_object_set_new(model, "p99_us", percentile(change, 0.99));
    return model;
}

static json_t *worker_rates(struct change change)
{
    static const char *const kept[] = {"id", "pid", "device", "state", "models", "restarts"};
    json_t *worker = with_keys(change.after, COUNT_OF(kept), kept);
    /* A job's time counts when it ends, so a long one can seem to overfill its interval. */
    double busy_s = fmin(growth(change, "compute_us") / 1e6, change.seconds);

    json_object_set_new(worker, "jobs_per_s", ratio(growth(change, "jobs"), change.seconds));
    json_object_set_new(worker, "busy", ratio(busy_s, change.seconds));
    return worker;
}

static bool same_field(const json_t *a, const json_t *b, const char *key)
{
    const json_t *value = json_object_get(a, key);

    return !value || json_equal(value, json_object_get(b, key));
}

/* For a list of models or of workers. */
static json_t *each_rates(struct change stats, const char *key, json_t *(*rates)(struct change))
{
    json_t *list = json_array();

    FOR_EACH_JSON (after, index, json_object_get(stats.after, key)) {
        struct change change = {NULL, after, stats.seconds};

        FOR_EACH_JSON (before, other, json_object_get(stats.before, key)) {
            if (same_field(after, before, "id") && same_field(after, before, "name") &&
                same_field(after, before, "version")) {
                change.before = before;
            }
        }
        json_array_append_new(list, rates(change));
    }
    return list;
}

json_t *rates_between(const json_t *before, const json_t *after)
{
    static const char *const kept[] = {"uptime_us", "connections", "memory_bytes", "model_bytes"};
    bool restarted = field_int(before, "uptime_us") > field_int(after, "uptime_us");
    struct change stats = {restarted ? NULL : before, after, 0};
    json_t *result = report_new();

    stats.seconds = growth(stats, "uptime_us") / 1e6;
    struct change operators = {json_object_get(stats.before, "run_op"),
                               json_object_get(after, "run_op"), stats.seconds};
    json_object_update_new(result, with_keys(after, COUNT_OF(kept), kept));
    json_object_set_new(result, "interval_us",
                        json_integer((json_int_t)growth(stats, "uptime_us")));
    json_object_set_new(result, "workers", each_rates(stats, "workers", worker_rates));
    json_object_set_new(result, "models", each_rates(stats, "models", model_rates));
    json_object_set_new(result, "run_op", model_rates(operators));
    return result;
}
