/* Where a daemon that was given no address listens, and so where clients look for it. */
#ifndef PROTO_UTIL_ADDRESS_H
#define PROTO_UTIL_ADDRESS_H

#include <opd/types.h>

#define ADDRESS_SERVICE "ipc:///run/opd/opd.sock" /* where the system service listens */

/* This user's folder for sockets: $XDG_RUNTIME_DIR/opd, or else /tmp/opd-UID. It may be absent,
 * unless `create` is set. Fails if it exists and someone else could have put a socket there. */
opd_status address_folder(char *path, size_t capacity, bool create, opd_error *error);

/* ipc://FOLDER/opd.sock. OPD_URL is for clients alone, and is not read here. */
opd_status address_default(char *url, size_t capacity, opd_error *error);

/* For clients: this user's default if its socket exists; or else `service`, an ipc:// URL, if that
 * one does or may; or else this user's default all the same. */
opd_status address_find(char *url, size_t capacity, const char *service, opd_error *error);

#endif
