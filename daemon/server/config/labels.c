#include "daemon/server/config/labels.h"

#include <string.h>

#include "proto/util/text.h"
#include "proto/util/textfile.h"

enum {
    MOST_LABELS = 1 << 18,
    MOST_LABEL_BYTES = 1024
};

struct reading {
    struct pack *pack;
    int count;
    int named; /* the number of the last line that is more than spaces */
};

static bool starts_json(const char *line)
{
    return line[0] == '{' || (line[0] == '[' && strchr("\"'", line[1]));
}

/* A spreadsheet puts a label with a comma in quotes, and doubles the quotes within. */
static const char *unquote(char to[static MOST_LABEL_BYTES + 1], const char *line)
{
    size_t length = 0;

    for (const char *from = line + 1; line[0] == '"' && *from; from++) {
        if (*from == '"' && *++from != '"') {
            to[length] = '\0';
            return *from ? line : to;
        }
        to[length++] = *from;
    }
    return line;
}

static opd_status on_line(void *context, const char *line, int number, opd_error *error)
{
    struct reading *reading = context;
    size_t size = strlen(line);
    char label[MOST_LABEL_BYTES + 1];
    bool is_space = strcmp(line, " ") == 0;

    if (size == 0 || (is_space && number > MOST_LABELS)) {
        return OPD_OK;
    }
    if (reading->named == 0 && starts_json(line)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "this looks like JSON; expected plain text with one label a line");
    }
    if (number > MOST_LABELS || size > MOST_LABEL_BYTES) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "expected one label a line, and at most %d of at most %d bytes",
                        MOST_LABELS, MOST_LABEL_BYTES);
    }
    if (utf8_prefix(line, size) < size) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "this is not UTF-8; save the file as UTF-8");
    }
    while (++reading->count < number) {
        pack_nil(reading->pack, NULL);
    }
    pack_string(reading->pack, NULL, unquote(label, line));
    reading->named = is_space ? reading->named : number;
    return OPD_OK;
}

opd_status labels_read(const char *path, struct pack *pack, size_t *spare, opd_error *error)
{
    struct reading reading = {.pack = pack};

    pack_array(pack, NULL);
    opd_status status = textfile_read(path, on_line, &reading, error);
    pack_end(pack);
    *spare = (size_t)(reading.count - reading.named);
    if (!status && reading.named == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s holds no label", path);
    }
    return !status && pack->failed ? OPD_FAIL(error, OPD_OVERLOADED, "out of memory") : status;
}
