/* Finds a model's decoder at load, from the shapes that its file declares. */
#ifndef WORKER_TASKS_DECODER_CHOICE_H
#define WORKER_TASKS_DECODER_CHOICE_H

#include "daemon/worker/decoders/decoders.h"

/* Checks the decoder that the task names. If it names none, takes one that the outputs leave no
 * doubt about, or else gives NULL. `is_yolo` says that the metadata is that of some YOLO. A decoder
 * that is found sets the task's name for it, and its `iou` if that is open. */
opd_status decoder_choose(const struct interface *interface, struct task *task, bool is_yolo,
                          const struct decoder **decoder, opd_error *error);

#endif
