#include "daemon/link/quarantine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"

const char *quarantine_reason(const char *const *items, size_t count, const char *path)
{
    size_t length = strlen(path);

    for (size_t i = 0; i < count; i++) {
        if (strncmp(items[i], path, length) == 0 && strrchr(items[i], '=') == items[i] + length) {
            return items[i] + length + 1;
        }
    }
    return NULL;
}

bool quarantine_add(struct quarantine *quarantine, const char *path, const char *outcome)
{
    char *item;

    if (quarantine_reason((const char *const *)quarantine->items, quarantine->count, path)) {
        return true;
    }
    if (quarantine->count == QUARANTINE_MAX ||
        asprintf(&item, "%s=while a worker loaded the plugin, %s", path, outcome) < 0) {
        return false;
    }
    log_error("plugin %s is left out until the next reload: %s", path, item + strlen(path) + 1);
    quarantine->items[quarantine->count++] = item;
    return true;
}

void quarantine_clear(struct quarantine *quarantine)
{
    while (quarantine->count > 0) {
        free(quarantine->items[--quarantine->count]);
    }
}
