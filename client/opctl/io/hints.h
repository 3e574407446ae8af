/* Hints that restate the daemon's errors about inputs in terms of files and options. */
#ifndef OPCTL_IO_HINTS_H
#define OPCTL_IO_HINTS_H

#include "client/opctl/io/daemon.h"
#include "client/opctl/util/input_list.h"

/* What to add if the daemon refuses these inputs, or NULL. */
const char *hint_for_model(const struct opctl_inputs *inputs, const struct cli *cli,
                           const json_t *ports);
const char *hint_for_operator(const struct opctl_inputs *inputs, const struct cli *cli);

/* Fails, and names the right --shape, if a made-up input fits only with its sizes reordered. */
void check_shape_order(const json_t *port, const opd_tensor *tensor);

#endif
