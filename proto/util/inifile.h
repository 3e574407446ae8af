/* Reads an INI file with inih, however an editor has saved it. docs/daemon.md gives the syntax. */
#ifndef SERVER_CONFIG_INIFILE_H
#define SERVER_CONFIG_INIFILE_H

#include <opd/types.h>

/* The texts last for one call of the visitor. They are trimmed, and safe to print. */
struct inifile_entry {
    const char *section; /* in lower case; empty before the first heading */
    const char *subject; /* the heading after its first word, as it is written; may be empty */
    const char *key;     /* in lower case, with "_" for "-"; NULL for the heading itself */
    const char *value;   /* without its quotes */
    int line;
};

typedef opd_status (*inifile_visitor)(void *context, const struct inifile_entry *entry,
                                      opd_error *error);

/* Stops at the first fault, the visitor's included, and puts "PATH:LINE: " before its message. */
opd_status inifile_read(const char *path, inifile_visitor visit, void *context, opd_error *error);

#endif
