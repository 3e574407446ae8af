/* Protobuf's wire format, for what protobuf-c would copy: tensors are read where they lie. Any
 * thread may call these. */
#ifndef SERVER_FRONTENDS_GRPC_WIRE_H
#define SERVER_FRONTENDS_GRPC_WIRE_H

#include <opd/types.h>
#include <protobuf-c/protobuf-c.h>

#include "daemon/server/frontends/oip/json_writer.h"
#include "daemon/server/frontends/oip/span.h"

enum {
    WIRE_HEAD = 7, /* the most that wire_begin() writes, for a field's number below 2048 */
};

struct wire_field {
    uint64_t number;
    ProtobufCWireType type;
    uint64_t value;         /* of a varint */
    struct byte_span bytes; /* of any other type */
    struct byte_span whole; /* with its tag */
};

/* These take one item from the start of the text. False if it is empty or malformed. */
bool wire_read_varint(struct byte_span *text, uint64_t *value);
bool wire_read_field(struct byte_span *text, struct wire_field *field);

/* Returns OPD_INVALID_ARGUMENT. */
opd_status wire_malformed(opd_error *error);

/* Unpacks a message whose strings are all UTF-8 without NUL. */
opd_status wire_unpack(const ProtobufCMessageDescriptor *descriptor, struct byte_span text,
                       ProtobufCMessage **message, opd_error *error);
void wire_free(ProtobufCMessage *message); /* takes NULL */

void wire_write_number(struct json_writer *writer, uint32_t number, uint64_t value);
void wire_write_double(struct json_writer *writer, uint32_t number, double value);
/* What goes before a string or a message of this size. */
void wire_write_head(struct json_writer *writer, uint32_t number, size_t size);

/* For one whose size is not known yet. Pass the first's result to the second. */
size_t wire_begin(struct json_writer *writer, uint32_t number);
void wire_end(struct json_writer *writer, size_t start);

#endif
