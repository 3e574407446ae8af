/* Reads the folder of `check-plugin --cases`. */
#ifndef OPCTL_CASES_H
#define OPCTL_CASES_H

/* Returns the path of a file in memory, which child processes can open, with the message that
 * daemon/worker/cases.h describes. */
const char *cases_pack(const char *folder);

#endif
