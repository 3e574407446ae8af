/* protobuf-c copies every field and recurses without limit, so it never sees the file itself. A
 * scan, led by the schema's descriptors, checks the framing and writes a reduced copy: without the
 * fields that opd ignores, and with the place of each tensor's elements instead of the elements. */
#include "daemon/engine/onnx/wire.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "proto/util/text.h"

enum {
    MAX_DEPTH = 100,
    MAX_SEARCHED_ITEMS = 1024, /* in a list that is searched by name */
    MAX_FIELDS = 16,           /* in one message of the schema */
    LARGE_DATA = 4096,
    MAX_PROPERTY_BYTES = 4 << 20,
    LENGTH_BYTES = 5,
    WINDOW_BYTES = 16 << 10,
    BUDGET_BASE = 64 << 20,
    BUDGET_PER_BYTE = 16,
};

enum {
    FIELD_STORED_OFFSET = 1000,
    FIELD_STORED_BYTES,
    FIELD_STORED_FIELD,
};

struct scan {
    const struct store *file;
    uint64_t position;
    uint8_t window[WINDOW_BYTES];
    uint64_t window_start;
    size_t window_size;

    uint8_t *reduced;
    size_t size;
    size_t capacity;

    opd_error *error;
};

/* The header of a field. The scan stands at its payload, which is empty for a varint. */
struct field {
    uint32_t number;
    unsigned wire_type;
    uint64_t varint;
    uint64_t end;
};

static bool malformed(struct scan *scan, const char *what)
{
    opd_error_set(scan->error, OPD_INVALID_ARGUMENT,
                  "the file is not an ONNX model, or is damaged: %s at byte %" PRIu64, what,
                  scan->position);
    return false;
}

static bool overrun(struct scan *scan, uint64_t end)
{
    if (end < scan->file->size) {
        return malformed(scan, "a field overruns its message");
    }
    opd_error_set(scan->error, OPD_INVALID_ARGUMENT,
                  "the file is cut off, or is not an ONNX model: it ends inside a field, after "
                  "%" PRIu64 " bytes",
                  end);
    return false;
}

static bool take(struct scan *scan, uint8_t *to, size_t bytes)
{
    while (bytes > 0) {
        uint64_t skip = scan->position - scan->window_start;

        if (skip >= scan->window_size) {
            ssize_t got = TEMP_FAILURE_RETRY(
                pread(scan->file->fd, scan->window, WINDOW_BYTES, (off_t)scan->position));
            if (got <= 0) {
                opd_error_set(scan->error, OPD_UNAVAILABLE, "cannot read the file: %s",
                              got < 0 ? strerror(errno) : "it has shrunk");
                return false;
            }
            scan->window_start = scan->position;
            scan->window_size = (size_t)got;
            skip = 0;
        }
        size_t part = size_min(bytes, scan->window_size - skip);
        memcpy(to, scan->window + skip, part);
        to += part;
        bytes -= part;
        scan->position += part;
    }
    return true;
}

static bool take_varint(struct scan *scan, uint64_t end, uint64_t *value)
{
    *value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        uint8_t byte;

        if (scan->position == end) {
            return overrun(scan, end);
        }
        if (!take(scan, &byte, 1)) {
            return false;
        }
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) {
            return true;
        }
    }
    return malformed(scan, "a number is too long");
}

static bool take_field(struct scan *scan, uint64_t end, struct field *field)
{
    uint64_t tag;
    uint64_t length = 0;

    if (!take_varint(scan, end, &tag)) {
        return false;
    }
    if (tag < 8 || tag > UINT32_MAX) {
        return malformed(scan, "a field has no valid number");
    }
    *field = (struct field){.number = (uint32_t)(tag >> 3), .wire_type = tag & 7};
    switch (field->wire_type) {
    case PROTOBUF_C_WIRE_TYPE_VARINT:
        if (!take_varint(scan, end, &field->varint)) {
            return false;
        }
        break;
    case PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED:
        if (!take_varint(scan, end, &length)) {
            return false;
        }
        break;
    case PROTOBUF_C_WIRE_TYPE_32BIT:
        length = 4;
        break;
    case PROTOBUF_C_WIRE_TYPE_64BIT:
        length = 8;
        break;
    default:
        return malformed(scan, "a field has no valid type");
    }
    field->end = scan->position + length;
    return length <= end - scan->position || overrun(scan, end);
}

static bool reserve(struct scan *scan, size_t bytes)
{
    size_t needed = size_add(scan->size, bytes);

    if (needed <= scan->capacity) {
        return true;
    }
    size_t capacity = size_max(needed, size_max(2 * scan->capacity, WINDOW_BYTES));
    uint8_t *grown = needed <= INT32_MAX ? realloc(scan->reduced, capacity) : NULL;
    if (!grown) {
        (void)FAIL_NO_MEMORY(scan->error);
        return false;
    }
    scan->reduced = grown;
    scan->capacity = capacity;
    return true;
}

static bool put_varint(struct scan *scan, uint64_t value)
{
    if (!reserve(scan, 10)) {
        return false;
    }
    for (; value >= 0x80; value >>= 7) {
        scan->reduced[scan->size++] = (uint8_t)(value | 0x80);
    }
    scan->reduced[scan->size++] = (uint8_t)value;
    return true;
}

static bool put_number(struct scan *scan, uint32_t number, uint64_t value)
{
    return put_varint(scan, (uint64_t)number << 3) && put_varint(scan, value);
}

static bool copy_bytes(struct scan *scan, uint64_t end)
{
    size_t bytes = end - scan->position;

    if (!reserve(scan, bytes) || !take(scan, scan->reduced + scan->size, bytes)) {
        return false;
    }
    scan->size += bytes;
    return true;
}

/* Names travel on as C strings and as UTF-8, so a byte that fits neither becomes \xNN. */
static bool copy_text(struct scan *scan, uint64_t end)
{
    size_t left = end - scan->position;
    size_t room = size_multiply(left, 4);

    if (!reserve(scan, size_add(room, left)) ||
        !take(scan, scan->reduced + scan->size + room, left)) {
        return false;
    }
    const char *text = (const char *)scan->reduced + scan->size + room;
    while (left > 0) {
        size_t length = *text ? utf8_character(text, left) : 0;
        char *to = (char *)scan->reduced + scan->size;

        if (length) {
            memcpy(to, text, length);
            scan->size += length;
        } else {
            scan->size += (size_t)snprintf(to, 5, "\\x%02x", (unsigned char)*text);
            length = 1;
        }
        text += length;
        left -= length;
    }
    return true;
}

static bool fits_schema(const struct field *field, const ProtobufCFieldDescriptor *known)
{
    switch (known->type) {
    case PROTOBUF_C_TYPE_STRING:
    case PROTOBUF_C_TYPE_BYTES:
    case PROTOBUF_C_TYPE_MESSAGE:
        return field->wire_type == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED;
    default:
        break;
    }
    if (field->wire_type == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED) {
        return known->label == PROTOBUF_C_LABEL_REPEATED;
    }
    return field->wire_type == (known->type == PROTOBUF_C_TYPE_FLOAT ? PROTOBUF_C_WIRE_TYPE_32BIT
                                : known->type == PROTOBUF_C_TYPE_DOUBLE
                                    ? PROTOBUF_C_WIRE_TYPE_64BIT
                                    : PROTOBUF_C_WIRE_TYPE_VARINT);
}

/* protobuf-c merges the repeats of a single message in quadratic time, and no writer makes any. */
static size_t most_repeats(const ProtobufCFieldDescriptor *known)
{
    if (known->type == PROTOBUF_C_TYPE_MESSAGE && known->label != PROTOBUF_C_LABEL_REPEATED) {
        return 1;
    }
    bool searched = known->descriptor == &onnx__attribute__descriptor ||
                    known->descriptor == &onnx__opset__descriptor ||
                    known->descriptor == &onnx__entry__descriptor;
    return searched ? MAX_SEARCHED_ITEMS : SIZE_MAX;
}

/* Whether a tensor's field holds elements just as they lie in memory. */
static bool stays_in_file(const struct scan *scan, const struct field *field)
{
    bool floating = field->number == WIRE_FLOAT_DATA || field->number == WIRE_DOUBLE_DATA;

    return field->number == WIRE_RAW_DATA ||
           (floating && field->end - scan->position >= LARGE_DATA);
}

static bool is_bulky_metadata(const struct scan *scan, const struct field *field,
                              const ProtobufCFieldDescriptor *known)
{
    return known->descriptor == &onnx__property__descriptor &&
           field->end - scan->position > MAX_PROPERTY_BYTES;
}

static bool copy_message(struct scan *scan, const ProtobufCMessageDescriptor *message, uint64_t end,
                         int depth);

static bool copy_field(struct scan *scan, const struct field *field,
                       const ProtobufCFieldDescriptor *known, int depth)
{
    if (field->wire_type == PROTOBUF_C_WIRE_TYPE_VARINT) {
        return put_number(scan, field->number, field->varint);
    }
    if (!put_varint(scan, (uint64_t)field->number << 3 | field->wire_type)) {
        return false;
    }
    if (field->wire_type != PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED) {
        return copy_bytes(scan, field->end);
    }
    if (!reserve(scan, LENGTH_BYTES)) {
        return false;
    }
    /* The length is known only afterwards, so it gets a varint of fixed width. */
    size_t header = scan->size;
    scan->size += LENGTH_BYTES;
    bool copied = known->type == PROTOBUF_C_TYPE_MESSAGE
                      ? copy_message(scan, known->descriptor, field->end, depth + 1)
                  : known->type == PROTOBUF_C_TYPE_STRING ? copy_text(scan, field->end)
                                                          : copy_bytes(scan, field->end);
    size_t length = scan->size - header - LENGTH_BYTES;
    for (int i = 0; i < LENGTH_BYTES; i++, length >>= 7) {
        scan->reduced[header + i] = (uint8_t)((length & 0x7f) | (i < LENGTH_BYTES - 1 ? 0x80 : 0));
    }
    return copied;
}

static bool copy_message(struct scan *scan, const ProtobufCMessageDescriptor *message, uint64_t end,
                         int depth)
{
    size_t repeats[MAX_FIELDS] = {0};

    if (depth > MAX_DEPTH) {
        return malformed(scan, "graphs are nested too deeply");
    }
    while (scan->position < end) {
        struct field field;

        if (!take_field(scan, end, &field)) {
            return false;
        }
        const ProtobufCFieldDescriptor *known =
            field.number < FIELD_STORED_OFFSET
                ? protobuf_c_message_descriptor_get_field(message, field.number)
                : NULL;
        if (known && !fits_schema(&field, known)) {
            return malformed(scan, "a field has the wrong type");
        }
        if (known && ++repeats[known - message->fields] > most_repeats(known)) {
            return malformed(scan, "a field is repeated too often");
        }
        if (message == &onnx__tensor__descriptor && stays_in_file(scan, &field)) {
            if (!put_number(scan, FIELD_STORED_OFFSET, scan->position) ||
                !put_number(scan, FIELD_STORED_BYTES, field.end - scan->position) ||
                !put_number(scan, FIELD_STORED_FIELD, field.number)) {
                return false;
            }
        } else if (known && !is_bulky_metadata(scan, &field, known) &&
                   !copy_field(scan, &field, known, depth)) {
            return false;
        }
        scan->position = field.end;
    }
    return true;
}

/* Names the files that people most often have in place of a model. */
static bool check_start(struct scan *scan)
{
    static const struct {
        const char *start;
        const char *what;
    } other_formats[] = {
        {"version https://git-lfs", "a Git LFS pointer, not the model; run `git lfs pull`"},
        {"PK\3\4", "a zip archive, such as a PyTorch checkpoint, and not an ONNX model"},
        {"\x1f\x8b", "compressed with gzip, and not an ONNX model"},
        {"<", "HTML or XML, and not an ONNX model"},
    };
    char start[32] = "";

    if (scan->file->size == 0) {
        opd_error_set(scan->error, OPD_INVALID_ARGUMENT, "the file is empty");
        return false;
    }
    if (!take(scan, (uint8_t *)start, size_min(scan->file->size, sizeof start))) {
        return false;
    }
    scan->position = 0;
    for (size_t i = 0; i < COUNT_OF(other_formats); i++) {
        if (strncmp(start, other_formats[i].start, strlen(other_formats[i].start)) == 0) {
            opd_error_set(scan->error, OPD_INVALID_ARGUMENT, "the file is %s",
                          other_formats[i].what);
            return false;
        }
    }
    return true;
}

struct budget {
    struct pool *pool;
    size_t bytes;
    opd_status status;
};

static void *budget_allocate(void *context, size_t bytes)
{
    struct budget *budget = context;

    if (size_add(budget->pool->bytes, bytes) > budget->bytes) {
        budget->status = OPD_TOO_LARGE;
        return NULL;
    }
    void *memory = pool_allocate(budget->pool, bytes, 1);
    if (!memory) {
        budget->status = OPD_OVERLOADED;
    }
    return memory;
}

static void budget_free(void *context, void *memory)
{
    (void)context;
    (void)memory;
}

static opd_status unpack(const struct scan *scan, struct pool *pool, const Onnx__Model **model,
                         opd_error *error)
{
    size_t source = size_min(scan->size, scan->file->size);
    struct budget budget = {
        .pool = pool,
        .bytes = size_add(BUDGET_BASE, size_multiply(source, BUDGET_PER_BYTE)),
    };
    ProtobufCAllocator allocator = {budget_allocate, budget_free, &budget};

    *model = onnx__model__unpack(&allocator, scan->size, scan->reduced);
    if (budget.status == OPD_OVERLOADED) {
        return FAIL_NO_MEMORY(error);
    }
    if (budget.status) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the file holds too many items for its size: they need more than %zu MiB",
                        budget.bytes >> 20);
    }
    if (!*model) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the file is damaged: a list of numbers is malformed");
    }
    if (!(*model)->graph) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the file is cut off, or is not an ONNX model: it holds no graph");
    }
    return OPD_OK;
}

opd_status wire_read(const struct store *file, struct pool *pool, const Onnx__Model **model,
                     opd_error *error)
{
    struct scan scan = {.file = file, .error = error};
    bool scanned =
        check_start(&scan) && copy_message(&scan, &onnx__model__descriptor, file->size, 0);
    opd_status status = scanned ? unpack(&scan, pool, model, error) : error->status;

    free(scan.reduced);
    return status;
}
