/* Words of the form [NAME=]VALUE, shared out among a request's inputs or outputs. */
#ifndef OPCTL_UTIL_ASSIGN_H
#define OPCTL_UTIL_ASSIGN_H

#include "client/opctl/util/options.h"

struct assignment {
    const char **named;   /* for each name, its last value or NULL */
    struct words unnamed; /* in their order */
};

/* `noun` is what the names belong to. A name that is none of them is a failure. */
struct assignment assign(const struct words *words, const struct words *names, const char *noun);

/* The value for name `index`: its own, or else the last that has no name, or NULL. */
const char *assigned(const struct assignment *assignment, size_t index);

const char *words_text(const struct words *words);

#endif
