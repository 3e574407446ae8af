#include "plugins/simd/core/kernel.h"

opd_status packing_new(opd_call *call, int64_t floats, opd_error *error)
{
    size_t bytes = (size_t)floats * sizeof(float);

    call->packing = call->host->allocate(call->host, bytes);
    if (!call->packing) {
        return OPD_FAIL(error, OPD_OVERLOADED, "no memory for %zu bytes of weights", bytes);
    }
    memset(call->packing, 0, bytes);
    return OPD_OK;
}

opd_status binding_new(opd_call *call, const void *binding, size_t size, opd_error *error)
{
    call->binding = call->host->allocate(call->host, size);
    if (!call->binding) {
        return OPD_FAIL(error, OPD_OVERLOADED, "no memory for a binding of %zu bytes", size);
    }
    memcpy(call->binding, binding, size);
    return OPD_OK;
}
