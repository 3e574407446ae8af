#include "client/opctl/io/result_files.h"

#include "client/opctl/util/arena.h"
#include "client/opctl/util/json.h"
#include "client/opctl/util/report.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

/* The same for all paths of one file. NULL if there is none. */
static const char *identity_of(const char *path)
{
    struct stat status;

    return stat(path, &status) == 0
               ? arena_text("%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino)
               : NULL;
}

static const char *stem_of(const char *path)
{
    const char *slash = strrchr(path, '/');
    const char *name = strcmp(path, "-") == 0 ? "stdin" : slash ? slash + 1 : path;
    const char *dot = strrchr(name, '.');

    return dot && dot > name ? arena_text("%.*s", (int)(dot - name), name) : name;
}

/* `taken` has the images' identities and the results' paths, and `tries` counts by stem. */
static const char *name_one(const char *folder, const char *image, const char *ending,
                            json_t *taken, json_t *tries)
{
    const char *stem = stem_of(image);

    for (;;) {
        json_int_t number = json_integer_value(json_object_get(tries, stem)) + 1;
        const char *path =
            arena_text("%s/%s%s%s", folder, stem,
                       number > 1 ? arena_text("-%lld", (long long)number) : "", ending);
        const char *identity = identity_of(path);

        if (json_object_set_new_nocheck(tries, stem, json_integer(number)) != 0) {
            fail_out_of_memory();
        }
        if (!json_object_get(taken, path) && !(identity && json_object_get(taken, identity))) {
            return path;
        }
    }
}

static void take(json_t *taken, const char *key)
{
    if (key && json_object_set_new_nocheck(taken, key, json_true()) != 0) {
        fail_out_of_memory();
    }
}

const char **result_files_name(const char *folder, const struct words *images, const char *ending)
{
    const char **paths = arena_array(images->count, sizeof *paths);
    json_auto_t *taken = json_object();
    json_auto_t *tries = json_object();

    if (mkdir(folder, 0777) != 0 && errno != EEXIST) {
        fail(OPD_INVALID_ARGUMENT, "cannot create %s: %s", folder, strerror(errno));
    }
    for (size_t i = 0; i < images->count; i++) {
        take(taken, identity_of(images->items[i]));
    }
    for (size_t i = 0; i < images->count; i++) {
        paths[i] = name_one(folder, images->items[i], ending, taken, tries);
        take(taken, paths[i]);
    }
    return paths;
}
