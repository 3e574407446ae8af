/* Calls the daemon, with the URL, token and request options of the command line. */
#ifndef OPCTL_IO_DAEMON_H
#define OPCTL_IO_DAEMON_H

#include "client/opctl/util/json.h"
#include "client/opctl/util/options.h"

struct cli {
    const struct options *options;
    const char *subject;   /* the first argument after the command, or NULL */
    struct words operands; /* those after it */
    const char *hint;      /* to be added to a refusal as invalid, or NULL */
    opd_client *client;    /* from the first call on */
};

/* A request that names the subject as its model. */
opd_request *model_request(const struct cli *cli, const char *method);

/* Adds the options that say where and when to run. */
void add_queue_options(const struct cli *cli, opd_request *request);

/* Adds those, and the ones that say how to plan. */
void add_run_options(const struct cli *cli, opd_request *request);

/* The client, with the URL, token and time limit of the options. */
opd_client *daemon_client(struct cli *cli);

/* These return a successful reply or fail. daemon_ask() frees the request. */
opd_reply *daemon_call(struct cli *cli, const opd_request *request);
json_t *daemon_ask(struct cli *cli, opd_request *request);

/* Calls a method that takes no keys. Unlike those above, it returns NULL on failure. */
json_t *daemon_try(struct cli *cli, const char *method, opd_error *error);
/* Sends the request as often as --warmup says. */
void warm_up(struct cli *cli, const opd_request *request);

/* A key of a reply's `info`, or NULL. */
const opd_item *reply_info(const opd_reply *reply, const char *key);

#endif
