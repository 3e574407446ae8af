/* What the host keeps of a plugin, its operators and its kernels. These are whole copies of the
 * plugin's structs, so nobody else looks at a `size`. */
#ifndef REGISTRY_PLUGIN_H
#define REGISTRY_PLUGIN_H

#include <opd/plugin.h>
#include <string.h>

#include "daemon/registry/digest.h"

struct plugin {
    opd_plugin table;   /* name, version and device are never NULL */
    opd_driver driver;  /* what table.driver points to, if it is set */
    const char *path;   /* NULL if it came from no file */
    const char *reason; /* why it is unavailable, or NULL */
    void *handle;
    struct digest build; /* set if it has a kernel with flat packings */
    bool initialised;
    struct plugin *next;
};

struct kernel {
    opd_kernel table; /* the domain is never NULL */
    const struct plugin *plugin;
    bool usable; /* its plugin is available, and it runs on this CPU */
    bool on_device;
    struct kernel *next;
};

struct declaration {
    opd_operator table; /* the domain is never NULL, and last_opset never 0 */
    const struct plugin *plugin;
    const struct family *family;
    struct declaration *next;
};

/* All that shares an operator's name. Lists are in the order of loading. */
struct family {
    const char *domain;
    const char *name;
    struct declaration *declarations;
    struct kernel *kernels;
    struct family *next;
    struct family *same_name; /* the same name in another domain */
};

/* NULL and "ai.onnx" are other names for the domain "". */
static inline const char *plain_domain(const char *domain)
{
    return !domain || strcmp(domain, "ai.onnx") == 0 ? "" : domain;
}

static inline bool plugin_has_device(const struct plugin *plugin)
{
    return strcmp(plugin->table.device, "cpu") != 0;
}

static inline bool kernel_is_usable(const struct kernel *kernel, const opd_host *host)
{
    return !kernel->plugin->reason && (kernel->table.cpu_features & ~host->cpu_features) == 0;
}

#endif
