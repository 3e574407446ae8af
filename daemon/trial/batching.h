/* Holds an operator to its batch rule: wherever that says that samples stay apart, a sample on its
 * own must give its part of the batch's results. */
#ifndef TRIAL_BATCHING_H
#define TRIAL_BATCHING_H

#include "daemon/trial/trial.h"

/* Has some signature work out the outputs of a trial's twins, if any takes them. */
typedef void settler(const void *context, struct trial trial);

/* Takes each axis in turn for the batch axis of the one node of an inquest's first twin. A false
 * promise is a failure of the signature that computed the lone sample. */
void batching_check(const struct trial *trial, settler *settle, const void *context);

#endif
