/* What serves each route. */
#ifndef SERVER_FRONTENDS_HTTP_ROUTE_HANDLERS_H
#define SERVER_FRONTENDS_HTTP_ROUTE_HANDLERS_H

#include "daemon/server/frontends/http/exchange.h"

exchange_step serve_live, serve_ready, serve_model_ready;          /* route_health.c */
exchange_step serve_infer, serve_classify;                         /* route_infer.c */
exchange_step serve_task;                                          /* route_task.c */
exchange_step serve_server_metadata, serve_metadata, serve_config; /* route_metadata.c */
exchange_step serve_index, serve_load, serve_unload;               /* route_repository.c */
exchange_step serve_statistics, serve_metrics;                     /* route_metadata.c */
exchange_step serve_description;                                   /* route_metadata.c */
exchange_step serve_detection, serve_detector_list;                /* route_deepstack.c */
exchange_step serve_ping, serve_update_status;                     /* route_deepstack.c */
exchange_step serve_page;                                          /* route_page.c */

/* Makes exchange->inference with the query's parameters, and finds the model, which holds until the
 * loop next turns. */
opd_status inference_begin(struct http_exchange *exchange, struct served_model **model,
                           opd_error *error);

#endif
