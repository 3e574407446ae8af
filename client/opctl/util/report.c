#include "client/opctl/util/report.h"

#include "client/opctl/util/arena.h"
#include "client/opctl/util/json.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    EXIT_USAGE = 2,
};

static bool as_json;

void report_init(bool json)
{
    as_json = json;
    arena_init(json);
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

const char *bytes_text(int64_t bytes)
{
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB"};
    double amount = (double)bytes / 1024;
    size_t unit = 0;

    if (bytes < 1024) {
        return arena_text("%" PRId64 " B", bytes);
    }
    for (; amount >= 1024 && unit + 1 < COUNT_OF(units); unit++) {
        amount /= 1024;
    }
    return arena_text("%.1f %s", amount, units[unit]);
}

const char *time_text(double microseconds)
{
    return arena_text("%.3f ms", microseconds / 1000);
}

const char *count_text(int64_t count, const char *noun)
{
    return arena_text("%" PRId64 " %s%s", count, noun, count == 1 ? "" : "s");
}

void say(const char *format, ...)
{
    va_list arguments;

    if (as_json) {
        return;
    }
    va_start(arguments, format);
    (void)puts(escaped(arena_vtext(format, arguments)));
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
__attribute__((noreturn)) static void finish(json_t *result, int code, opd_status status,
                                             const char *message)
{
    json_object_set_new(result, "ok", json_false());
    json_object_set_new(result, "error", json_from_error(status, message));
    report_json(result);
    (void)fflush(stdout);
    if (!as_json && code == EXIT_USAGE) {
        (void)fprintf(stderr, "opctl: %s\n", escaped(message));
    } else if (!as_json) {
        (void)fprintf(stderr, "opctl: %s: %s\n", opd_status_name(status), escaped(message));
    }
    _exit(code);
}

void fail(opd_status status, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    const char *message = arena_vtext(format, arguments);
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
    const char *message = arena_vtext(format, arguments);
    va_end(arguments);
    finish(report_new(), EXIT_USAGE, OPD_INVALID_ARGUMENT, message);
}

void fail_unless_ok(opd_status status, const opd_error *error, const char *subject)
{
    if (status != OPD_OK) {
        fail(status, "%s", arena_join(subject ? subject : "", ": ", error->message));
    }
}
