/* The plugins that a worker has loaded, and their operators and kernels by name.
 *
 * A registry is filled on one thread, and only read after that. */
#ifndef REGISTRY_REGISTRY_H
#define REGISTRY_REGISTRY_H

#include "daemon/base/map.h"
#include "daemon/base/pool.h"
#include "daemon/registry/plugin.h"

/* The one that a worker has opened. */
struct device {
    const char *name; /* as requests say it, such as "cuda" */
    const opd_host *host;
    const opd_driver *driver;
    opd_device_facts facts; /* no rate is 0 */
};

struct registry {
    const opd_host *host;
    const struct device *device; /* NULL in a CPU worker */
    struct plugin *plugins;
    struct family *families;
    struct map by_name;
    struct pool pool;

    bool quiet; /* plugins that are unavailable have been warned of, by an earlier try */

    /* If the owner sets it, it is asked before a file is opened, and may give a reason not to. */
    const char *(*reason_to_skip)(const void *context, const char *path);
    const void *skip_context;
};

void registry_init(struct registry *registry, const opd_host *host);
void registry_fini(struct registry *registry);

/* A plugin that cannot be used is listed with the reason, and is no failure of these calls. */
opd_status registry_load_folder(struct registry *registry, const char *folder, opd_error *error);
opd_status registry_load_file(struct registry *registry, const char *path, opd_error *error);
opd_status registry_add(struct registry *registry, const opd_plugin *table, opd_error *error);

/* Once all plugins are loaded, opens a device given as NAME:INDEX, which makes its plugins
 * available. `host` is the registry's own. */
opd_status registry_open_device(struct registry *registry, opd_host *host, const char *which,
                                opd_error *error);

/* NULL if there is none. "ai.onnx" is another name for the domain "". */
const struct plugin *registry_plugin(const struct registry *registry, const char *name);
const struct family *registry_family(const struct registry *registry, const char *domain,
                                     const char *name);
const struct declaration *registry_find(const struct registry *registry, const char *domain,
                                        const char *name, int32_t opset);

/* Refuses an opset of ONNX's own domain that is newer than the operators here were written for. */
opd_status registry_check_opset(int64_t opset, opd_error *error);

/* The operand that stands for input or output `index`. */
static inline const opd_operand *signature_input(const opd_signature *signature, size_t index)
{
    return &signature->inputs[index < signature->input_count ? index : signature->input_count - 1];
}

static inline const opd_operand *signature_output(const opd_signature *signature, size_t index)
{
    size_t last = signature->output_count - 1;

    return &signature->outputs[index < last ? index : last];
}

/* The operand that stands for a signature: the data comes first, and the weights after it. */
static inline const opd_operand *leading_operand(const opd_signature *signature)
{
    return signature->input_count ? signature->inputs : signature->outputs;
}

/* A strided operand has no layout. */
static inline const char *operand_layout_name(const opd_operand *operand)
{
    static const char *const names[] = {"contiguous", "channels_last", "column_major", "shared",
                                        "explicit"};

    return names[operand->layout];
}

#endif
