/* Who may do what.
 *
 * With a token file, every request but `health` needs a token. Admin methods also need a peer that
 * is root or the daemon's own user, or else an admin token. */
#ifndef SERVER_CORE_ACCESS_H
#define SERVER_CORE_ACCESS_H

#include <sys/socket.h>

#include "daemon/server/config/config.h"
#include "proto/messages/request.h"

enum access_right {
    RIGHT_NONE,
    RIGHT_USE,
    RIGHT_LOAD, /* no token has just this: it is one of its neighbours, as --allow-load says */
    RIGHT_ADMIN,
};

/* Zeroed, it asks for no token. */
struct access {
    bool needs_token;
    bool users_load;
    struct token *tokens;
    size_t count;
};

/* Reads the token files, again if it has before. Even after a failure, exactly those tokens hold
 * that could be read now. */
opd_status access_load(struct access *access, const struct config *config, opd_error *error);
void access_fini(struct access *access);

/* `token` may be NULL. `trusted` is what access_trusts_peer() said of the connection. */
opd_status access_check(const struct access *access, enum access_right needed, const char *token,
                        bool trusted, opd_error *error);
bool access_is_admin(const struct access *access, const char *token, bool trusted);

enum access_right access_right_for(enum method method);

/* access_check() for a request, whose token it then overwrites in its message, since workers read
 * that. */
opd_status access_check_request(const struct access *access, const struct request *request,
                                bool trusted, opd_error *error);

/* Whether the other end of a Unix socket is root or this process's user. */
bool access_trusts_peer(int descriptor);

/* Whether only this machine can reach the address. */
bool access_is_local(const struct sockaddr *address);

/* Refuses to listen where other machines could connect unchecked, unless that was asked for. */
opd_status access_check_address(const struct config *config, const struct sockaddr *address,
                                opd_error *error);

#endif
