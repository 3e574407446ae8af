/* A file is a magic string, a version, the header's length, the header and the elements. The header
 * is a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), } */
#include "client/opctl/io/npy.h"
#include "proto/messages/image_header.h"

#include "proto/util/text.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define MAGIC "\x93NUMPY"

enum {
    MAGIC_SIZE = sizeof MAGIC - 1,
    MOST_HEADER = 65535,
    HEADER_ALIGNMENT = 64,
};

static const char *const type_codes[] = {
    [OPD_FLOAT32] = "f4", [OPD_FLOAT16] = "f2", [OPD_FLOAT64] = "f8", [OPD_INT8] = "i1",
    [OPD_UINT8] = "u1",   [OPD_INT16] = "i2",   [OPD_INT32] = "i4",   [OPD_INT64] = "i8",
    [OPD_BOOL] = "b1",    [OPD_UINT16] = "u2",  [OPD_UINT32] = "u4",  [OPD_UINT64] = "u8",
};

struct header {
    char descr[16];
    bool fortran_order;
    int rank; /* may be past OPD_MAX_RANK */
    int64_t shape[OPD_MAX_RANK];
};

static bool take(const char **at, const char *word)
{
    *at += strspn(*at, " \t\r\n");
    if (strncmp(*at, word, strlen(word)) != 0) {
        return false;
    }
    *at += strlen(word);
    return true;
}

static bool take_string(const char **at, char *text, size_t capacity)
{
    if (!take(at, "'") && !take(at, "\"")) {
        return false;
    }
    const char *end = strchr(*at, (*at)[-1]);
    if (!end) {
        return false;
    }
    (void)snprintf(text, capacity, "%.*s", (int)(end - *at), *at);
    *at = end + 1;
    return true;
}

static bool take_shape(const char **at, struct header *header)
{
    if (!take(at, "(")) {
        return false;
    }
    for (header->rank = 0; !take(at, ")"); header->rank++) {
        char *end;

        errno = 0;
        int64_t size = strtoll(*at, &end, 10);
        if (!isdigit((unsigned char)**at) || errno != 0) {
            return false;
        }
        if (header->rank < OPD_MAX_RANK) {
            header->shape[header->rank] = size;
        }
        *at = end;
        (void)take(at, "L"); /* Python 2's */
        if (!take(at, ",") && **at != ')') {
            return false;
        }
    }
    return true;
}

/* Returns a bit for the key that it read, or 0. */
static unsigned take_entry(const char **at, struct header *header)
{
    char key[16];

    if (!take_string(at, key, sizeof key) || !take(at, ":")) {
        return 0;
    }
    if (strcmp(key, "descr") == 0) {
        return take_string(at, header->descr, sizeof header->descr) ? 1 : 0;
    }
    if (strcmp(key, "fortran_order") == 0) {
        header->fortran_order = take(at, "True");
        return header->fortran_order || take(at, "False") ? 2 : 0;
    }
    return strcmp(key, "shape") == 0 && take_shape(at, header) ? 4 : 0;
}

static opd_status parse_header(const char *text, struct header *header, opd_error *error)
{
    const char *at = text;
    bool valid = take(&at, "{");
    unsigned seen = 0;

    while (valid && !take(&at, "}")) {
        unsigned key = take_entry(&at, header);

        seen |= key;
        valid = key != 0 && (take(&at, ",") || *at == '}');
    }
    if (*at == '[') {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "it holds a structured array; save one field as a plain array");
    }
    if (!valid || seen != 7) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "its .npy header is damaged; expected descr, fortran_order and shape");
    }
    return OPD_OK;
}

static opd_status read_exactly(FILE *file, void *data, size_t size, const char *what,
                               opd_error *error)
{
    size_t got = fread(data, 1, size, file);

    if (got == size) {
        return OPD_OK;
    }
    if (ferror(file)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s", strerror(errno));
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it is cut off: %s needs %zu bytes, and has %zu",
                    what, size, got);
}

static opd_status read_header_size(FILE *file, uint32_t *size, opd_error *error)
{
    unsigned char start[MAGIC_SIZE + 2] = {0};
    opd_status status = read_exactly(file, start, sizeof start, "the signature", error);

    if (memcmp(start, "PK", 2) == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "it is a zip archive, such as .npz; unzip it to get .npy files");
    }
    if (image_has_signature(start, sizeof start)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it is an image, and not a .npy file");
    }
    if (!ferror(file) && memcmp(start, MAGIC, MAGIC_SIZE) != 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "it is not a .npy file; write one with numpy.save()");
    }
    if (status != OPD_OK) {
        return status;
    }
    unsigned version = start[MAGIC_SIZE];
    if (version < 1 || version > 3) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "its .npy version is %u; expected 1 to 3", version);
    }
    *size = 0;
    return read_exactly(file, size, version == 1 ? 2 : 4, "the header's length", error);
}

static opd_status read_header(FILE *file, struct header *header, opd_error *error)
{
    char text[MOST_HEADER + 1];
    uint32_t size;
    opd_status status = read_header_size(file, &size, error);

    if (status != OPD_OK) {
        return status;
    }
    if (size > MOST_HEADER) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "its header of %" PRIu32 " bytes is past the limit of %d", size,
                        MOST_HEADER);
    }
    text[size] = '\0';
    status = read_exactly(file, text, size, "the header", error);
    return status == OPD_OK ? parse_header(text, header, error) : status;
}

static opd_status find_dtype(const char *descr, opd_dtype *dtype, opd_error *error)
{
    const char *code = descr + (strspn(descr, "<>|=") > 0);

    for (size_t i = 0; i < sizeof type_codes / sizeof *type_codes; i++) {
        if (type_codes[i] && strcmp(type_codes[i], code) == 0) {
            *dtype = (opd_dtype)i;
            return OPD_OK;
        }
    }
    return OPD_FAIL(error, OPD_UNSUPPORTED,
                    "its dtype is '%s'; use astype() to make it float16, float32, float64, "
                    "an integer type or bool",
                    descr);
}

/* A short file that claims a huge shape is refused before memory is taken for it. */
static opd_status check_length(FILE *file, size_t needed, opd_error *error)
{
    struct stat status;
    off_t position = ftello(file);

    if (position >= 0 && fstat(fileno(file), &status) == 0 && S_ISREG(status.st_mode) &&
        status.st_size >= position && (size_t)(status.st_size - position) < needed) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "it is cut off: the array needs %zu bytes, and has %zu", needed,
                        (size_t)(status.st_size - position));
    }
    return OPD_OK;
}

static void swap_bytes(const opd_tensor *tensor)
{
    size_t size = opd_dtype_size(tensor->dtype);
    char *end = (char *)tensor->data + opd_tensor_bytes(tensor);

    for (char *element = tensor->data; element < end; element += size) {
        for (size_t i = 0; i < size / 2; i++) {
            char byte = element[i];

            element[i] = element[size - 1 - i];
            element[size - 1 - i] = byte;
        }
    }
}

opd_status npy_read(FILE *file, opd_tensor *tensor, opd_error *error)
{
    struct header header = {0};
    opd_dtype dtype = OPD_DTYPE_NONE;
    opd_tensor layout;
    opd_status status = read_header(file, &header, error);

    status = status ? status : find_dtype(header.descr, &dtype, error);
    opd_format format = header.fortran_order ? OPD_COLUMN_MAJOR : OPD_CONTIGUOUS;
    status = status
                 ? status
                 : opd_tensor_init(&layout, NULL, dtype, header.rank, header.shape, format, error);
    status = status ? status : check_length(file, opd_tensor_bytes(&layout), error);
    status = status ? status : opd_tensor_empty_like(tensor, &layout, error);
    if (status != OPD_OK) {
        return status;
    }
    status = read_exactly(file, tensor->data, opd_tensor_bytes(tensor), "the array", error);
    if (status != OPD_OK) {
        opd_tensor_free(tensor);
    } else if (header.descr[0] == '>') {
        swap_bytes(tensor);
    }
    return status;
}

static void write_header(FILE *file, const opd_tensor *tensor, opd_dtype dtype)
{
    struct list_text shape = list_text(tensor->rank, tensor->shape);
    char text[sizeof shape + 64];
    int length =
        snprintf(text, sizeof text, "{'descr': '%c%s', 'fortran_order': %s, 'shape': (%.*s%s), }",
                 opd_dtype_size(dtype) == 1 ? '|' : '<', type_codes[dtype],
                 tensor->format == OPD_COLUMN_MAJOR ? "True" : "False", (int)strlen(shape.text) - 2,
                 shape.text + 1, tensor->rank == 1 ? "," : "");
    int before = MAGIC_SIZE + 4;
    int size = ((before + length) / HEADER_ALIGNMENT + 1) * HEADER_ALIGNMENT - before;

    (void)fprintf(file, "%s%c%c%c%c%-*s\n", MAGIC, 1, 0, size & 0xff, size >> 8, size - 1, text);
}

static void write_widened(FILE *file, const opd_tensor *tensor)
{
    for (size_t at = 0; at < opd_tensor_bytes(tensor); at += 2) {
        char bytes[4] = {0};

        memcpy(bytes + 2, (const char *)tensor->data + at, 2);
        (void)fwrite(bytes, 1, sizeof bytes, file);
    }
}

opd_status npy_write(FILE *file, const opd_tensor *tensor, opd_error *error)
{
    opd_format order = tensor->format == OPD_COLUMN_MAJOR ? OPD_COLUMN_MAJOR : OPD_CONTIGUOUS;
    opd_tensor dense;
    bool copied;
    opd_status status = opd_tensor_contiguous(&dense, tensor, order, &copied, error);

    if (status != OPD_OK) {
        return status;
    }
    write_header(file, &dense, dense.dtype == OPD_BFLOAT16 ? OPD_FLOAT32 : dense.dtype);
    if (dense.dtype == OPD_BFLOAT16) {
        write_widened(file, &dense);
    } else if (opd_tensor_bytes(&dense) > 0) {
        (void)fwrite(dense.data, 1, opd_tensor_bytes(&dense), file);
    }
    if (copied) {
        opd_tensor_free(&dense);
    }
    return OPD_OK;
}
