/* What a request's method and path ask for. */
#ifndef SERVER_HTTP_ROUTE_H
#define SERVER_HTTP_ROUTE_H

#include "daemon/server/clients/access.h"

struct exchange;

/* Runs on the loop, while the client is there, and ends in one of the calls in exchange.h. */
typedef void exchange_step(struct exchange *exchange);

struct resource {
    const char *method;
    const char *path; /* a star stands for a model's name, and maybe /versions/N */
    enum right right;
    bool infers;
    exchange_step *serve; /* once the body is whole and expanded */
};

struct target {
    const struct resource *resource; /* set too if only the method is wrong */
    char *model;                     /* NULL if the path names none; for the caller to free */
    int64_t version;                 /* 0 if it names none */
};

opd_status route_find(const char *method, const char *path, struct target *target,
                      opd_error *error);

/* Whether the resource takes the method. */
bool resource_takes(const struct resource *resource, const char *method);

exchange_step serve_live, serve_ready, serve_model_ready;          /* health.c */
exchange_step serve_server_metadata, serve_metadata, serve_config; /* metadata.c */
exchange_step serve_infer, serve_classify;                         /* infer.c */
exchange_step serve_index, serve_load, serve_unload;               /* repository.c */
exchange_step serve_statistics;                                    /* statistics.c */
exchange_step serve_metrics;                                       /* metrics.c */

#endif
