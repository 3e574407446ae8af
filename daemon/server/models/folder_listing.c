#include "daemon/server/models/folder_listing.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/clock.h"
#include "daemon/base/size.h"
#include "daemon/server/config/pipeline_file.h"
#include "daemon/server/config/settings.h"
#include "daemon/server/config/triton.h"
#include "proto/util/file.h"

#define SUFFIX ".onnx"
#define LAYOUTS                                                                                    \
    "a model is NAME" SUFFIX " or NAME/VERSION/model" SUFFIX ", with a VERSION such as 1"

enum {
    DATA_DEPTH = 2 /* of the folders in a version's folder that are looked into */
};

/* A folder of versions. */
struct model_folder {
    const char *name;
    const char *path;
    bool has_config;
    struct triton_config triton;
    const opd_error *fault; /* of its config.pbtxt */
    size_t first;           /* of its entries */
};

/* Failure is sticky. */
static void *need(struct listing *listing, void *memory)
{
    if (!memory) {
        opd_error_set(&listing->error, OPD_OVERLOADED, "out of memory");
    }
    return memory;
}

/* Empty after a failure. */
__attribute__((format(printf, 2, 3))) static const char *keep(struct listing *listing,
                                                              const char *format, ...)
{
    char text[2 * PATH_MAX];
    va_list arguments;

    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    const char *kept = need(listing, pool_string(&listing->pool, text));
    return kept ? kept : "";
}

static const opd_error *keep_error(struct listing *listing, const opd_error *error)
{
    return need(listing, pool_copy(&listing->pool, error, 1, sizeof *error));
}

static bool join(char path[PATH_MAX], const char *folder, const char *name, const char *ending)
{
    errno = ENAMETOOLONG;
    return snprintf(path, PATH_MAX, "%s/%s%s", folder, name, ending) < PATH_MAX;
}

static bool ends_in(const char *name, const char *ending)
{
    size_t size = strlen(name);

    return size > strlen(ending) && strcmp(name + size - strlen(ending), ending) == 0;
}

static DIR *open_folder(struct listing *listing, const char *path)
{
    file_set_watch_folder(&listing->files, path);
    return opendir(path);
}

/* The next name that is not hidden. NULL at the end, and then errno tells whether it failed. */
static const char *next_name(DIR *folder)
{
    struct dirent *entry;

    do {
        errno = 0;
        entry = readdir(folder);
    } while (entry && entry->d_name[0] == '.');
    return entry ? entry->d_name : NULL;
}

/* Warnings. */

static void warn(struct listing *listing, const char *name, const char *path, const char *why,
                 const char *real_path)
{
    struct listing_warning *grown =
        pool_grow(&listing->pool, listing->warnings, listing->warning_count, sizeof *grown);

    if (need(listing, grown)) {
        listing->warnings = grown;
        grown[listing->warning_count++] =
            (struct listing_warning){.name = keep(listing, "%s", name),
                                     .text = keep(listing, "ignoring %s: %s", path, why),
                                     .path = keep(listing, "%s", path),
                                     .real_path = real_path};
    }
}

static bool matches(const char *name, const char *pattern)
{
    return fnmatch(pattern, name, FNM_CASEFOLD | FNM_EXTMATCH) == 0;
}

/* Whoever saved a file like these believes that it holds. */
static void warn_if_unused(struct listing *listing, const char *name, const char *path)
{
    const char *file = strrchr(path, '/') + 1;
    bool is_settings = matches(file, "*.@(ini|cfg|conf|pbtxt)?(.*)");
    bool is_labels =
        matches(file, "@(*.label?(s)?(.*)|*.names|*@(label|class|synset)*.@(txt|csv))");
    char real[PATH_MAX];

    if (!(is_settings || is_labels) || matches(file, "*@(~|.old|.old.*|.bak|.orig)") ||
        !realpath(path, real)) {
        return;
    }
    warn(listing, name, path,
         is_settings ? "no loaded model has its settings there; they go in NAME.ini or "
                       "NAME/config.ini, and Triton's in NAME/" TRITON_CONFIG
                     : "no loaded model's settings name it; labels = FILE under [output] does",
         keep(listing, "%s", real));
}

/* Entries. */

/* Stamps are summed, so that the order of a folder does not matter. */
static void add_file(struct listing *listing, struct listing_entry *entry, const char *path,
                     bool is_own)
{
    const struct file_state *file = need(listing, file_set_add(&listing->files, path));
    struct file_list *files = &entry->files;
    const struct file_state **grown =
        pool_grow(&listing->pool, files->items, files->count, sizeof *grown);

    if (!file || !need(listing, grown)) {
        return;
    }
    files->items = grown;
    files->items[files->count++] = file;
    entry->stamp += file->stamp;
    if (is_own) {
        struct fingerprint *print = &entry->fingerprint;
        uint64_t time = (uint64_t)file->facts.st_mtim.tv_sec * NS_PER_SECOND +
                        (uint64_t)file->facts.st_mtim.tv_nsec;

        print->bytes = (int64_t)(((uint64_t)print->bytes + file->facts.st_size) & INT64_MAX);
        print->times = (int64_t)(((uint64_t)print->times + time) & INT64_MAX);
    }
}

/* NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it */
static void add_tree(struct listing *listing, struct listing_entry *entry, const char *folder,
                     int depth)
{
    DIR *entries = open_folder(listing, folder);

    if (!entries) {
        return;
    }
    for (const char *name = next_name(entries); name; name = next_name(entries)) {
        char path[PATH_MAX];
        struct stat file;

        if (!join(path, folder, name, "") || strcmp(path, entry->path) == 0) {
            continue;
        }
        if (stat(path, &file) != 0 || !S_ISDIR(file.st_mode)) {
            add_file(listing, entry, path, true);
            warn_if_unused(listing, entry->name, path);
        } else if (depth > 0) {
            add_tree(listing, entry, path, depth - 1);
        }
    }
    (void)closedir(entries);
}

static const opd_error *fault_of(struct listing *listing, const char *path)
{
    struct stat file;
    opd_error fault;

    if (stat(path, &file) != 0) {
        opd_error_set(&fault, file_status(errno), "cannot read %s: %s", path, strerror(errno));
    } else if (!S_ISREG(file.st_mode)) {
        opd_error_set(&fault, OPD_INVALID_ARGUMENT, "%s is not a regular file", path);
    } else {
        return NULL;
    }
    return keep_error(listing, &fault);
}

/* The result holds until the next call. NULL if out of memory. */
static struct listing_entry *add(struct listing *listing, const char *name, int64_t version,
                                 const char *path)
{
    struct listing_entry *grown =
        pool_grow(&listing->pool, listing->entries, listing->count, sizeof *grown);
    char settings[PATH_MAX];

    if (!need(listing, grown)) {
        return NULL;
    }
    listing->entries = grown;
    struct listing_entry *entry = &grown[listing->count++];
    *entry = (struct listing_entry){
        .name = keep(listing, "%s", name), .version = version, .path = keep(listing, "%s", path)};
    entry->is_pipeline = is_pipeline_file(path) || ends_in(path, "/" TRITON_CONFIG);
    add_file(listing, entry, path, true);
    entry->fault = fault_of(listing, path);
    for (size_t i = 0; i < SETTINGS_FILES; i++) {
        if (join(settings, listing->root, name, settings_endings[i])) {
            add_file(listing, entry, settings, false);
        }
    }
    entry->certain_files = entry->files.count;
    return entry;
}

static void add_unreadable(struct listing *listing, const char *name, const char *path)
{
    warn(listing, name, path, strerror(errno), NULL);
    listing->files.watches.partial = true;
    (void)add(listing, name, 0, path);
}

static void add_single(struct listing *listing, const char *file, const char *path)
{
    static const char *const data_endings[] = {".data", "_data"};
    char name[NAME_MAX + 1];
    char data[PATH_MAX];

    (void)snprintf(name, sizeof name, "%.*s", (int)(strrchr(file, '.') - file), file);
    struct listing_entry *entry = add(listing, name, 1, path);
    for (size_t i = 0; entry && i < COUNT_OF(data_endings); i++) {
        if (join(data, listing->root, file, data_endings[i])) {
            add_file(listing, entry, data, true);
        }
    }
}

/* 0 unless the name is a positive number, written plainly. */
static int64_t version_of(const char *name)
{
    size_t digits = strspn(name, "0123456789");

    return name[0] != '0' && name[digits] == '\0' && digits <= 18 ? strtoll(name, NULL, 10) : 0;
}

/* The file that makes a version, whose folder is `inner`. */
static bool find_model_file(char path[PATH_MAX], const struct model_folder *folder,
                            const char *inner, int64_t version)
{
    struct stat file;

    if (folder->triton.is_ensemble && version > 0) {
        return join(path, folder->path, TRITON_CONFIG, "");
    }
    /* Triton lets a folder of that name hold the file and its external data. */
    return (join(path, inner, "model", PIPELINE_SUFFIX) && lstat(path, &file) == 0) ||
           (join(path, inner, folder->triton.model_file, "/model" SUFFIX) &&
            lstat(path, &file) == 0) ||
           join(path, inner, folder->triton.model_file, "");
}

static void refuse_both_kinds(struct listing *listing, struct listing_entry *entry,
                              const char *inner, const char *model_file)
{
    char path[PATH_MAX];
    struct stat file;
    opd_error fault;

    if (is_pipeline_file(entry->path) && join(path, inner, model_file, "") &&
        strcmp(path, entry->path) != 0 && lstat(path, &file) == 0) {
        opd_error_set(&fault, OPD_INVALID_ARGUMENT, "%s and %s are both this version; remove one",
                      entry->path, path);
        entry->fault = keep_error(listing, &fault);
    }
}

/* Triton tells a back end by its file too, where config.pbtxt names none. NULL if there is none. */
static const opd_error *find_foreign_file(struct listing *listing, const char *inner)
{
    static const char *const endings[] = {".py",         ".plan",     ".pt",
                                          ".savedmodel", ".graphdef", ".xml"};
    char path[PATH_MAX];
    struct stat file;
    opd_error fault;

    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        if (join(path, inner, "model", endings[i]) && lstat(path, &file) == 0) {
            opd_error_set(&fault, OPD_UNSUPPORTED,
                          "%s is for another back end, and opd serves only ONNX files", path);
            return keep_error(listing, &fault);
        }
    }
    return NULL;
}

static void add_version(struct listing *listing, const struct model_folder *folder,
                        const char *child)
{
    int64_t version = version_of(child);
    char inner[PATH_MAX];
    char path[PATH_MAX];
    struct stat link;

    if (!join(inner, folder->path, child, "") || !find_model_file(path, folder, inner, version)) {
        return;
    }
    if (version > 0) {
        file_set_watch_folder(&listing->files, inner);
    }
    bool present = lstat(path, &link) == 0;
    bool is_closed = !present && errno != ENOENT && errno != ENOTDIR;
    const opd_error *fault = folder->fault;

    if (version > 0 && !present && !fault && folder->has_config) {
        fault = find_foreign_file(listing, inner);
    }
    if (version > 0 && (present || fault)) {
        struct listing_entry *entry = add(listing, folder->name, version, path);

        if (entry) {
            entry->fault = fault ? fault : entry->fault;
            entry->is_foreign = !present && fault->status == OPD_UNSUPPORTED;
            add_tree(listing, entry, inner, DATA_DEPTH);
            refuse_both_kinds(listing, entry, inner, folder->triton.model_file);
        }
    } else if (version > 0 && is_closed) {
        add_unreadable(listing, folder->name, inner);
    } else if (present || version > 0 || ends_in(child, SUFFIX) ||
               ends_in(child, PIPELINE_SUFFIX)) {
        warn(listing, folder->name, inner, LAYOUTS, NULL);
    } else {
        warn_if_unused(listing, folder->name, inner);
    }
}

static int compare_entries(const void *left, const void *right)
{
    const struct listing_entry *a = left;
    const struct listing_entry *b = right;
    int order = strcmp(a->name, b->name);

    if (order == 0 && a->version != b->version) {
        return a->version > b->version ? -1 : 1;
    }
    return order ? order : strcmp(a->path, b->path);
}

/* A version that the policy names and the folder lacks is listed, so that it fails by name. */
static void apply_policy(struct listing *listing, const struct model_folder *folder)
{
    const struct triton_config *triton = &folder->triton;
    size_t found = listing->count - folder->first;

    if (found > 0) {
        qsort(listing->entries + folder->first, found, sizeof *listing->entries, compare_entries);
    }
    listing->count = folder->first;
    for (size_t i = 0; i < found; i++) {
        const struct listing_entry *entry = &listing->entries[folder->first + i];

        if (entry->version == 0 || triton_serves(triton, entry->version, i)) {
            listing->entries[listing->count++] = *entry;
        }
    }
    for (size_t i = 0; i < triton->version_count; i++) {
        size_t count = listing->count - folder->first;
        struct listing_versions listed = {count ? &listing->entries[folder->first] : NULL, count};

        if (!versions_find(listed, triton->versions[i])) {
            (void)add(listing, folder->name, triton->versions[i],
                      keep(listing, "%s/%" PRId64 "/%s", folder->path, triton->versions[i],
                           triton->model_file));
        }
    }
}

static void read_triton_config(struct listing *listing, struct model_folder *folder)
{
    char path[PATH_MAX];
    opd_error fault;

    folder->triton = triton_defaults;
    if (!join(path, folder->path, TRITON_CONFIG, "")) {
        return;
    }
    const struct file_state *file = need(listing, file_set_add(&listing->files, path));
    folder->has_config = file && file->stamp != 0;
    listing->is_repository |= folder->has_config;
    if (folder->has_config && triton_read(&folder->triton, path, &listing->pool, &fault)) {
        folder->fault = keep_error(listing, &fault);
    }
}

static void add_versions(struct listing *listing, const char *name, const char *path)
{
    struct model_folder folder = {.name = name, .path = path, .first = listing->count};
    DIR *entries = open_folder(listing, path);

    if (!entries) {
        add_unreadable(listing, name, path);
        return;
    }
    read_triton_config(listing, &folder);
    for (const char *child = next_name(entries); child; child = next_name(entries)) {
        add_version(listing, &folder, child);
    }
    if (errno != 0) {
        add_unreadable(listing, name, path);
    }
    (void)closedir(entries);
    /* An ensemble's version folder is empty, so git and many archives drop it. */
    if (folder.triton.is_ensemble && listing->count == folder.first) {
        add_version(listing, &folder, "1");
    }
    apply_policy(listing, &folder);
}

static void add_child(struct listing *listing, const char *name)
{
    char path[PATH_MAX];
    struct stat file;

    if (!join(path, listing->root, name, "")) {
        return;
    }
    bool known = stat(path, &file) == 0;
    if (known && S_ISDIR(file.st_mode)) {
        add_versions(listing, name, path);
    } else if (ends_in(name, SUFFIX) || ends_in(name, PIPELINE_SUFFIX)) {
        add_single(listing, name, path);
    } else if (!known && errno != ENOENT) {
        add_unreadable(listing, name, path);
    } else if (!known) {
        file_set_watch_folder(&listing->files, path); /* a link to a folder that is yet to come */
    } else if (matches(name, "*@(" SUFFIX "|" PIPELINE_SUFFIX ")")) {
        warn(listing, name, path, LAYOUTS, NULL);
    } else {
        const char *dot = strrchr(name, '.');

        warn_if_unused(listing, dot ? keep(listing, "%.*s", (int)(dot - name), name) : name, path);
    }
}

/* Sorts the entries, and makes one of two that claim the same version. */
static void put_in_order(struct listing *listing)
{
    size_t kept = 0;
    opd_error fault;

    qsort(listing->entries, listing->count, sizeof *listing->entries, compare_entries);
    for (size_t i = 0; i < listing->count; i++) {
        struct listing_entry entry = listing->entries[i];
        struct listing_entry *last = kept ? &listing->entries[kept - 1] : NULL;

        if (last && last->version == entry.version && strcmp(last->name, entry.name) == 0) {
            opd_error_set(&fault, OPD_INVALID_ARGUMENT, "%s and %s are both version 1; remove one",
                          last->path, entry.path);
            last->fault = keep_error(listing, &fault);
            last->stamp += entry.stamp;
        } else {
            listing->entries[kept++] = entry;
        }
    }
    listing->count = kept;
}

void listing_init(struct listing *listing, int inotify)
{
    *listing = (struct listing){0};
    file_set_init(&listing->files, inotify);
}

void listing_fini(struct listing *listing, const struct listing *next)
{
    file_set_fini(&listing->files, next ? &next->files : NULL);
    pool_fini(&listing->pool);
    listing_init(listing, listing->files.watches.fd);
}

void listing_track(struct listing *listing, const char *path)
{
    const char **grown =
        pool_grow(&listing->pool, listing->tracked, listing->tracked_count, sizeof *grown);

    if (need(listing, grown)) {
        listing->tracked = grown;
        grown[listing->tracked_count++] = keep(listing, "%s", path);
    }
}

void listing_read(struct listing *listing, const char *folder)
{
    char root[PATH_MAX];

    file_set_watch_folder(&listing->files, folder);
    DIR *entries = realpath(folder, root) ? open_folder(listing, root) : NULL;
    if (entries) {
        listing->root = listing->files.root = keep(listing, "%s", root);
        for (const char *name = next_name(entries); name; name = next_name(entries)) {
            add_child(listing, name);
        }
    }
    if (!entries || errno != 0) {
        opd_error_set(&listing->error, OPD_UNAVAILABLE, "cannot read the models folder %s: %s",
                      folder, strerror(errno));
    }
    if (entries) {
        (void)closedir(entries);
    }
    for (size_t i = 0; i < listing->tracked_count; i++) {
        (void)file_set_add(&listing->files, listing->tracked[i]);
    }
    file_set_add_temporaries(&listing->files);
    (void)need(listing, listing->files.failed ? NULL : listing);
    if (listing->error.status == OPD_OK && listing->count > 0) {
        put_in_order(listing);
    }
    if (listing->error.status != OPD_OK) {
        listing->count = 0;
        listing->warning_count = 0;
    }
}

struct listing_versions listing_find(const struct listing *listing, const char *name)
{
    size_t first = 0;
    size_t count = 0;

    for (size_t end = listing->count; first < end;) {
        size_t middle = first + (end - first) / 2;

        if (strcmp(listing->entries[middle].name, name) < 0) {
            first = middle + 1;
        } else {
            end = middle;
        }
    }
    while (first + count < listing->count &&
           strcmp(listing->entries[first + count].name, name) == 0) {
        count++;
    }
    return (struct listing_versions){count ? &listing->entries[first] : NULL, count};
}

const struct listing_entry *versions_find(struct listing_versions versions, int64_t version)
{
    for (size_t i = 0; i < versions.count; i++) {
        if (versions.entries[i].version == version) {
            return &versions.entries[i];
        }
    }
    return NULL;
}
