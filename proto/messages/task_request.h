/* Fits a task's request to a model. Such a request may leave its picture unnamed, and omit the
 * inputs that follow from the picture. Its samples need not make one tensor, or be a batch that the
 * model takes: they then run in turns. */
#ifndef PROTO_MESSAGES_TASK_REQUEST_H
#define PROTO_MESSAGES_TASK_REQUEST_H

#include "proto/messages/interface.h"

/* The input that takes the picture, or SIZE_MAX if none could. */
size_t task_find_input(const struct interface *interface);

/* The steps of interface_check(), in order. The first names the picture, and adds blank inputs for
 * those that are supplied. The others need the inputs in the model's order. */
opd_status task_complete_inputs(const struct interface *interface, struct request *request,
                                opd_error *error);
opd_status task_describe_inputs(const struct interface *interface, struct request *request,
                                opd_error *error);

/* For a checked request that is serial: makes its inputs describe the turn that starts at sample
 * `first`, and gives the number of its samples. A model that fixes its batch may take more rows. */
opd_status task_describe_turn(const struct interface *interface, struct request *request,
                              int64_t first, int64_t *samples, opd_error *error);

/* The layout of a checked request's picture, or of the tensor that stands for it. */
enum axes task_input_layout(const struct interface *interface, const struct request *request);

/* Makes input->tensor describe so many samples of a picture. The worker writes them where and how
 * the model wants them, which is no conversion. */
opd_status picture_describe(const struct port *port, struct request_input *input, int64_t samples,
                            const int64_t *size, opd_error *error);

#endif
