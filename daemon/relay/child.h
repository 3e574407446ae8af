/* The worker process that the relay runs for one connection, as opd runs a local one. */
#ifndef RELAY_CHILD_H
#define RELAY_CHILD_H

#include <nng/nng.h>
#include <sys/types.h>
#include <sys/un.h>

#include "daemon/base/progress.h"
#include "daemon/base/quarantine.h"
#include "daemon/relay/depot.h"
#include "daemon/remote/cargo.h"

struct child_terms {
    int64_t id;
    int64_t memory_bytes;
    int64_t max_request_bytes;
};

struct child {
    char **words;
    const char *state_folder;
    char url[sizeof "ipc://" + sizeof((struct sockaddr_un *)0)->sun_path];
    struct quarantine quarantine;
    opd_error trouble; /* why the last one gave up, if it said */

    /* Of one life. */
    pid_t pid; /* 0 without a process; it stays a zombie until child_finish() */
    int lifeline;
    int jobs;
    nng_socket socket;
    atomic_bool connected;
    struct progress progress;
    struct span requests;
    struct span replies;
};

void child_init(struct child *child, char **words, const struct depot *depot);

/* Whatever the result, call child_release() and, once no thread uses it, child_finish(). */
opd_status child_start(struct child *child, const struct child_terms *terms, opd_error *error);

/* Tells the process to exit, or makes it, and ends the calls below that wait. */
void child_release(struct child *child, bool kill_it);
void child_finish(struct child *child);

/* Waits until it listens, and dials it. False if it ended first. */
bool child_connect(struct child *child);

/* These take over the letter, which may be NULL for lack of memory, and do not wait. A child that
 * cannot be written to is killed. */
void child_send(struct child *child, struct letter *letter);
void child_send_job(struct child *child, struct letter *job);

/* These wait for an answer, and do not parse it. NULL if no more will come. */
struct letter *child_receive(struct child *child);
struct letter *child_receive_job(struct child *child);

/* Makes sure that it is dead, and adds the keys of `ended` that tell how. */
void child_pack_end(struct child *child, struct pack *pack);

/* If it was loading a plugin, later children leave that out. For the thread that connects. */
void child_blame_plugin(struct child *child, const char *fate);

/* With no job in hand, gives back the shared memory that only large jobs touch. */
void child_trim(struct child *child);

#endif
