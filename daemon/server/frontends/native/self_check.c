#include "daemon/server/frontends/native/self_check.h"

#include <errno.h>
#include <unistd.h>

#include "daemon/server/frontends/native/framing.h"

#define HANDSHAKE "\0SP\0\0\x30\0\0"
#define IPC_MARK "\x01"
#define HEALTH                                                                                     \
    "\0\0\0\0\0\0\0\x16"                                                                           \
    "\x80\0\0\x01"                                                                                 \
    "\x82\xa1v\x01\xa6method\xa6health"

void probe_fini(struct self_check *probe)
{
    if (probe->socket > 0) {
        (void)close(probe->socket);
    }
    *probe = (struct self_check){0};
}

static void ask(struct self_check *probe, const struct listen_address *address)
{
    static const char over_ipc[] = HANDSHAKE IPC_MARK HEALTH;
    static const char over_tcp[] = HANDSHAKE HEALTH;
    bool ipc = address->any.sa_family == AF_UNIX;
    size_t size = (ipc ? sizeof over_ipc : sizeof over_tcp) - 1;

    if (probe->socket == 0) {
        probe->socket =
            socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (probe->socket < 0 ||
            (connect(probe->socket, &address->any, address->size) != 0 && errno != EINPROGRESS)) {
            probe_fini(probe);
            return;
        }
    }
    ssize_t sent = send(probe->socket, ipc ? over_ipc : over_tcp, size, MSG_NOSIGNAL);
    probe->sent = sent == (ssize_t)size;
    if (!probe->sent && (sent >= 0 || errno != EAGAIN)) {
        probe_fini(probe);
    }
}

bool probe_step(struct self_check *probe, const struct listen_address *address)
{
    bool answered = false;

    if (probe->sent) {
        char reply[256];
        ssize_t size = recv(probe->socket, reply, sizeof reply, 0);

        if (size < 0 && errno == EAGAIN) {
            return false;
        }
        answered = size > FRAMING_HANDSHAKE_SIZE;
        probe_fini(probe);
    }
    ask(probe, address);
    return answered;
}
