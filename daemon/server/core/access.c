#include "daemon/server/core/access.h"

#include <ctype.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/text.h"
#include "proto/util/textfile.h"

enum {
    MAX_TOKENS = 256,
    SHORTEST_SAFE_TOKEN = 16,
};

struct token {
    char text[REQUEST_MAX_TEXT + 1]; /* padded with zeros */
    enum access_right right;
};

struct reading {
    struct access *access;
    enum access_right right;
    const char *path;
    opd_error fault; /* the first, in either file */
};

/* No message shows the line, which may be most of a secret. */
static opd_status add_token(const struct reading *reading, const char *line, int number,
                            opd_error *error)
{
    struct access *access = reading->access;
    size_t length = 0;

    if (strchr(" #", line[0])) {
        return OPD_OK;
    }
    while (isgraph((unsigned char)line[length])) {
        length++;
    }
    if (line[length] || length > REQUEST_MAX_TEXT) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "a token is one word of at most %d ASCII characters", REQUEST_MAX_TEXT);
    }
    if (access->count == MAX_TOKENS) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "there may be at most %d tokens", MAX_TOKENS);
    }
    if (length < SHORTEST_SAFE_TOKEN) {
        log_warning(
            "%s:%d: the token is short enough to guess; make one with: openssl rand -hex 32",
            reading->path, number);
    }
    memcpy(access->tokens[access->count].text, line, length);
    access->tokens[access->count++].right = reading->right;
    return OPD_OK;
}

/* A faulty line costs no other line its token. */
static opd_status read_line(void *context, const char *line, int number, opd_error *error)
{
    struct reading *reading = context;

    if (add_token(reading, line, number, error) && !reading->fault.status) {
        (void)error_prefix(error, "%s:%d: ", reading->path, number);
        reading->fault = *error;
    }
    return OPD_OK;
}

static void read_tokens(struct reading *reading, const char *path, enum access_right right)
{
    size_t before = reading->access->count;
    opd_error error;

    reading->path = path;
    reading->right = right;
    if (path && textfile_read(path, read_line, reading, &error) && !reading->fault.status) {
        reading->fault = error;
    }
    if (path && reading->access->count == before && !reading->fault.status) {
        log_warning("%s holds no token", path);
    }
}

opd_status access_load(struct access *access, const struct config *config, opd_error *error)
{
    struct reading reading = {.access = access};

    access_fini(access);
    access->needs_token = config->token_file != NULL;
    access->users_load = config->allow_load;
    if (!config->token_file && !config->admin_token_file) {
        return OPD_OK;
    }
    access->tokens = calloc(MAX_TOKENS, sizeof *access->tokens);
    if (!access->tokens) {
        return OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
    }
    read_tokens(&reading, config->token_file, RIGHT_USE);
    read_tokens(&reading, config->admin_token_file, RIGHT_ADMIN);
    if (reading.fault.status) {
        *error = reading.fault;
        return error->status;
    }
    if (access->needs_token && access->count == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "no client can use the daemon until %s has a token", config->token_file);
    }
    return OPD_OK;
}

void access_fini(struct access *access)
{
    free(access->tokens);
    *access = (struct access){0};
}

/* Takes a time that depends only on the length of `text` and on the number of tokens. */
static enum access_right right_of(const struct access *access, const char *text)
{
    size_t length = strlen(text);
    unsigned rights = 0;

    for (size_t i = 0; length <= REQUEST_MAX_TEXT && i < access->count; i++) {
        const volatile char *secret = access->tokens[i].text;
        unsigned difference = 0;

        for (size_t at = 0; at <= length; at++) {
            difference |= (unsigned char)(secret[at] ^ text[at]);
        }
        rights |= (unsigned)(difference == 0) << access->tokens[i].right;
    }
    return rights >> RIGHT_ADMIN ? RIGHT_ADMIN : rights ? RIGHT_USE : RIGHT_NONE;
}

bool access_is_admin(const struct access *access, const char *token, bool trusted)
{
    return trusted || (token && right_of(access, token) == RIGHT_ADMIN);
}

opd_status access_check(const struct access *access, enum access_right needed, const char *token,
                        bool trusted, opd_error *error)
{
    enum access_right right = token ? right_of(access, token) : RIGHT_NONE;

    if (needed != RIGHT_NONE && right == RIGHT_NONE && access->needs_token) {
        return OPD_FAIL(error, OPD_PERMISSION_DENIED,
                        token ? "the token is not one of this daemon's"
                              : "this daemon needs a token, and the request has none");
    }
    if (needed > (access->users_load ? RIGHT_LOAD : RIGHT_USE) && right != RIGHT_ADMIN &&
        !trusted) {
        return OPD_FAIL(error, OPD_PERMISSION_DENIED,
                        "this needs an admin token (--admin-token-file), or an ipc:// connection "
                        "from root or from the daemon's own user%s",
                        needed == RIGHT_LOAD ? ", or else --allow-load" : "");
    }
    return OPD_OK;
}

enum access_right access_right_for(enum method method)
{
    switch (method) {
    case METHOD_HEALTH:
    case METHOD_CANCEL: /* it reaches only its own connection's requests */
        return RIGHT_NONE;
    case METHOD_LOAD:
    case METHOD_UNLOAD:
        return RIGHT_LOAD;
    case METHOD_TUNE:
        return RIGHT_ADMIN;
    default:
        return RIGHT_USE;
    }
}

opd_status access_check_request(const struct access *access, const struct request *request,
                                bool trusted, opd_error *error)
{
    if (request->token) {
        const msgpack_object_str *sent = &unpack_find(&request->unpacked.data, "token")->via.str;

        memset((char *)sent->ptr, '*', sent->size);
    }
    return access_check(access, access_right_for(request->method), request->token, trusted, error);
}

bool access_trusts_peer(int descriptor)
{
    struct ucred peer;
    socklen_t size = sizeof peer;

    /* TCP sockets answer too, with no user. */
    return getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
           (peer.uid == 0 || peer.uid == geteuid());
}

bool access_is_local(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET) {
        return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 ==
               IN_LOOPBACKNET;
    }
    if (address->sa_family == AF_INET6) {
        const struct in6_addr *host = &((const struct sockaddr_in6 *)address)->sin6_addr;

        return IN6_IS_ADDR_LOOPBACK(host) ||
               (IN6_IS_ADDR_V4MAPPED(host) && host->s6_addr[12] == IN_LOOPBACKNET);
    }
    return address->sa_family == AF_UNIX;
}

opd_status access_check_address(const struct config *config, const struct sockaddr *address,
                                opd_error *error)
{
    if (access_is_local(address) || config->token_file || config->allow_anonymous) {
        return OPD_OK;
    }
    return OPD_FAIL(error, OPD_PERMISSION_DENIED,
                    "other machines could use the daemon unchecked; give --token-file, or "
                    "--allow-anonymous if the network is trusted");
}
