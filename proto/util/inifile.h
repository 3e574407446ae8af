/* Reads an INI file with inih, however an editor has saved it. docs/reference/settings.md gives
 * the syntax. */
#ifndef PROTO_UTIL_INIFILE_H
#define PROTO_UTIL_INIFILE_H

#include <opd/types.h>

/* The texts last for one call of the visitor. They are trimmed, and safe to print. */
struct inifile_entry {
    const char *section; /* in lower case; empty before the first heading */
    const char *subject; /* the heading after its first word, as it is written; may be empty */
    const char *key;     /* in lower case, with "_" for "-"; NULL for the heading itself */
    const char *value;   /* without its quotes */
    const char *text;    /* the whole line, as it is written and so not safe to print */
    int line;
};

typedef opd_status (*inifile_visitor)(void *context, const struct inifile_entry *entry,
                                      opd_error *error);

/* Stops at the first fault, the visitor's included, and puts "PATH:LINE: " before its message. */
opd_status inifile_read(const char *path, inifile_visitor visit, void *context, opd_error *error);

/* Fails with "KEY must be EXPECTED, not VALUE". */
opd_status inifile_mismatch(const struct inifile_entry *entry, const char *expected,
                            opd_error *error);
/* Notes the entry's line in `*line`, which starts at 0. Fails if the key was set before. */
opd_status inifile_set_once(const struct inifile_entry *entry, int *line, opd_error *error);

#endif
