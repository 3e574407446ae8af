/* The plugin files that ended a worker which loaded them. Later workers list them as unavailable
 * and do not open them. */
#ifndef LINK_QUARANTINE_H
#define LINK_QUARANTINE_H

#include <stdbool.h>
#include <stddef.h>

enum {
    QUARANTINE_MAX = 64
};

/* A zeroed quarantine is empty and ready. */
struct quarantine {
    char *items[QUARANTINE_MAX]; /* PATH=REASON, as --skip-plugin takes it */
    size_t count;
};

/* `outcome` is what became of the worker, and holds no '='. False if there is no room. */
bool quarantine_add(struct quarantine *quarantine, const char *path, const char *outcome);
void quarantine_clear(struct quarantine *quarantine);

/* The reason that one of these items gives for the path, or NULL. */
const char *quarantine_reason(const char *const *items, size_t count, const char *path);

#endif
