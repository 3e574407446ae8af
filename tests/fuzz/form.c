/* A form of DeepStack's API: its Content-Type, a NUL, and its body. */
#include <stdlib.h>
#include <string.h>

#include "daemon/server/frontends/http/form.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *type = strndup((const char *)data, size);
    size_t start = strlen(type) + (strlen(type) < size);
    size_t body_size = size - start;
    char *body = fuzz_copy(data + start, body_size);
    char key[FORM_MAX_TEXT + 1];
    struct detection_form form;
    opd_error error;

    if (!fuzz_check(form_read(type, (struct byte_span){body, body_size}, &form, &error), &error)) {
        REQUIRE(form.image.size > 0 && form.image.data >= body &&
                form.image.data + form.image.size <= body + body_size);
        REQUIRE(form.min_confidence == SETTING_UNSET ||
                (form.min_confidence >= 0 && form.min_confidence <= 1));
    }
    if (form_take_key(type, body, body_size, key)) {
        REQUIRE(strlen(key) <= FORM_MAX_TEXT);
    } else {
        REQUIRE(body_size == 0 || memcmp(body, data + start, body_size) == 0);
    }
    free(body);
    free(type);
    return 0;
}
