/* What the exporters of Ultralytics, YOLOv5 and YOLOv9 write into a file's metadata. */
#ifndef WORKER_TASKS_ULTRALYTICS_H
#define WORKER_TASKS_ULTRALYTICS_H

#include "daemon/base/pool.h"
#include "proto/messages/interface.h"

struct ultralytics {
    /* Its type is TASK_NONE if the file is none of theirs. Its decoder is empty if the file is too
     * old to tell. */
    struct task task;
    struct preprocess preprocess; /* as in struct decoder */
    const char **names;           /* task.classes of them, of which any may be NULL */
};

/* A value that makes no sense counts as absent, so this fails only for lack of memory. The names
 * come from `pool`. */
opd_status ultralytics_read(struct ultralytics *result, const struct interface *interface,
                            struct pool *pool, opd_error *error);

#endif
