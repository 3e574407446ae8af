/* Axis orders as users spell them: nhwc, or hwc for an array that lacks the batch axis. */
#ifndef OPCTL_UTIL_AXES_H
#define OPCTL_UTIL_AXES_H

#include <opd/tensor.h>

/* Fails unless the text is such an order. Returns the number of its axes. */
int axes_count(const char *text);

/* Views an array with these axes in logical order; a missing N or C has size 1. */
opd_tensor axes_to_logical(const opd_tensor *array, const char *text);

/* The reverse. Returns false if the tensor does not fit. */
bool axes_from_logical(const opd_tensor *tensor, const char *text, opd_tensor *array);

#endif
