#include "daemon/server/frontends/grpc/status.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/util/text.h"

enum {
    TIMEOUT_DIGITS = 8,
};

/* As Triton has them, so a full queue is UNAVAILABLE, which clients retry. */
enum grpc_code status_code(opd_status status)
{
    switch (status) {
    case OPD_OK:
        return CODE_OK;
    case OPD_INVALID_ARGUMENT:
    case OPD_FORMAT_MISMATCH:
        return CODE_INVALID_ARGUMENT;
    case OPD_NOT_FOUND:
        return CODE_NOT_FOUND;
    case OPD_UNSUPPORTED:
        return CODE_UNIMPLEMENTED;
    case OPD_TOO_LARGE:
        return CODE_RESOURCE_EXHAUSTED;
    case OPD_OVERLOADED:
    case OPD_UNAVAILABLE:
        return CODE_UNAVAILABLE;
    case OPD_DEADLINE_EXCEEDED:
        return CODE_DEADLINE_EXCEEDED;
    case OPD_PERMISSION_DENIED:
        return CODE_PERMISSION_DENIED;
    case OPD_CANCELLED:
        return CODE_CANCELLED;
    default:
        return CODE_INTERNAL;
    }
}

/* A header may not end in a space, and a byte that is not UTF-8 would trouble clients. */
char *status_message(const char *text)
{
    size_t size = strlen(text);
    char *message = malloc(3 * size + 1);
    char *to = message;

    if (!message) {
        return NULL;
    }
    for (size_t at = 0, valid_end = 0; at < size; at++) {
        unsigned char next = (unsigned char)text[at];

        if (next >= 0x80 && at >= valid_end) {
            valid_end = at + utf8_character(text + at, size - at);
            next = valid_end > at ? next : '?';
        }
        bool is_plain =
            next == ' ' ? at > 0 && at + 1 < size : next > ' ' && next < 0x7f && next != '%';
        to += is_plain ? snprintf(to, 2, "%c", next) : snprintf(to, 4, "%%%02X", next);
    }
    *to = '\0';
    return message;
}

opd_status timeout_read(const char *text, int64_t *timeout_ns, opd_error *error)
{
    static const char units[] = "numSMH";
    static const int64_t unit_ns[] = {1, 1000, 1000000, 1000000000, 60000000000, 3600000000000};
    static const int64_t longest_ns = INT64_MAX / 4; /* it is added to the clock */
    size_t digits = strspn(text, "0123456789");
    const char *unit = text[digits] && !text[digits + 1] ? strchr(units, text[digits]) : NULL;

    if (digits == 0 || digits > TIMEOUT_DIGITS || !unit) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "grpc-timeout is \"%.100s\"; expected up to 8 digits and one of HMSmun",
                        text);
    }
    int64_t count = strtoll(text, NULL, 10);
    int64_t each_ns = unit_ns[unit - units];
    *timeout_ns = count > longest_ns / each_ns ? longest_ns : count * each_ns;
    return OPD_OK;
}
