/* opd --check-config. It binds, writes and starts nothing, so a running daemon is not disturbed. */
#ifndef SERVER_CHECK_H
#define SERVER_CHECK_H

#include "daemon/server/config/config.h"

/* Logs each fault in the addresses, the tokens and the models' settings, and returns their number.
 */
size_t check_config(const struct config *config);

#endif
