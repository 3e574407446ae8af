/* Channels-last float32 kernels for every CPU that XNNPACK supports. Convolutions and fully
 * connected layers are XNNPACK's. The cheap operators between them are written here, because
 * XNNPACK's clamp every result, and so lose NaN. */
#include "plugins/xnnpack/plugin.h"

#include "plugins/xnnpack/library.h"

static const opd_table *const tables[] = {
    &convolution_table, &gemm_table, &pointwise_table, &pool_table, NULL,
};

static opd_status init(const opd_host *host, opd_error *error)
{
    return library_init(host, error);
}

static const opd_plugin plugin = {
    .size = sizeof plugin,
    .abi_version = OPD_ABI_VERSION,
    .name = "xnnpack",
    .version = PACKAGE_VERSION,
    .tables = tables,
    .init = init,
};

const opd_plugin *opd_plugin_entry(const opd_host *host)
{
    (void)host;
    return &plugin;
}
