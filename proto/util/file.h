/* Small files, read and written whole. */
#ifndef PROTO_UTIL_FILE_H
#define PROTO_UTIL_FILE_H

#include <opd/types.h>

/* The status for an errno of opening or reading a file. It is `unavailable` only if the fault may
 * pass without a change to the file. */
opd_status file_status(int cause);

/* Reads an open file or pipe to its end. After a success the caller frees `*data`, which has a zero
 * byte behind it. */
opd_status file_read_all(int file, size_t max_bytes, char **data, size_t *size, opd_error *error);
/* The same for a regular file. It never blocks on another kind, and its errors name the path. */
opd_status file_load(const char *path, size_t max_bytes, char **data, size_t *size,
                     opd_error *error);

/* Leaves the old file or the new one, also if the power fails. */
opd_status file_replace(const char *path, const void *data, size_t size, opd_error *error);

#endif
