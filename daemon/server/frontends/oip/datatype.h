/* The protocol's names for the types of elements. */
#ifndef SERVER_FRONTENDS_OIP_DATATYPE_H
#define SERVER_FRONTENDS_OIP_DATATYPE_H

#include <opd/types.h>

/* "FP32". For an unknown name, OPD_DTYPE_NONE. */
const char *datatype_name(opd_dtype dtype);
opd_dtype datatype_from_name(const char *name);

/* The protocol has 16-bit floats as raw bytes only, never element by element. */
static inline bool datatype_has_elements(opd_dtype dtype)
{
    return dtype != OPD_FLOAT16 && dtype != OPD_BFLOAT16;
}

/* For the integer types and BOOL. */
bool datatype_holds(opd_dtype dtype, int64_t value);

#endif
