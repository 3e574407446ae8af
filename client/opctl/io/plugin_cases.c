#include "client/opctl/io/plugin_cases.h"

#include "client/opctl/io/files.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"
#include "proto/msgpack/pack.h"

#include <dirent.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    HIGHEST_NUMBER = 99, /* of an input or an output */
    DEEPEST_JSON = 3,    /* the node, its attrs, and a list */
};

static bool exists(const char *path)
{
    return access(path, F_OK) == 0;
}

static void pack_file(struct pack *pack, const char *key, const char *path)
{
    opd_tensor tensor = file_load_tensor(path);
    opd_tensor dense;
    opd_error error;

    fail_unless_ok(opd_tensor_init(&dense, NULL, tensor.dtype, tensor.rank, tensor.shape,
                                   OPD_CONTIGUOUS, &error),
                   &error, path);
    dense.data = must_have(pack_dense_tensor(pack, key, &dense));
    fail_unless_ok(opd_tensor_copy(&dense, &tensor, &error), &error, path);
}

static const char *numbered(const char *folder, const char *kind, int number)
{
    return arena_text("%s/%s_%d.npy", folder, kind, number);
}

/* A gap among the inputs is one that is left out. */
static void pack_files(struct pack *pack, const char *folder, const char *kind)
{
    bool outputs = strcmp(kind, "output") == 0;
    int last = HIGHEST_NUMBER;

    while (last >= outputs && !exists(numbered(folder, kind, last))) {
        last--;
    }
    pack_array(pack, arena_text("%ss", kind));
    for (int number = 0; number <= last; number++) {
        if (outputs || exists(numbered(folder, kind, number))) {
            pack_file(pack, NULL, numbered(folder, kind, number));
        } else {
            pack_nil(pack, NULL);
        }
    }
    pack_end(pack);
}

static void pack_json(struct pack *pack, const char *key, json_t *value, const char *folder,
                      int depth)
{
    const char *text = json_string_value(value);
    const char *name;
    size_t index;
    json_t *item;

    if (depth > DEEPEST_JSON) {
        fail(OPD_INVALID_ARGUMENT, "%s/case.json: a list may hold only numbers or strings", folder);
    }
    if (json_is_object(value)) {
        pack_map(pack, key);
        json_object_foreach (value, name, item) {
            pack_json(pack, name, item, folder, depth + 1);
        }
        pack_end(pack);
    } else if (json_is_array(value)) {
        pack_array(pack, key);
        json_array_foreach (value, index, item) {
            pack_json(pack, NULL, item, folder, depth + 1);
        }
        pack_end(pack);
    } else if (json_is_real(value)) {
        pack_double(pack, key, json_real_value(value));
    } else if (json_is_integer(value) || json_is_boolean(value)) {
        pack_int(pack, key, json_is_true(value) ? 1 : json_integer_value(value));
    } else if (text && text[0] == '@') {
        pack_file(pack, key, arena_text("%s/%s", folder, text + 1));
    } else {
        pack_string(pack, key, text);
    }
}

static void pack_case(struct pack *pack, const char *folder, const char *name)
{
    const char *path = arena_text("%s/case.json", folder);
    json_error_t error;

    pack_map(pack, NULL);
    pack_string(pack, "name", name);
    if (exists(path)) {
        json_auto_t *node = json_load_file(path, JSON_REJECT_DUPLICATES, &error);

        if (!json_is_object(node)) {
            fail(OPD_INVALID_ARGUMENT, "%s: %s", path, node ? "expected an object" : error.text);
        }
        pack_json(pack, "node", node, folder, 0);
    }
    pack_files(pack, folder, "input");
    pack_files(pack, folder, "output");
    pack_end(pack);
}

static void pack_folder(struct pack *pack, const char *folder)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, NULL, alphasort);
    bool found = false;

    if (count < 0) {
        fail(OPD_NOT_FOUND, "cannot read %s: %s", folder, strerror(errno));
    }
    arena_adopt(entries);
    for (int i = 0; i < count; i++) {
        const char *name = ((struct dirent *)arena_adopt(entries[i]))->d_name;
        const char *path = arena_text("%s/%s", folder, name);
        struct stat status;

        if (name[0] != '.' && stat(path, &status) == 0 && S_ISDIR(status.st_mode)) {
            pack_case(pack, path, name);
            found = true;
        }
    }
    if (!found) {
        fail(OPD_NOT_FOUND, "%s holds no case; expected folders with input_0.npy and output_0.npy",
             folder);
    }
}

const char *plugin_cases_pack(const char *folder)
{
    int file = memfd_create("cases", 0);
    struct pack pack;

    pack_init(&pack);
    pack_map(&pack, NULL);
    pack_array(&pack, "cases");
    pack_folder(&pack, folder);
    pack_end(&pack);
    pack_end(&pack);
    if (file < 0 || pack.failed || write(file, pack.data, pack.size) != (ssize_t)pack.size) {
        fail(OPD_TOO_LARGE, "the cases in %s do not fit in memory", folder);
    }
    pack_fini(&pack);
    return arena_text("/proc/self/fd/%d", file);
}
