/* What --check-config tells of a Triton repository. Only a load shows whether a model will serve,
 * so this runs a daemon of its own, which listens nowhere and shares no state. */
#ifndef SERVER_CHECK_REPOSITORY_H
#define SERVER_CHECK_REPOSITORY_H

#include "daemon/server/config/config.h"

/* Prints for each model whether it will serve, and what differs from Triton. Returns how many
 * failures would keep the daemon from being ready. */
size_t check_repository(const struct config *config);

#endif
