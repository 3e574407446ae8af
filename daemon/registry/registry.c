#include "daemon/registry/registry.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/base/memory.h"
#include "daemon/registry/tables.h"

#define APPEND(type, head, item)                                                                   \
    do {                                                                                           \
        struct type **end = &(head);                                                               \
        while (*end) {                                                                             \
            end = &(*end)->next;                                                                   \
        }                                                                                          \
        *end = (item);                                                                             \
    } while (0)

void registry_init(struct registry *registry, const opd_host *host)
{
    *registry = (struct registry){.host = host};
}

void registry_fini(struct registry *registry)
{
    if (registry->device) {
        registry->device->driver->close(registry->host);
    }
    for (struct plugin *plugin = registry->plugins; plugin; plugin = plugin->next) {
        if (plugin->initialised && plugin->table.fini) {
            plugin->table.fini(registry->host);
        }
        if (plugin->handle) {
            (void)dlclose(plugin->handle);
        }
    }
    map_fini(&registry->by_name);
    pool_fini(&registry->pool);
}

const struct plugin *registry_plugin(const struct registry *registry, const char *name)
{
    const struct plugin *plugin = registry->plugins;

    while (plugin && strcmp(plugin->table.name, name) != 0) {
        plugin = plugin->next;
    }
    return plugin;
}

const struct family *registry_family(const struct registry *registry, const char *domain,
                                     const char *name)
{
    struct family *family = map_find(&registry->by_name, name, strlen(name));

    while (family && strcmp(family->domain, plain_domain(domain)) != 0) {
        family = family->same_name;
    }
    return family;
}

const struct declaration *registry_find(const struct registry *registry, const char *domain,
                                        const char *name, int32_t opset)
{
    const struct family *family = registry_family(registry, domain, name);
    const struct declaration *found = family ? family->declarations : NULL;

    while (found && (opset < found->table.first_opset || opset > found->table.last_opset)) {
        found = found->next;
    }
    return found;
}

opd_status registry_check_opset(int64_t opset, opd_error *error)
{
    enum {
        NEWEST_KNOWN = 29
    };

    if (opset <= NEWEST_KNOWN) {
        return OPD_OK;
    }
    return OPD_FAIL(error, OPD_UNSUPPORTED,
                    "opset %lld may give ONNX's operators other meanings; the newest that opd "
                    "knows is %d",
                    (long long)opset, NEWEST_KNOWN);
}

static struct family *need_family(struct registry *registry, const char *domain, const char *name)
{
    struct family *family = (struct family *)registry_family(registry, domain, name);

    if (family) {
        return family;
    }
    family = pool_allocate(&registry->pool, 1, sizeof *family);
    if (!family) {
        return NULL;
    }
    family->domain = domain;
    family->name = name;
    family->same_name = map_find(&registry->by_name, name, strlen(name));
    if (!map_put(&registry->by_name, name, strlen(name), family)) {
        return NULL;
    }
    APPEND(family, registry->families, family);
    return family;
}

static bool overlap(const opd_operator *a, const opd_operator *b)
{
    return a->first_opset <= b->last_opset && b->first_opset <= a->last_opset &&
           strcmp(a->name, b->name) == 0 && strcmp(a->domain, b->domain) == 0;
}

static const struct declaration *find_duplicate(const struct registry *registry,
                                                const struct tables *tables, size_t index)
{
    const opd_operator *table = &tables->declarations[index].table;
    const struct family *family = registry_family(registry, table->domain, table->name);

    for (const struct declaration *other = family ? family->declarations : NULL; other;
         other = other->next) {
        if (overlap(&other->table, table)) {
            return other;
        }
    }
    for (size_t i = 0; i < index; i++) {
        if (overlap(&tables->declarations[i].table, table)) {
            return &tables->declarations[i];
        }
    }
    return NULL;
}

static opd_status check_conflicts(const struct registry *registry, const struct plugin *plugin,
                                  const struct tables *tables, opd_error *error)
{
    const struct plugin *same_name = registry_plugin(registry, plugin->table.name);

    if (same_name && same_name->initialised) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "a plugin named %s is loaded already, from %s",
                        plugin->table.name, same_name->path ? same_name->path : "the worker");
    }
    for (size_t i = 0; i < tables->declaration_count; i++) {
        const struct declaration *duplicate = find_duplicate(registry, tables, i);

        if (duplicate) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "plugin %s declares the operator %s, which plugin %s declares already",
                            plugin->table.name, duplicate->table.name,
                            duplicate->plugin->table.name);
        }
    }
    return OPD_OK;
}

static opd_status link_tables(struct registry *registry, const struct tables *tables,
                              opd_error *error)
{
    for (size_t i = 0; i < tables->declaration_count; i++) {
        struct declaration *entry = &tables->declarations[i];
        struct family *family = need_family(registry, entry->table.domain, entry->table.name);

        if (!family) {
            return FAIL_NO_MEMORY(error);
        }
        entry->family = family;
        APPEND(declaration, family->declarations, entry);
    }
    for (size_t i = 0; i < tables->kernel_count; i++) {
        struct kernel *entry = &tables->kernels[i];
        struct family *family = need_family(registry, entry->table.domain, entry->table.op);

        if (!family) {
            return FAIL_NO_MEMORY(error);
        }
        entry->on_device = plugin_has_device(entry->plugin);
        entry->usable = kernel_is_usable(entry, registry->host);
        APPEND(kernel, family->kernels, entry);
    }
    return OPD_OK;
}

/* Lists the plugin, as unavailable if there is a `reason`. */
static opd_status list_plugin(struct registry *registry, struct plugin *plugin, const char *reason,
                              opd_error *error)
{
    APPEND(plugin, registry->plugins, plugin);
    if (!reason) {
        return OPD_OK;
    }
    log_write(registry->quiet ? OPD_LOG_DEBUG : OPD_LOG_WARNING, "plugin %s is unavailable: %s",
              plugin->path ? plugin->path : plugin->table.name, reason);
    plugin->reason = pool_string(&registry->pool, reason);
    return plugin->reason ? OPD_OK : FAIL_NO_MEMORY(error);
}

/* Marks a device's plugin as unavailable, with the reason, until that device is opened. */
static opd_status leave_device_closed(struct registry *registry, struct plugin *plugin,
                                      opd_error *error)
{
    opd_error reason = {.message = "its probe function failed"};

    if (!plugin->driver.probe || !plugin->driver.probe(registry->host, &reason)) {
        opd_error_set(&reason, OPD_UNAVAILABLE, "this worker does not use a %s device",
                      plugin->table.device);
    }
    log_debug("plugin %s is unavailable: %s", plugin->table.name, reason.message);
    plugin->reason = pool_string(&registry->pool, reason.message);
    return plugin->reason ? OPD_OK : FAIL_NO_MEMORY(error);
}

static opd_status add_plugin(struct registry *registry, struct plugin *plugin,
                             const opd_plugin *source, opd_error *error)
{
    opd_error refusal = {.message = "its init function failed"};
    struct tables tables;

    if (tables_read(&tables, plugin, source, &registry->pool, &refusal) ||
        check_conflicts(registry, plugin, &tables, &refusal)) {
        return list_plugin(registry, plugin, refusal.message, error);
    }
    plugin->initialised = !plugin->table.init || !plugin->table.init(registry->host, &refusal);
    if (list_plugin(registry, plugin, plugin->initialised ? NULL : refusal.message, error)) {
        return error->status;
    }
    if (plugin->initialised && plugin_has_device(plugin) &&
        leave_device_closed(registry, plugin, error)) {
        return error->status;
    }
    for (size_t i = 0; i < tables.kernel_count && !digest_is_set(&plugin->build); i++) {
        if (tables.kernels[i].table.flags & OPD_KERNEL_FLAT) {
            digest_add_object(&plugin->build, (const void *)tables.kernels[i].table.run);
        }
    }
    return link_tables(registry, &tables, error);
}

/* Until its table is read, a plugin goes by its file's name. */
static struct plugin *new_plugin(struct registry *registry, const char *name)
{
    struct plugin *plugin = pool_allocate(&registry->pool, 1, sizeof *plugin);

    if (plugin) {
        plugin->table = (opd_plugin){.name = name, .version = "", .device = "cpu"};
    }
    return plugin;
}

opd_status registry_add(struct registry *registry, const opd_plugin *table, opd_error *error)
{
    struct plugin *plugin = new_plugin(registry, "unnamed");

    return plugin ? add_plugin(registry, plugin, table, error) : FAIL_NO_MEMORY(error);
}

opd_status registry_load_file(struct registry *registry, const char *path, opd_error *error)
{
    char real[PATH_MAX];

    /* A real path has a slash, which keeps dlopen from searching anywhere else. */
    bool exists = realpath(path, real);
    const char *problem = exists ? NULL : strerror(errno);
    for (const struct plugin *known = registry->plugins; exists && known; known = known->next) {
        if (known->path && strcmp(known->path, real) == 0) {
            return OPD_OK;
        }
    }
    const char *kept = pool_string(&registry->pool, exists ? real : path);
    struct plugin *plugin = kept ? new_plugin(registry, basename(kept)) : NULL;
    if (!plugin) {
        return FAIL_NO_MEMORY(error);
    }
    plugin->path = kept;
    if (exists && registry->reason_to_skip) {
        problem = registry->reason_to_skip(registry->skip_context, kept);
    }
    if (problem) {
        return list_plugin(registry, plugin, problem, error);
    }

    /* Never unmapped: libraries behind a plugin may keep threads and exit handlers. */
    plugin->handle = dlopen(kept, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!plugin->handle) {
        return list_plugin(registry, plugin, dlerror(), error);
    }
    const opd_plugin *(*entry)(const opd_host *) = dlsym(plugin->handle, "opd_plugin_entry");
    if (!entry) {
        return list_plugin(registry, plugin, "it does not export opd_plugin_entry", error);
    }
    return add_plugin(registry, plugin, entry(registry->host), error);
}

static int is_plugin_file(const struct dirent *entry)
{
    const char *suffix = strrchr(entry->d_name, '.');

    return entry->d_name[0] != '.' && suffix && strcmp(suffix, ".so") == 0;
}

/* The standard operators come first, so that a plugin which declares one again is the one refused.
 */
static int load_order(const struct dirent **a, const struct dirent **b)
{
    int a_later = strcmp((*a)->d_name, "reference.so") != 0;
    int b_later = strcmp((*b)->d_name, "reference.so") != 0;

    return a_later != b_later ? a_later - b_later : strcmp((*a)->d_name, (*b)->d_name);
}

opd_status registry_load_folder(struct registry *registry, const char *folder, opd_error *error)
{
    struct dirent **entries;
    opd_status status = OPD_OK;
    int count = scandir(folder, &entries, is_plugin_file, load_order);

    if (count < 0) {
        return OPD_FAIL(error, OPD_NOT_FOUND, "cannot read the plugin folder %s: %s", folder,
                        strerror(errno));
    }
    for (int i = 0; i < count; i++) {
        char path[PATH_MAX + NAME_MAX + 2];

        (void)snprintf(path, sizeof path, "%s/%s", folder, entries[i]->d_name);
        status = status ? status : registry_load_file(registry, path, error);
        free(entries[i]);
    }
    free(entries);
    return status;
}
