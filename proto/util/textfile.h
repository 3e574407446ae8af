/* Reads a small text file, however an editor has saved it: UTF-8, or UTF-16 with a byte order mark,
 * with any line endings. */
#ifndef PROTO_UTIL_TEXTFILE_H
#define PROTO_UTIL_TEXTFILE_H

#include <opd/types.h>

/* Makes UTF-8 text of what file_read_all() gave. After a failure `*text` has been freed. */
opd_status textfile_decode(const char *path, char **text, size_t size, opd_error *error);
/* Reads and decodes a regular file of at most 4 MiB. After a success the caller frees `*text`. */
opd_status textfile_load(const char *path, char **text, opd_error *error);

/* Cuts the next line off `*rest`, or returns NULL at the end. The line has no spaces around it, but
 * one that has only spaces is a single space. */
char *textfile_line(char **rest);

/* The line lasts for this call. Numbers start at 1. */
typedef opd_status (*textfile_visitor)(void *context, const char *line, int number,
                                       opd_error *error);

/* Stops at the first fault, the visitor's included, and puts "PATH:LINE: " before its message. */
opd_status textfile_read(const char *path, textfile_visitor visit, void *context, opd_error *error);

/* The bytes in the space, no-break space or byte order mark that starts `text`, or 0. */
size_t textfile_space(const char *text);

#endif
