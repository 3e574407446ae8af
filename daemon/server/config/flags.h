/* Reads the daemon's settings. One table gives the flags, the config file's keys and the help. */
#ifndef SERVER_CONFIG_FLAGS_H
#define SERVER_CONFIG_FLAGS_H

#include "daemon/server/config/config.h"

/* Reads the command line, and then from the file that it names whatever it did not set. Call
 * config_fini() whatever the result. */
opd_status flags_parse(struct config *config, int argc, char **argv, opd_error *error);

void flags_print_help(FILE *file);

#endif
