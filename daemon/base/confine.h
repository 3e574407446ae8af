/* Where the files that a model names may lie: its external data, and its labels. A model must not
 * be a way to read any file that the daemon can.
 *
 * A file's folders are that of its path as given, and that of each symbolic link on the way to the
 * real file. That covers a Hugging Face cache, which links all files into one folder of blobs. */
#ifndef BASE_CONFINE_H
#define BASE_CONFINE_H

#include <limits.h>
#include <stdbool.h>

/* Goes through a file's folders. */
struct link_walk {
    char file[PATH_MAX]; /* the next step on the way; "" after the real file */
    char folder[PATH_MAX];
    int links;
};

void link_walk_init(struct link_walk *walk, const char *path);

/* Sets `folder` to the real path of the next one. */
bool link_walk_next(struct link_walk *walk);

/* Whether a real path lies under `root`, or under one of the folders of `file`. Either may be NULL.
 */
bool path_is_confined(const char *real, const char *root, const char *file);

/* Whether it is absolute, or has a ".." in it. */
bool path_leaves_folder(const char *path);

#endif
