/* Prints a model's state and interface, and the inputs that it is sent. */
#ifndef OPCTL_OUTPUT_MODEL_INFO_H
#define OPCTL_OUTPUT_MODEL_INFO_H

#include "client/opctl/util/input_list.h"
#include "client/opctl/util/json.h"

/* Prints the entries of a list_models reply. */
void print_model_states(const json_t *models);

/* Prints a describe reply. */
void print_interface(const json_t *description);

void inputs_print(const struct opctl_inputs *inputs);
json_t *inputs_json(const struct opctl_inputs *inputs);

#endif
