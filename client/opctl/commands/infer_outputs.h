/* Saves and prints the reply to infer or run_op. */
#ifndef OPCTL_COMMANDS_INFER_OUTPUTS_H
#define OPCTL_COMMANDS_INFER_OUTPUTS_H

#include "client/opctl/io/daemon.h"

/* Saves the outputs that the options ask for, and reports all of them. */
void outputs_report(const struct cli *cli, const opd_reply *reply);

#endif
