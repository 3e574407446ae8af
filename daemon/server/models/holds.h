/* Which models `unload` keeps out although their files are there. */
#ifndef SERVER_MODELS_HOLDS_H
#define SERVER_MODELS_HOLDS_H

#include <stdbool.h>
#include <stdint.h>

/* Zeroed holds are empty and ready. */
struct holds {
    struct hold *first;
};

void holds_fini(struct holds *holds);

/* Version 0 stands for every version, those to come too. False if out of memory. */
bool holds_set(struct holds *holds, const char *name, int64_t version, bool held);
bool holds_has(const struct holds *holds, const char *name, int64_t version);

/* Visits what was held and has not been let in again as a whole. */
void holds_each(const struct holds *holds,
                void (*visit)(void *context, const char *name, int64_t version), void *context);

#endif
