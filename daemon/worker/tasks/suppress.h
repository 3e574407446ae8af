/* Non-maximum suppression. */
#ifndef WORKER_TASKS_SUPPRESS_H
#define WORKER_TASKS_SUPPRESS_H

#include "daemon/worker/decoders/decoding.h"

/* Leaves the detections that stay, best first and at most the task's max_detections. One goes if it
 * overlaps a better one by more than `iou`. */
void suppress(struct decoding *decoding, double iou);

#endif
