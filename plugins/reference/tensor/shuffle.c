/* A channel shuffle as one copy, so that it can keep any layout. */
#include "plugins/common/shuffle.h"

#include "plugins/reference/core/iterate.h"
#include "plugins/reference/core/operator.h"

/* Leaves the groups on axis 1, and puts the channels of a group on a new last axis. */
static opd_tensor split_channels(const opd_tensor *tensor, int64_t groups, bool interleaved)
{
    opd_tensor split = *tensor;
    int64_t members = tensor->shape[1] / groups;

    split.shape[1] = groups;
    split.strides[1] = tensor->strides[1] * (interleaved ? 1 : members);
    split.shape[split.rank] = members;
    split.strides[split.rank++] = tensor->strides[1] * (interleaved ? groups : 1);
    return split;
}

static opd_status run_shuffle(const opd_call *call, opd_error *error)
{
    int64_t groups = (int64_t)call->region->tag;
    opd_tensor from = split_channels(call->inputs[0], groups, false);
    opd_tensor to = split_channels(call->outputs[0], groups, true);

    (void)error;
    /* One group at a time: groups are few, and would make short rows in a channels-last output. */
    from.shape[1] = to.shape[1] = 1;
    for (int64_t group = 0; group < groups; group++) {
        from.data = tensor_at(call->inputs[0], group * from.strides[1]);
        to.data = tensor_at(call->outputs[0], group * to.strides[1]);
        tensor_copy(call->host, &to, &from);
    }
    return OPD_OK;
}

static opd_status supports_shuffle(const opd_call *call, opd_estimate *estimate, opd_error *error)
{
    (void)error;
    return estimate_plain(call, 0, estimate);
}

static const opd_kernel kernels[] = {
    {
        .size = sizeof(opd_kernel),
        .name = "channel_shuffle",
        .op = "Reshape",
        .fuses = SHUFFLE_FUSES,
        THREADED,
        SIGNATURES(strided_any),
        .claim = shuffle_claim,
        .supports = supports_shuffle,
        .run = run_shuffle,
    },
};

const opd_table shuffle_table = {.size = sizeof(opd_table), KERNELS(kernels)};
