#include "daemon/server/frontends/http/form.h"

#include <microhttpd.h>
#include <strings.h>

#include "daemon/base/size.h"
#include "proto/messages/setting_keys.h"

#define MULTIPART "multipart/form-data"
#define DISPOSITION "\r\nContent-Disposition:"
#define DELIMITER "\r\n--"
#define KEY "api_key"

enum {
    MOST_BOUNDARY = 70, /* as in RFC 2046 */
    MOST_PARTS = 64,
    MOST_HEADERS = 8 << 10, /* bytes, of one part */
};

struct multipart_reader {
    char delimiter[sizeof DELIMITER + MOST_BOUNDARY];
    struct byte_span rest; /* from the end of a delimiter */
    size_t parts;
};

struct form_field {
    struct byte_span name;
    struct byte_span value; /* `data` is NULL after the last field */
};

static struct byte_span span_of(const char *text)
{
    return (struct byte_span){text ? text : "", text ? strlen(text) : 0};
}

static struct byte_span skip(struct byte_span span, size_t count)
{
    return (struct byte_span){span.data + count, span.size - count};
}

static struct byte_span skip_blanks(struct byte_span span)
{
    while (span.size > 0 && (span.data[0] == ' ' || span.data[0] == '\t')) {
        span = skip(span, 1);
    }
    return span;
}

/* These two ignore letter case. */
static bool starts_with(struct byte_span span, const char *text)
{
    return span.size >= strlen(text) && strncasecmp(span.data, text, strlen(text)) == 0;
}

static bool equals(struct byte_span span, const char *text)
{
    return span.size == strlen(text) && starts_with(span, text);
}

/* Splits off what comes before the separator. If there is none, that is all, and it fails. */
static bool split(struct byte_span *rest, const char *separator, struct byte_span *before)
{
    const char *found = memmem(rest->data, rest->size, separator, strlen(separator));

    *before = (struct byte_span){rest->data, found ? (size_t)(found - rest->data) : rest->size};
    *rest = skip(*rest, before->size + (found ? strlen(separator) : 0));
    return found != NULL;
}

/* Of a header such as `form-data; name="a"; filename=b`. Empty if it is absent. */
static struct byte_span find_parameter(struct byte_span header, const char *wanted)
{
    struct byte_span name;
    struct byte_span value;
    struct byte_span ignored;

    (void)split(&header, ";", &ignored);
    while (split(&header, "=", &name)) {
        header = skip_blanks(header);
        if (starts_with(header, "\"")) {
            size_t end = 1;

            while (end < header.size && header.data[end] != '"') {
                end += header.data[end] == '\\' ? 2 : 1;
            }
            end = size_min(end, header.size);
            value = (struct byte_span){header.data + 1, end - 1};
            header = skip(header, end);
            (void)split(&header, ";", &ignored);
        } else {
            (void)split(&header, ";", &value);
            while (value.size > 0 && value.data[value.size - 1] == ' ') {
                value.size--;
            }
        }
        if (equals(skip_blanks(name), wanted)) {
            return value;
        }
    }
    return span_of(NULL);
}

bool form_is_multipart(const char *type)
{
    return starts_with(span_of(type), MULTIPART);
}

static opd_status ends_early(opd_error *error)
{
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the form ends before its last boundary");
}

static opd_status open_form(struct multipart_reader *reader, const char *type,
                            struct byte_span body, opd_error *error)
{
    struct byte_span boundary = find_parameter(span_of(type), "boundary");
    struct byte_span preamble;

    *reader = (struct multipart_reader){.rest = body.size > 0 ? body : span_of(NULL)};
    if (!form_is_multipart(type)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "expected " MULTIPART " with the file \"image\", as curl -F image=@FILE "
                        "sends it");
    }
    if (boundary.size == 0 || boundary.size > MOST_BOUNDARY) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "Content-Type needs a boundary of 1 to %d characters", MOST_BOUNDARY);
    }
    (void)snprintf(reader->delimiter, sizeof reader->delimiter, DELIMITER "%.*s",
                   (int)boundary.size, boundary.data);
    /* The first needs no line break before it. */
    return split(&reader->rest, reader->delimiter + strlen("\r\n"), &preamble) ? OPD_OK
                                                                               : ends_early(error);
}

static opd_status next_field(struct multipart_reader *reader, struct form_field *field,
                             opd_error *error)
{
    struct byte_span headers;

    *field = (struct form_field){.name = span_of(NULL)};
    if (starts_with(reader->rest, "--")) {
        return OPD_OK;
    }
    if (++reader->parts > MOST_PARTS) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the form has more than %d fields",
                        MOST_PARTS);
    }
    if (!split(&reader->rest, "\r\n\r\n", &headers) ||
        !split(&reader->rest, reader->delimiter, &field->value)) {
        return ends_early(error);
    }
    if (headers.size > MOST_HEADERS) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "a field has more than %d bytes of headers",
                        MOST_HEADERS);
    }
    while (headers.size > 0 && !starts_with(headers, DISPOSITION)) {
        headers = skip(headers, 1);
    }
    if (headers.size > 0) {
        struct byte_span line;

        headers = skip(headers, strlen(DISPOSITION));
        (void)split(&headers, "\r\n", &line);
        field->name = find_parameter(line, "name");
    }
    return OPD_OK;
}

/* Empty, and false, if it is too long or has a NUL. */
static bool copy_text(struct byte_span value, char text[static FORM_MAX_TEXT + 1])
{
    bool fits = value.size <= FORM_MAX_TEXT && !memchr(value.data, '\0', value.size);

    memcpy(text, value.data, fits ? value.size : 0);
    text[fits ? value.size : 0] = '\0';
    return fits;
}

static opd_status read_confidence(struct byte_span value, double *confidence, opd_error *error)
{
    char text[FORM_MAX_TEXT + 1];
    char *end;

    (void)copy_text(value, text);
    char *comma = strchr(text, ','); /* from a program that writes numbers as its locale does */
    if (comma) {
        *comma = '.';
    }
    *confidence = strtod(text, &end);
    if (end == text || end[strspn(end, " \r\n")] || !(*confidence >= 0 && *confidence <= 1)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "min_confidence: expected a number from 0 to 1, got \"%.*s\"",
                        (int)size_min(value.size, 40), value.data);
    }
    return OPD_OK;
}

opd_status form_read(const char *type, struct byte_span body, struct detection_form *form,
                     opd_error *error)
{
    struct multipart_reader reader;
    struct form_field field;

    *form = (struct detection_form){.min_confidence = SETTING_UNSET};
    if (open_form(&reader, type, body, error)) {
        return error->status;
    }
    do {
        if (next_field(&reader, &field, error) ||
            (equals(field.name, "min_confidence") && field.value.size > 0 &&
             read_confidence(field.value, &form->min_confidence, error))) {
            return error->status;
        }
        if (equals(field.name, "image") && form->image.size == 0) {
            form->image = field.value;
        }
    } while (field.value.data);
    return form->image.size > 0
               ? OPD_OK
               : OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the form has no file \"image\"");
}

static struct byte_span find_multipart_key(const char *type, struct byte_span body)
{
    struct multipart_reader reader;
    struct form_field field;
    opd_error error;

    if (open_form(&reader, type, body, &error) == OPD_OK) {
        while (next_field(&reader, &field, &error) == OPD_OK && field.value.data) {
            if (equals(field.name, KEY)) {
                return field.value;
            }
        }
    }
    return (struct byte_span){0};
}

static struct byte_span find_encoded_key(struct byte_span body)
{
    for (int count = 0; body.size > 0 && count < MOST_PARTS; count++) {
        struct byte_span pair;

        (void)split(&body, "&", &pair);
        if (starts_with(pair, KEY "=")) {
            return skip(pair, strlen(KEY "="));
        }
    }
    return (struct byte_span){0};
}

bool form_take_key(const char *type, char *body, size_t size, char key[static FORM_MAX_TEXT + 1])
{
    struct byte_span whole = {body, size};
    struct byte_span value =
        form_is_multipart(type) ? find_multipart_key(type, whole) : find_encoded_key(whole);

    if (!value.data) {
        return false;
    }
    if (copy_text(value, key) && !form_is_multipart(type)) {
        size_t length = MHD_http_unescape(key);

        key[0] = (char)(length == strlen(key) ? key[0] : '\0');
    }
    memset(body + (value.data - body), '*', value.size);
    return true;
}
