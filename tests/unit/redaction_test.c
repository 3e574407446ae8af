#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include <cmocka.h>

#include "daemon/server/core/redaction.h"

static void no_folder_is_shown(void **state)
{
    static const struct redaction redaction = {.folders = {"/srv/my models/"}, .count = 1};
    static const char *const cases[][2] = {
        {"/srv/my models/a/config.ini:1: bad", "a/config.ini:1: bad"},
        {"cannot read /data/x.bin: not an N/A", "cannot read x.bin: not an N/A"},
        {"cannot read /home/Ann Lee/x.bin: gone", "cannot read x.bin: gone"},
        {"/Ann's files (old), 2/a b/c d.ini:3: bad", "c d.ini:3: bad"},
        {"/a b/one and /c d/two differ; use x/y", "one and two differ; use x/y"},
        {"(/a b/c) in node \"/layer 1/Conv\"", "(c) in node \"/layer 1/Conv\""},
        {"send it to /classify in place of /infer", "send it to /classify in place of /infer"},
        {"models are under /v2/models/NAME", "models are under /v2/models/NAME"},
    };
    char text[100];

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        (void)snprintf(text, sizeof text, "%s", cases[i][0]);
        redact_text(&redaction, text);
        assert_string_equal(text, cases[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(no_folder_is_shown)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
