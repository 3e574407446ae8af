/* Mutual TLS between opd and a relay, on a socket that does not block. */
#ifndef LINK_TLS_H
#define LINK_TLS_H

#include <opd/types.h>

#define TLS_SCHEME "tls+tcp://"

struct tls_address {
    char host[256]; /* without brackets */
    char port[6];
};

/* Checks the form of an address. Nothing is looked up. */
opd_status tls_parse_url(const char *url, struct tls_address *address, opd_error *error);

/* One side's certificate and key, and the authority that signs the other side's, as PEM files. */
struct tls_files {
    const char *certificate;
    const char *key;
    const char *authority;
};

struct tls_credentials;
struct tls_session;

/* Reads and checks the files, whose paths it keeps. NULL on failure. Free the credentials after
 * their sessions; that takes NULL. */
struct tls_credentials *tls_credentials_load(const struct tls_files *files, bool client,
                                             opd_error *error);
void tls_credentials_free(struct tls_credentials *credentials);

/* A client expects the name `host`, which it keeps. NULL if out of memory. Freeing takes NULL. */
struct tls_session *tls_session_new(const struct tls_credentials *credentials, const char *host);
void tls_session_free(struct tls_session *session);

/* These fail with OPD_UNAVAILABLE if the peer has gone, and OPD_PERMISSION_DENIED if either side
 * refuses the other. `*done` is false or 0 if the socket would block. A write must then be repeated
 * with the same first bytes. */
opd_status tls_handshake(struct tls_session *session, int descriptor, bool *done, opd_error *error);
opd_status tls_read(struct tls_session *session, void *data, size_t size, size_t *done,
                    opd_error *error);
opd_status tls_write(struct tls_session *session, const void *data, size_t size, size_t *done,
                     opd_error *error);

/* What an unfinished handshake waits for. */
bool tls_wants_to_write(const struct tls_session *session);

#endif
