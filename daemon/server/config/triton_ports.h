/* The inputs and outputs that a config.pbtxt declares. They are the model as the Open Inference
 * Protocol and ensembles see it, and may be narrower than the ONNX file's, or of another shape. */
#ifndef SERVER_CONFIG_TRITON_PORTS_H
#define SERVER_CONFIG_TRITON_PORTS_H

#include "daemon/server/config/triton_schema.h"
#include "proto/messages/interface.h"

#define TRITON_STRING "TYPE_STRING" /* which an ensemble takes pictures' files as */
#define TRITON_RESHAPE_NEEDS "config.pbtxt reshapes it, so it must have the default layout"

/* With the batch axis, if there is one. */
struct triton_shape {
    int rank;
    int64_t sizes[OPD_MAX_RANK]; /* or PORT_FREE */
};

struct triton_port {
    const char *name;
    bool is_input;
    const struct textproto_field *message;
    bool has_shape; /* or else the ONNX file's holds */
    bool is_reshaped;
    bool is_string;
    struct triton_shape client; /* `dims` */
    struct triton_shape model;  /* `reshape`, or else the same */
};

struct triton_ports {
    struct triton_port *items;
    size_t count;
    int64_t max_batch_size; /* 0: there is no batch axis. -1: that is for the ONNX file to say */
    bool has_reshape;
};

/* For a name such as TYPE_FP32. OPD_DTYPE_NONE if opd has no such type. */
opd_dtype triton_dtype(const char *name);

/* From a checked file. A fault's message starts with "LINE: ". */
opd_status triton_ports_read(struct triton_ports *ports, const struct textproto_field *fields,
                             struct pool *pool, opd_error *error);

/* From the fields of this name, which leave out the batch axis. */
opd_status triton_ports_read_shape(const struct triton_ports *ports,
                                   const struct textproto_field *fields, const char *name,
                                   struct triton_shape *shape, opd_error *error);

/* NULL if it is not declared. */
const struct triton_port *triton_ports_find(const struct triton_ports *ports, bool is_input,
                                            const char *name, size_t length);

/* Whether the ONNX file has the ports, with types and shapes that agree. */
opd_status triton_ports_fit(const struct triton_ports *ports, const struct interface *interface,
                            opd_error *error);

/* Whether clients see a batch axis. */
static inline bool triton_ports_batch(const struct triton_ports *ports,
                                      const struct interface *interface)
{
    return ports->max_batch_size < 0 ? interface->batchable : ports->max_batch_size > 0;
}

/* Gives one of the ONNX file's ports the shape that clients see, and no dtype if that is
 * TYPE_STRING. */
void triton_ports_declare(const struct triton_ports *ports, bool is_input, struct port *port);

/* The same for a whole interface, whose copy lives in `pool`. NULL if out of memory. */
const struct interface *triton_ports_interface(const struct triton_ports *ports,
                                               const struct interface *interface,
                                               struct pool *pool);

/* Checks a client's input, and gives it the model's shape. The data stays where it is. */
opd_status triton_ports_take(const struct triton_ports *ports, const char *name, opd_tensor *tensor,
                             opd_error *error);

/* Gives a model's output the client's shape. */
opd_status triton_ports_give(const struct triton_ports *ports, const char *name, size_t length,
                             opd_tensor *tensor, opd_error *error);

#endif
