/* The wire's names of statuses, dtypes and formats. */
#include <opd/tensor.h>

#include <string.h>

static const char *const status_names[] = {
#define X(constant, name) name,
    OPD_STATUS_LIST(X)
#undef X
};

static const char *const format_names[] = {
    [OPD_FORMAT_NONE] = "preserve",
    [OPD_FORMAT_ANY] = "any",
    [OPD_CONTIGUOUS] = "contiguous",
    [OPD_COLUMN_MAJOR] = "column_major",
    [OPD_CHANNELS_LAST_1D] = "channels_last_1d",
    [OPD_CHANNELS_LAST] = "channels_last",
    [OPD_CHANNELS_LAST_3D] = "channels_last_3d",
};

enum {
    STATUS_COUNT = sizeof status_names / sizeof *status_names,
    FORMAT_COUNT = sizeof format_names / sizeof *format_names,
};

static int find(const char *const *names, int count, const char *name, int unknown)
{
    for (int i = 0; name && i < count; i++) {
        if (strcmp(names[i], name) == 0) {
            return i;
        }
    }
    return unknown;
}

const char *opd_status_name(opd_status status)
{
    return status_names[(unsigned)status < STATUS_COUNT ? status : OPD_INTERNAL];
}

const char *opd_format_name(opd_format format)
{
    return (unsigned)format < FORMAT_COUNT ? format_names[format] : "unknown";
}

opd_status opd_status_from_name(const char *name)
{
    return (opd_status)find(status_names, STATUS_COUNT, name, OPD_INTERNAL);
}

opd_format opd_format_from_name(const char *name)
{
    return (opd_format)find(format_names, FORMAT_COUNT, name, OPD_FORMAT_NONE);
}

opd_dtype opd_dtype_from_name(const char *name)
{
    for (opd_dtype dtype = OPD_FLOAT32; name && opd_dtype_size(dtype); dtype++) {
        if (strcmp(opd_dtype_name(dtype), name) == 0) {
            return dtype;
        }
    }
    return OPD_DTYPE_NONE;
}
