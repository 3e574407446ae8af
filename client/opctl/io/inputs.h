/* The tensors that a command sends: read from files or made up, then laid out as the options say.
 * All of it is scratch memory. */
#ifndef OPCTL_INPUTS_H
#define OPCTL_INPUTS_H

#include "client/opctl/session.h"

struct input {
    opd_tensor tensor; /* its dtype is OPD_DTYPE_NONE for one that run-op leaves out */
    bool from_file;
    const char *defaults; /* the free axes that nobody gave a size, as "N=1", or empty */
};

struct inputs {
    struct words names; /* numbers, for an operator */
    struct input *items;
};

enum missing_input {
    MISSING_FAILS,
    MISSING_HAS_NO_DATA,
    MISSING_IS_RANDOM,
};

/* Asks the daemon what the subject takes. */
struct inputs inputs_for_model(struct session *session, enum missing_input missing);
struct inputs inputs_for_operator(struct session *session);

/* A copy in which every input whose rank fits the format has it. */
struct inputs inputs_in_format(const struct inputs *inputs, opd_format format);

/* A request for the subject with these inputs, and the options that say how to run it. */
opd_request *inputs_request(const struct inputs *inputs, const struct session *session,
                            const char *method);

void inputs_print(const struct inputs *inputs);
json_t *inputs_json(const struct inputs *inputs);

#endif
