/* Declares the standard ONNX operators, each with a plain kernel that takes any strides. These
 * kernels are what tuned ones are checked against, and what runs when no other will. */
#include <opd/plugin.h>

/* One table for each family, in the file of that name. */
extern const opd_table activation_table;
extern const opd_table arithmetic_table;
extern const opd_table attention_table;
extern const opd_table depth_to_space_table;
extern const opd_table cast_table;
extern const opd_table convolution_table;
extern const opd_table crop_and_resize_table;
extern const opd_table cumulative_table;
extern const opd_table deformable_table;
extern const opd_table einsum_table;
extern const opd_table elimination_table;
extern const opd_table fourier_table;
extern const opd_table gather_table;
extern const opd_table generate_table;
extern const opd_table grid_sample_table;
extern const opd_table logic_table;
extern const opd_table mask_table;
extern const opd_table gemm_table;
extern const opd_table normalization_table;
extern const opd_table pad_table;
extern const opd_table pool_table;
extern const opd_table quantize_table;
extern const opd_table top_k_table;
extern const opd_table random_table;
extern const opd_table rearrange_table;
extern const opd_table recurrent_table;
extern const opd_table reduce_table;
extern const opd_table repeat_table;
extern const opd_table reshape_table;
extern const opd_table resize_table;
extern const opd_table roi_align_table;
extern const opd_table roi_pool_table;
extern const opd_table rotary_table;
extern const opd_table scatter_table;
extern const opd_table shuffle_table;
extern const opd_table slice_table;
extern const opd_table softmax_table;
extern const opd_table nms_table;
extern const opd_table unique_table;
extern const opd_table unpool_table;
extern const opd_table unary_table;

/* clang-format off */
static const opd_table *const tables[] = {
    &activation_table,
    &arithmetic_table,
    &attention_table,
    &depth_to_space_table,
    &cast_table,
    &convolution_table,
    &crop_and_resize_table,
    &cumulative_table,
    &deformable_table,
    &einsum_table,
    &elimination_table,
    &fourier_table,
    &gather_table,
    &generate_table,
    &grid_sample_table,
    &logic_table,
    &mask_table,
    &gemm_table,
    &normalization_table,
    &pad_table,
    &pool_table,
    &quantize_table,
    &top_k_table,
    &random_table,
    &rearrange_table,
    &recurrent_table,
    &reduce_table,
    &repeat_table,
    &reshape_table,
    &resize_table,
    &roi_align_table,
    &roi_pool_table,
    &rotary_table,
    &scatter_table,
    &shuffle_table,
    &slice_table,
    &softmax_table,
    &nms_table,
    &unique_table,
    &unpool_table,
    &unary_table,
    NULL,
};
/* clang-format on */

static const opd_plugin plugin = {
    .size = sizeof plugin,
    .abi_version = OPD_ABI_VERSION,
    .name = "reference",
    .version = PACKAGE_VERSION,
    .tables = tables,
    .kernel_flags = OPD_KERNEL_REENTRANT,
};

const opd_plugin *opd_plugin_entry(const opd_host *host)
{
    (void)host;
    return &plugin;
}
