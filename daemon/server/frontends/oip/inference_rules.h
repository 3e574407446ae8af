/* What an inference's parameters, shapes and datatypes mean. A front end calls these as it reads a
 * request. Any thread may call them. */
#ifndef SERVER_FRONTENDS_OIP_INFERENCE_RULES_H
#define SERVER_FRONTENDS_OIP_INFERENCE_RULES_H

#include "daemon/server/frontends/oip/inference.h"

/* Reads inference->parameters. It comes before the inputs and outputs. */
void inference_read_options(struct json_reader *reader, struct inference *inference);

/* For an input's parameters, before its source is looked for. */
void inference_refuse_shared_memory(struct json_reader *reader, const json_t *parameters);

/* The input has its name, source and codec, and its tensor the rank and shape that the client gave.
 * `parameters` are its own or NULL, and must last as long as the inference. */
void inference_settle_input(struct json_reader *reader, const struct inference *inference,
                            struct infer_input *input, const char *datatype,
                            const json_t *parameters);

/* After the inputs. An unused color would let the client believe that its channels were put in
 * order. */
void inference_check_color(struct json_reader *reader, const struct inference *inference);

void inference_settle_output(struct json_reader *reader, struct infer_output *output,
                             const json_t *parameters);

/* The tensor has its dtype, and its shape in the model's order. */
void inference_describe_tensor(struct json_reader *reader, opd_tensor *tensor,
                               const struct infer_layout *layout);

/* Zeroed, for inputs or outputs. NULL on failure, as for more than a request may name. */
void *reader_new_array(struct json_reader *reader, const char *what, size_t count, size_t size);

/* Says which "input" or "output" was at fault, if there is a fault. `name` may be NULL. */
void reader_blame(const struct json_reader *reader, const char *kind, size_t index,
                  const char *name);

#endif
