/* Reads a small text file, however an editor has saved it: UTF-8, or UTF-16 with a byte order mark,
 * with any line endings. */
#ifndef SERVER_CONFIG_TEXTFILE_H
#define SERVER_CONFIG_TEXTFILE_H

#include <opd/types.h>

/* The line has no spaces around it, and lasts for this call. Numbers start at 1. */
typedef opd_status (*textfile_visitor)(void *context, const char *line, int number,
                                       opd_error *error);

/* Stops at the first fault, the visitor's included, and puts "PATH:LINE: " before its message. */
opd_status textfile_read(const char *path, textfile_visitor visit, void *context, opd_error *error);

/* The bytes in the space, no-break space or byte order mark that starts `text`, or 0. */
size_t textfile_space(const char *text);

#endif
