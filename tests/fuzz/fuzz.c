#include "tests/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/util/folder.h"

static char folder[PATH_MAX / 2];

void fuzz_fail(const char *condition, const char *file, int line)
{
    (void)fprintf(stderr, "%s:%d: broken: %s\n", file, line, condition);
    abort();
}

opd_status fuzz_check(opd_status status, const opd_error *error)
{
    if (status == OPD_INTERNAL) {
        (void)fprintf(stderr, "internal: %s\n", error->message);
    }
    REQUIRE(status != OPD_INTERNAL);
    REQUIRE(status == OPD_OK || (error->status == status && strlen(error->message) > 0));
    return status;
}

void *fuzz_copy(const void *data, size_t size)
{
    void *copy = malloc(size); /* NOLINT(*UnixAPI): ASan's takes 0 */

    REQUIRE(copy);
    return memcpy(copy, data, size);
}

static void remove_folder(void)
{
    tree_remove(folder);
}

const char *fuzz_folder(void)
{
    if (!folder[0]) {
        const char *parent = getenv("TMPDIR");

        (void)snprintf(folder, sizeof folder, "%s/opd-fuzz-XXXXXX", parent ? parent : P_tmpdir);
        REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
    }
    return folder;
}

void fuzz_write(char path[static PATH_MAX], const char *name, const void *data, size_t size)
{
    (void)snprintf(path, PATH_MAX, "%s/%s", fuzz_folder(), name);
    (void)remove(path); /* some file systems flush a file that is truncated and written again */

    FILE *file = fopen(path, "wbe");
    REQUIRE(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
}
