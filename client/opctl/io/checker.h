/* Questions for an opd-worker of our own. opctl itself never loads a model or a plugin, so one that
 * crashes or hangs costs only that process. */
#ifndef OPCTL_OFFLINE_H
#define OPCTL_OFFLINE_H

#include "client/opctl/json.h"
#include "client/opctl/options.h"

/* Runs the worker with the installed plugins, those of --plugins, and `task`, whose second word
 * is a file. Returns the successful reply that it printed, or fails. */
json_t *offline_ask(const struct options *options, struct words task);

#endif
