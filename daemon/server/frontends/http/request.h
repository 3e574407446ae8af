/* Receives an HTTP request: checks its headers, collects and expands its body, and goes on to its
 * route. Both functions are for libmicrohttpd. */
#ifndef SERVER_FRONTENDS_HTTP_REQUEST_H
#define SERVER_FRONTENDS_HTTP_REQUEST_H

#include <microhttpd.h>

enum MHD_Result request_on_data(void *unused, struct MHD_Connection *connection, const char *path,
                                const char *method, const char *version, const char *bytes,
                                size_t *size, void **context);
void request_on_completed(void *unused, struct MHD_Connection *connection, void **context,
                          enum MHD_RequestTerminationCode why);

#endif
