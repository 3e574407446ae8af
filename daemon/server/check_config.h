/* opd --check-config. It binds, writes and starts nothing, so a running daemon is not disturbed. */
#ifndef SERVER_CHECK_CONFIG_H
#define SERVER_CHECK_CONFIG_H

#include "daemon/server/config/config.h"

/* Logs each fault in the addresses, the tokens and the models' settings, and returns their number.
 */
size_t check_config(const struct config *config);

/* Logs the addresses that are malformed, which check_config() passes over, and returns their
 * number. It looks nothing up. */
size_t check_forms(const struct config *config);

#endif
