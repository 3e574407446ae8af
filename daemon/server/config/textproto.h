/* Reads Protocol Buffers' text format into a tree, without a schema. */
#ifndef SERVER_CONFIG_TEXTPROTO_H
#define SERVER_CONFIG_TEXTPROTO_H

#include <opd/types.h>

#include "daemon/base/pool.h"

enum textproto_kind {
    TEXTPROTO_WORD, /* a number, a truth value or an enumerator, as it is written */
    TEXTPROTO_STRING,
    TEXTPROTO_MESSAGE,
};

/* One value of a field. Each item of a list is one, as if the field had been repeated. */
struct textproto_field {
    const char *name;
    int line;
    enum textproto_kind kind;
    const char *text; /* with a string's escapes resolved; empty for a message */
    const struct textproto_field *fields; /* of a message, in the file's order */
    const struct textproto_field *next;
};

/* The fields live in `pool`. A fault's message starts with "PATH:LINE: ". */
opd_status textproto_read(const char *path, struct pool *pool,
                          const struct textproto_field **fields, opd_error *error);

/* The first of this name from `field` on, or NULL. */
const struct textproto_field *textproto_find(const struct textproto_field *field, const char *name);

/* NOLINTBEGIN(bugprone-macro-parentheses): `field` is being declared */
#define FOR_EACH_FIELD(field, fields, name)                                                        \
    for (const struct textproto_field *field = textproto_find(fields, name); field;                \
         (field) = textproto_find((field)->next, name))
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
