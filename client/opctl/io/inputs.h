/* The images and tensors that a command sends: read from files or made up, then laid out as the
 * options say. All of it is arena memory. */
#ifndef OPCTL_IO_INPUTS_H
#define OPCTL_IO_INPUTS_H

#include "client/opctl/io/daemon.h"

#include "client/opctl/util/input_list.h"

enum missing_input {
    MISSING_FAILS,
    MISSING_HAS_NO_DATA,
    MISSING_IS_RANDOM,
};

/* Asks the daemon what the subject takes. */
struct opctl_inputs inputs_for_model(struct cli *cli, enum missing_input missing);
struct opctl_inputs inputs_for_operator(struct cli *cli);

/* A copy in which every input whose rank fits the format has it. */
struct opctl_inputs inputs_in_format(const struct opctl_inputs *inputs, opd_format format);

/* A request for the subject with these inputs, and the options that say how to run it. */
opd_request *inputs_request(const struct opctl_inputs *inputs, const struct cli *cli,
                            const char *method);

#endif
