#include "daemon/server/models/file_set.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "daemon/base/dependencies.h"

/* Vim and nano hold theirs for as long as the file is being edited. */
#define SWAP_FILES ".*.sw?"

void file_set_init(struct file_set *set, int inotify)
{
    *set = (struct file_set){.watches.fd = inotify};
}

void file_set_fini(struct file_set *set, const struct file_set *next)
{
    watch_set_fini(&set->watches, next ? &next->watches : NULL);
    map_fini(&set->by_path);
    pool_fini(&set->pool);
    file_set_init(set, set->watches.fd);
}

static size_t known_part(const struct file_set *set, const char *path)
{
    size_t length = set->root ? strlen(set->root) : 0;

    return length && strncmp(path, set->root, length) == 0 && path[length] == '/' ? length : 0;
}

/* The kernel refuses a read lease on a file that is open for writing. Unlike inotify, that shows
 * writers that came before the watch, but only the file's owner and root may ask. */
static void ask_for_writers(struct file_state *file)
{
    int descriptor = open(file->path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);

    if (descriptor < 0) {
        return;
    }
    off_t hole = lseek(descriptor, 0, SEEK_HOLE);
    file->has_holes = hole >= 0 && hole < file->facts.st_size;

    /* A writer that comes meanwhile raises a signal, and this one is ignored. */
    if (fcntl(descriptor, F_SETSIG, SIGURG) == 0) {
        bool granted = fcntl(descriptor, F_SETLEASE, F_RDLCK) == 0;

        file->is_open = !granted && errno == EAGAIN;
        file->has_answer = granted || file->is_open;
        (void)fcntl(descriptor, F_SETLEASE, F_UNLCK);
    }
    (void)close(descriptor);
}

struct file_state *file_set_add(struct file_set *set, const char *path)
{
    struct file_state *file = map_find(&set->by_path, path, strlen(path));

    if (file) {
        return file;
    }
    const char *kept = pool_string(&set->pool, path);
    file = kept ? pool_allocate(&set->pool, 1, sizeof *file) : NULL;
    if (!file || !map_put(&set->by_path, kept, strlen(kept), file)) {
        set->failed = true;
        return NULL;
    }
    file->path = kept;
    file->next = set->first;
    set->first = file;
    file->watch = watch_set_add_file(&set->watches, path, known_part(set, path));
    file->stamp = file_stamp(path, &file->facts);
    file->is_local = S_ISREG(file->facts.st_mode) && file_is_local(path);
    if (file->is_local) {
        ask_for_writers(file);
    }
    return file;
}

void file_set_watch_folder(struct file_set *set, const char *path)
{
    (void)watch_set_add(&set->watches, path, known_part(set, path));
}

const struct file_state *file_set_find(const struct file_set *set, const char *path)
{
    return map_find(&set->by_path, path, strlen(path));
}

/* Such as m.onnx, for rsync's .m.onnx.Ab12Cd or a browser's m.onnx.part. `folder` ends in "/". */
static struct file_state *find_original(const struct file_set *set, const char *folder,
                                        const char *name)
{
    char path[PATH_MAX];
    struct file_state *original = NULL;

    if (fnmatch(SWAP_FILES, name, 0) == 0 ||
        snprintf(path, sizeof path, "%s%s", folder, name + (name[0] == '.')) >= PATH_MAX) {
        return NULL;
    }
    for (size_t end = strlen(path); !original && end > strlen(folder); end--) {
        if (strchr(".~", path[end])) {
            original = map_find(&set->by_path, path, end);
        }
    }
    return original;
}

static void add_temporaries_in(struct file_set *set, const char *folder)
{
    file_set_watch_folder(set, folder);
    DIR *entries = opendir(folder);

    if (!entries) {
        return;
    }
    for (const struct dirent *entry; (entry = readdir(entries));) {
        char path[PATH_MAX];

        if (snprintf(path, sizeof path, "%s%s", folder, entry->d_name) >= PATH_MAX ||
            file_set_find(set, path)) {
            continue;
        }
        struct file_state *original = find_original(set, folder, entry->d_name);
        struct file_state *temporary = original ? file_set_add(set, path) : NULL;
        if (temporary) {
            temporary->next_temporary = original->temporaries;
            original->temporaries = temporary;
        }
    }
    (void)closedir(entries);
}

void file_set_add_temporaries(struct file_set *set)
{
    struct map visited = {0};

    for (struct file_state *file = set->first; file && !set->failed; file = file->next) {
        const char *name = strrchr(file->path, '/');
        size_t length = name ? (size_t)(name + 1 - file->path) : 0;
        char folder[PATH_MAX];

        if (length > 0 && !map_find(&visited, file->path, length)) {
            set->failed |= !map_put(&visited, file->path, length, file);
            (void)snprintf(folder, sizeof folder, "%.*s", (int)length, file->path);
            add_temporaries_in(set, folder);
        }
    }
    map_fini(&visited);
}

enum file_writer file_writer(const struct file_state *file, const struct fs_events *events)
{
    if (!S_ISREG(file->facts.st_mode) || file->has_answer) {
        return file->is_open ? WRITER_OPEN : WRITER_NONE;
    }
    enum file_writer writer = fs_events_writer(events, &file->watch, &file->facts);
    /* Holes suggest a writer that sized its file before the watch began, as in a new folder. */
    bool may_hide_one = !file->is_local || file->has_holes;
    return writer == WRITER_NONE && may_hide_one ? WRITER_UNKNOWN : writer;
}
