/* Commands read replies as JSON, the form in which --json prints them. */
#ifndef OPCTL_UTIL_JSON_H
#define OPCTL_UTIL_JSON_H

#include <jansson.h>
#include <opd/client.h>

#define JSON_STYLE (JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15))

/* Declares `item` and `index` for the loop. An absent array is empty. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names to declare */
#define FOR_EACH_JSON(item, index, array)                                                          \
    for (json_t * item, *item##_array = (json_t *)(array); item##_array; item##_array = NULL)      \
        for (size_t index = 0; (item = json_array_get(item##_array, index)); index++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Bytes are left out, numbers that JSON lacks are null, and bad UTF-8 is escaped. */
json_t *json_from_item(const opd_item *item);
json_t *json_from_reply(opd_reply *reply); /* which it frees */
json_t *json_from_text(const char *text);
json_t *json_from_error(opd_status status, const char *message);
json_t *json_from_double(double value);
json_t *json_from_ints(int count, const int64_t *values);

/* For people: a list is joined by commas, and what is absent is empty. */
const char *json_text(const json_t *value);

/* The value under a key, which may be absent. */
const char *field_text(const json_t *object, const char *key);
const char *field_shape(const json_t *object, const char *key); /* "[N,3,224,224]" */
int64_t field_int(const json_t *object, const char *key);
double field_double(const json_t *object, const char *key);
bool field_is_true(const json_t *object, const char *key);

/* Adds to the integer under a key, which starts at 0. */
void field_add(json_t *object, const char *key, int64_t amount);

#endif
