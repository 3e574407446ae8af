/* Runs the steps of a context that lie between its gathers and its scatters. */
#ifndef ENGINE_RUNTIME_STEPS_H
#define ENGINE_RUNTIME_STEPS_H

#include "daemon/engine/runtime/context.h"

/* Goes on from context->next_step, and changes context->outcome if it is told to stop. The device's
 * last steps are only queued when this returns. */
opd_status steps_run(struct context *context, opd_error *error);

/* Records each sequence of the device's steps, for a program that has run and is not yet recorded.
 * Steps that cannot be recorded go on being queued one by one. */
void steps_record(struct context *context);

#endif
