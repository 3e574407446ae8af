/* Makes and removes folders. */
#ifndef PROTO_UTIL_FOLDER_H
#define PROTO_UTIL_FOLDER_H

/* Like mkdir -p, for this user alone. The caller finds out whether it worked. */
void folder_make(const char *path);

/* Removes a file or a whole folder, following no link. */
void tree_remove(const char *path);

#endif
