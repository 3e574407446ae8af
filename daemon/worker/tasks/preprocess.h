/* Fits the preprocessing that a user wrote down to the input that it is for. */
#ifndef WORKER_TASKS_PREPROCESS_H
#define WORKER_TASKS_PREPROCESS_H

#include "proto/messages/interface.h"
#include "proto/messages/preprocess.h"

/* Completes what the settings left open from the input's dtype and shape, and checks the rest. */
opd_status preprocess_resolve(struct preprocess *preprocess, const struct port *port,
                              opd_error *error);

#endif
