/* The daemon's refusals speak of the protocol. This says the same in terms of files and options. */
#ifndef OPCTL_ADVICE_H
#define OPCTL_ADVICE_H

#include "client/opctl/inputs.h"

/* What to add if the daemon refuses these inputs, or NULL. */
const char *advice_for_model(const struct inputs *inputs, const struct session *session,
                             const json_t *ports);
const char *advice_for_operator(const struct inputs *inputs, const struct session *session);

/* Fails, and names the right --shape, if a made-up input fits only with its sizes reordered. */
void advice_check_shape(const json_t *port, const opd_tensor *tensor);

#endif
