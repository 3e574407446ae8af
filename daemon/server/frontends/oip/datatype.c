#include "daemon/server/frontends/oip/datatype.h"

#include <string.h>

#include "daemon/base/size.h"

static const struct datatype {
    const char *name;
    int64_t least;
    int64_t most;
} datatypes[] = {
    [OPD_DTYPE_NONE] = {"INVALID", 0, 0},
    [OPD_FLOAT32] = {"FP32", 0, 0},
    [OPD_FLOAT16] = {"FP16", 0, 0},
    [OPD_BFLOAT16] = {"BF16", 0, 0},
    [OPD_FLOAT64] = {"FP64", 0, 0},
    [OPD_INT8] = {"INT8", INT8_MIN, INT8_MAX},
    [OPD_UINT8] = {"UINT8", 0, UINT8_MAX},
    [OPD_INT16] = {"INT16", INT16_MIN, INT16_MAX},
    [OPD_INT32] = {"INT32", INT32_MIN, INT32_MAX},
    [OPD_INT64] = {"INT64", INT64_MIN, INT64_MAX},
    [OPD_BOOL] = {"BOOL", 0, 1},
    [OPD_UINT16] = {"UINT16", 0, UINT16_MAX},
    [OPD_UINT32] = {"UINT32", 0, UINT32_MAX},
    [OPD_UINT64] = {"UINT64", 0, INT64_MAX}, /* and whatever is larger */
};

const char *datatype_name(opd_dtype dtype)
{
    return datatypes[dtype].name;
}

opd_dtype datatype_from_name(const char *name)
{
    for (size_t dtype = 0; dtype < COUNT_OF(datatypes); dtype++) {
        if (strcmp(datatypes[dtype].name, name) == 0) {
            return (opd_dtype)dtype;
        }
    }
    return OPD_DTYPE_NONE;
}

bool datatype_holds(opd_dtype dtype, int64_t value)
{
    return value >= datatypes[dtype].least && value <= datatypes[dtype].most;
}
