#include "daemon/server/models/holds.h"

#include <stdlib.h>
#include <string.h>

/* The newest comes first, and overrides those after it. */
struct hold {
    struct hold *next;
    int64_t version;
    bool held;
    char name[];
};

void holds_fini(struct holds *holds)
{
    while (holds->first) {
        struct hold *hold = holds->first;

        holds->first = hold->next;
        free(hold);
    }
}

bool holds_set(struct holds *holds, const char *name, int64_t version, bool held)
{
    size_t size = strlen(name) + 1;
    struct hold *added = malloc(sizeof *added + size);

    if (!added) {
        return false;
    }
    for (struct hold **link = &holds->first; *link;) {
        struct hold *hold = *link;

        if (strcmp(hold->name, name) == 0 && (version == 0 || hold->version == version)) {
            *link = hold->next;
            free(hold);
        } else {
            link = &hold->next;
        }
    }
    if (holds_has(holds, name, version) == held) {
        free(added);
        return true;
    }
    added->next = holds->first;
    added->version = version;
    added->held = held;
    memcpy(added->name, name, size);
    holds->first = added;
    return true;
}

bool holds_has(const struct holds *holds, const char *name, int64_t version)
{
    for (const struct hold *hold = holds->first; hold; hold = hold->next) {
        if ((hold->version == 0 || hold->version == version) && strcmp(hold->name, name) == 0) {
            return hold->held;
        }
    }
    return false;
}

void holds_each(const struct holds *holds,
                void (*visit)(void *context, const char *name, int64_t version), void *context)
{
    for (const struct hold *hold = holds->first; hold; hold = hold->next) {
        if (hold->held) {
            visit(context, hold->name, hold->version);
        }
    }
}
