/* Reads the folder of `check-plugin --cases`. */
#ifndef OPCTL_IO_PLUGIN_CASES_H
#define OPCTL_IO_PLUGIN_CASES_H

/* Returns the path of a file in memory, which child processes can open, with the message that
 * daemon/check/cases.h describes. */
const char *plugin_cases_pack(const char *folder);

#endif
