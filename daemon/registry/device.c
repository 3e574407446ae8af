/* Opens a worker's device, which makes the plugins for it available. */
#include <ctype.h>
#include <stdlib.h>

#include "daemon/base/memory.h"
#include "daemon/registry/registry.h"
#include "proto/util/text.h"

/* For a driver that does not say: a middling card on PCIe 4. */
#define TYPICAL_MEMORY_RATE 500.0
#define TYPICAL_LINK_RATE 20.0
#define TYPICAL_LAUNCH_COST 3000.0

static bool serves(const struct plugin *plugin, const char *name, size_t length)
{
    return strncmp(plugin->table.device, name, length) == 0 && !plugin->table.device[length];
}

static opd_status find_driver(const struct registry *registry, const char *name, size_t length,
                              const struct plugin **found, opd_error *error)
{
    opd_error_set(error, OPD_UNAVAILABLE, "no plugin drives it");
    for (*found = registry->plugins; *found; *found = (*found)->next) {
        if (!(*found)->table.driver || !serves(*found, name, length)) {
            continue;
        }
        if ((*found)->initialised) {
            return OPD_OK;
        }
        opd_error_set(error, OPD_UNAVAILABLE, "plugin %s is unavailable: %s", (*found)->table.name,
                      (*found)->reason);
    }
    return OPD_UNAVAILABLE;
}

static void complete_facts(opd_device_facts *facts)
{
    facts->name[sizeof facts->name - 1] = '\0';
    facts->memory_bytes = facts->memory_bytes ? facts->memory_bytes : PTRDIFF_MAX;
    facts->memory_rate = facts->memory_rate > 0 ? facts->memory_rate : TYPICAL_MEMORY_RATE;
    facts->link_rate = facts->link_rate > 0 ? facts->link_rate : TYPICAL_LINK_RATE;
    facts->launch_cost = facts->launch_cost > 0 ? facts->launch_cost : TYPICAL_LAUNCH_COST;
}

static void make_available(struct registry *registry, const char *name)
{
    for (struct plugin *plugin = registry->plugins; plugin; plugin = plugin->next) {
        if (plugin->initialised && serves(plugin, name, strlen(name))) {
            plugin->reason = NULL;
        }
    }
    for (const struct family *family = registry->families; family; family = family->next) {
        for (struct kernel *kernel = family->kernels; kernel; kernel = kernel->next) {
            kernel->usable = kernel_is_usable(kernel, registry->host);
        }
    }
}

static opd_status open_device(struct registry *registry, opd_host *host, const char *which,
                              opd_error *error)
{
    const char *colon = strrchr(which, ':');
    const struct plugin *plugin;
    char *end = NULL;
    unsigned long index =
        colon && isdigit((unsigned char)colon[1]) ? strtoul(colon + 1, &end, 10) : 0;

    if (!end || *end || index > INT32_MAX) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected NAME:INDEX, such as cuda:0");
    }
    struct device *device = pool_allocate(&registry->pool, 1, sizeof *device);
    if (!device) {
        return FAIL_NO_MEMORY(error);
    }
    if (find_driver(registry, which, (size_t)(colon - which), &plugin, error)) {
        return OPD_UNAVAILABLE;
    }
    *device =
        (struct device){.name = plugin->table.device, .host = host, .driver = &plugin->driver};
    opd_error_set(error, OPD_UNAVAILABLE, "plugin %s gives no reason", plugin->table.name);
    if (device->driver->open(host, (uint32_t)index, &device->facts, error)) {
        return error->status = OPD_UNAVAILABLE;
    }
    complete_facts(&device->facts);
    host->driver = device->driver;
    host->device_index = (uint32_t)index;
    registry->device = device;
    make_available(registry, device->name);
    return OPD_OK;
}

opd_status registry_open_device(struct registry *registry, opd_host *host, const char *which,
                                opd_error *error)
{
    if (open_device(registry, host, which, error)) {
        return error_prefix(error, "cannot open the device %.200s: ", which);
    }
    return OPD_OK;
}
