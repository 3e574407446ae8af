#include "client/opctl/report.h"

#include "client/opctl/json.h"
#include "client/opctl/scratch.h"
#include "proto/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    EXIT_USAGE = 2,
};

static bool as_json;

static void *json_allocate(size_t size)
{
    return must_have(malloc(size));
}

void report_init(bool json)
{
    as_json = json;
    json_set_alloc_funcs(json_allocate, free);
}

bool report_is_json(void)
{
    return as_json;
}

void report_fini(void)
{
    if (fflush(stdout) != 0 || ferror(stdout)) {
        as_json = false;
        fail(OPD_UNAVAILABLE, "cannot write the output: %s", strerror(errno));
    }
}

const char *escaped(const char *text)
{
    size_t size = strlen(text);
    char *safe = scratch_array(size + 1, sizeof "xNN");

    text_escape(safe, (size + 1) * sizeof "xNN", text, size);
    return safe;
}

const char *bytes_text(int64_t bytes)
{
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB"};
    double amount = (double)bytes / 1024;
    size_t unit = 0;

    if (bytes < 1024) {
        return scratch_text("%" PRId64 " B", bytes);
    }
    for (; amount >= 1024 && unit + 1 < COUNT_OF(units); unit++) {
        amount /= 1024;
    }
    return scratch_text("%.1f %s", amount, units[unit]);
}

const char *time_text(double microseconds)
{
    return scratch_text("%.3f ms", microseconds / 1000);
}

const char *count_text(int64_t count, const char *noun)
{
    return scratch_text("%" PRId64 " %s%s", count, noun, count == 1 ? "" : "s");
}

void say(const char *format, ...)
{
    va_list arguments;

    if (as_json) {
        return;
    }
    va_start(arguments, format);
    (void)puts(escaped(scratch_vtext(format, arguments)));
    va_end(arguments);
}

void say_gap(void)
{
    say("%s", "");
}

void report_json(const json_t *result)
{
    if (as_json) {
        (void)json_dumpf(result, stdout, JSON_STYLE);
        (void)putchar('\n');
    }
}

json_t *report_new(void)
{
    return json_pack("{s:i, s:b}", "v", 1, "ok", true);
}

/* _exit(), since nothing is left to release. */
__attribute__((noreturn)) static void leave(int code)
{
    (void)fflush(stdout);
    _exit(code);
}

__attribute__((noreturn)) static void finish(json_t *result, int code, opd_status status,
                                             const char *message)
{
    if (as_json) {
        json_object_set_new(result, "ok", json_false());
        json_object_set_new(result, "error",
                            json_pack("{s:s, s:o}", "code", opd_status_name(status), "message",
                                      json_from_text(message)));
        report_json(result);
        leave(code);
    }
    (void)fflush(stdout);
    if (code == EXIT_USAGE) {
        (void)fprintf(stderr, "opctl: %s\n", escaped(message));
    } else {
        (void)fprintf(stderr, "opctl: %s: %s\n", opd_status_name(status), escaped(message));
    }
    leave(code);
}

void fail(opd_status status, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    const char *message = scratch_vtext(format, arguments);
    va_end(arguments);
    finish(report_new(), EXIT_FAILURE, status, message);
}

void fail_with_report(json_t *result, opd_status status, const char *message)
{
    finish(result, EXIT_FAILURE, status, message);
}

void fail_usage(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    const char *message = scratch_vtext(format, arguments);
    va_end(arguments);
    finish(report_new(), EXIT_USAGE, OPD_INVALID_ARGUMENT, message);
}

void fail_out_of_memory(void)
{
    if (as_json) {
        (void)puts("{\"v\": 1, \"ok\": false, "
                   "\"error\": {\"code\": \"too_large\", \"message\": \"out of memory\"}}");
    } else {
        (void)fputs("opctl: too_large: out of memory\n", stderr);
    }
    leave(EXIT_FAILURE);
}

void fail_unless_ok(opd_status status, const opd_error *error, const char *subject)
{
    if (status != OPD_OK) {
        fail(status, "%s", scratch_join(subject ? subject : "", ": ", error->message));
    }
}
