/* What a front end needs to address one reply. The server hands it back unchanged.
 *
 * If the protocol has request ids, the last four bytes are the id, big-endian, and any before them
 * tell apart the clients that share a connection. `cancel` finds requests by them. */
#ifndef SERVER_CORE_REPLY_ADDRESS_H
#define SERVER_CORE_REPLY_ADDRESS_H

#include <stddef.h>

struct reply_address {
    unsigned char bytes[64];
    size_t size;
};

#endif
