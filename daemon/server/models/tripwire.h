/* Tells that something under a path may have changed, by inotify. One thread may use it at a time.
 */
#ifndef SERVER_MODELS_TRIPWIRE_H
#define SERVER_MODELS_TRIPWIRE_H

#include <stdbool.h>

struct tripwire {
    int fd;     /* readable once it has tripped; -1 without inotify */
    bool whole; /* false if a change could pass unseen, as on a network file system */
    int first;  /* the watches in use */
    int last;
};

void tripwire_init(struct tripwire *wire);
void tripwire_fini(struct tripwire *wire);

/* Covers nothing any more, and has not tripped. */
void tripwire_clear(struct tripwire *wire);

/* Covers the path, which need not exist, each folder and link on the way to it, and `depth` levels
 * of folders in it, without hidden names. */
void tripwire_cover(struct tripwire *wire, const char *path, int depth);

/* Whether it has tripped since the last call. */
bool tripwire_reset(struct tripwire *wire);

#endif
