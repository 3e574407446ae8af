/* All that opctl prints goes through here: as lines that are safe on a terminal, or as one JSON
 * document. A failure ends the program, in either form. */
#ifndef OPCTL_UTIL_REPORT_H
#define OPCTL_UTIL_REPORT_H

#include <jansson.h>
#include <opd/types.h>

void report_init(bool json);
bool report_is_json(void);

/* Fails if some output could not be written. */
void report_fini(void);

const char *bytes_text(int64_t bytes);
const char *time_text(double microseconds);
const char *count_text(int64_t count, const char *noun); /* "1 step", "2 steps" */

/* Lines of text, which --json silences. */
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
void say_gap(void);

/* The result of the command, which only --json prints. */
void report_json(const json_t *result);

/* The envelope of a result that is no reply of the daemon. */
json_t *report_new(void);

__attribute__((noreturn, format(printf, 2, 3))) void fail(opd_status status, const char *format,
                                                          ...);
__attribute__((noreturn, format(printf, 1, 2))) void fail_usage(const char *format, ...);

/* With --json, the failure's document also has the keys of `result`. */
__attribute__((noreturn)) void fail_with_report(json_t *result, opd_status status,
                                                const char *message);

/* Fails with the error's message, after `subject` unless that is NULL. */
void fail_unless_ok(opd_status status, const opd_error *error, const char *subject);

#endif
