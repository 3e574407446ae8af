#include "daemon/server/frontends/grpc/transport.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/base/log.h"

bool transport_init(struct transport *transport, int descriptor, struct certificate *certificate)
{
    static const gnutls_datum_t protocol = {(unsigned char *)"h2", 2};

    *transport = (struct transport){.descriptor = descriptor, .shaking_hands = certificate != NULL};
    if (!certificate) {
        return true;
    }
    if (gnutls_init(&transport->tls, GNUTLS_SERVER | GNUTLS_NONBLOCK | GNUTLS_NO_SIGNAL) != 0) {
        transport->tls = NULL;
        return false;
    }
    gnutls_transport_set_int(transport->tls, descriptor);
    transport->certificate = certificate_present(certificate, transport->tls);
    return transport->certificate &&
           gnutls_priority_set_direct(transport->tls, TLS_PRIORITIES, NULL) == 0 &&
           gnutls_alpn_set_protocols(transport->tls, &protocol, 1, GNUTLS_ALPN_MANDATORY) == 0;
}

void transport_fini(struct transport *transport)
{
    if (transport->tls) {
        gnutls_deinit(transport->tls);
    }
    certificate_release(transport->certificate);
    (void)close(transport->descriptor);
}

static bool must_wait(ssize_t result)
{
    return result == GNUTLS_E_AGAIN || result == GNUTLS_E_INTERRUPTED;
}

bool transport_shake_hands(struct transport *transport)
{
    int result = gnutls_handshake(transport->tls);

    transport->shaking_hands = result != 0;
    if (result != 0 && !must_wait(result)) {
        log_debug("a gRPC client's TLS handshake failed: %s", gnutls_strerror(result));
        (void)gnutls_alert_send_appropriate(transport->tls, result);
        return false;
    }
    return true;
}

bool transport_handshake_writes(const struct transport *transport)
{
    return gnutls_record_get_direction(transport->tls) == 1;
}

static ssize_t outcome(const struct transport *transport, ssize_t result)
{
    if (result > 0) {
        return result;
    }
    bool waits =
        transport->tls ? must_wait(result) : result < 0 && (errno == EAGAIN || errno == EINTR);
    return waits ? 0 : TRANSPORT_END;
}

ssize_t transport_read(struct transport *transport, char *to, size_t capacity)
{
    return outcome(transport, transport->tls ? gnutls_record_recv(transport->tls, to, capacity)
                                             : recv(transport->descriptor, to, capacity, 0));
}

ssize_t transport_write(struct transport *transport, const char *bytes, size_t size)
{
    return outcome(transport, transport->tls
                                  ? gnutls_record_send(transport->tls, bytes, size)
                                  : send(transport->descriptor, bytes, size, MSG_NOSIGNAL));
}

bool transport_has_pending(const struct transport *transport)
{
    return transport->tls && gnutls_record_check_pending(transport->tls) > 0;
}

void transport_shut(struct transport *transport)
{
    if (transport->tls) {
        (void)gnutls_bye(transport->tls, GNUTLS_SHUT_WR);
    }
    (void)shutdown(transport->descriptor, SHUT_WR);
}
