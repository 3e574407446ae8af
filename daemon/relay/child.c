#include "daemon/relay/child.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <nng/protocol/pair0/pair.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "proto/channel.h"
#include "proto/installed.h"

#define SCHEME "ipc://"

enum {
    FIRST_SHARED = CHANNEL_FD_REQUESTS,
    SHARED = CHANNEL_FD_JOBS + 1 - FIRST_SHARED, /* descriptors */
    OWN_WORDS = 16,
    SEND_BUFFER = 1024, /* messages */
    KEPT_BYTES = 8 << 20,
    PART_POLLS = 60,
    EXIT_POLLS = 400,
    EXIT_POLL_MS = 5,
};

void child_init(struct child *child, char **words, const struct depot *depot)
{
    *child = (struct child){
        .words = words, .state_folder = depot->state_folder, .lifeline = -1, .jobs = -1};

    /* A socket's path is short, and the state folder's need not be. */
    if ((size_t)snprintf(child->url, sizeof child->url, SCHEME "%s/socket", depot->folder) >
        sizeof child->url - 2) {
        (void)snprintf(child->url, sizeof child->url, SCHEME "/proc/%d/fd/%d/socket", getpid(),
                       depot->descriptor);
    }
}

/* Returns the descriptor, or -1. */
static int share_memory(struct span *memory, const char *name, size_t size)
{
    int file = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    void *data = MAP_FAILED;

    if (file >= 0 && ftruncate(file, (off_t)size) == 0 &&
        fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
        data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
    }
    if (data != MAP_FAILED) {
        *memory = (struct span){data, size};
        (void)madvise(data, size, MADV_DONTDUMP);
        return file;
    }
    if (file >= 0) {
        (void)close(file);
    }
    return -1;
}

/* Returns the child's end, or -1. */
static int share_socket(int *own, int type)
{
    int ends[2] = {-1, -1};

    (void)socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends);
    *own = ends[0];
    return ends[1];
}

/* Moves a descriptor above the numbers that the child gets, so that none is overwritten there. */
static int lift(int descriptor)
{
    if (descriptor < 0) {
        return -1;
    }
    int lifted = fcntl(descriptor, F_DUPFD_CLOEXEC, FIRST_SHARED + SHARED);
    (void)close(descriptor);
    return lifted;
}

static int execute(pid_t *pid, const char **words, const int shared[static SHARED])
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    pid_t made = 0;

    int result = posix_spawn_file_actions_init(&actions);
    if (result) {
        return result;
    }
    for (int i = 0; !result && i < SHARED; i++) {
        result = posix_spawn_file_actions_adddup2(&actions, shared[i], FIRST_SHARED + i);
    }
    result = result ? result : posix_spawnattr_init(&attributes);
    if (!result) {
        /* In a session of its own, so that Ctrl-C lets it finish its job. It is this very program,
         * even if an upgrade has replaced the file. */
        result = posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
        result = result ? result
                        : posix_spawn(&made, "/proc/self/exe", &actions, &attributes,
                                      (char **)words, environ);
        (void)posix_spawnattr_destroy(&attributes);
    }
    (void)posix_spawn_file_actions_destroy(&actions);
    *pid = result ? 0 : made;
    return result;
}

/* Of two equal flags the later counts: the user's override opd's, and the relay's override both. */
static int spawn(struct child *child, const struct child_terms *terms,
                 const int shared[static SHARED])
{
    char plugins[PATH_MAX];
    char max_bytes[24];
    char id[24];
    const char *before[] = {child->words[0], "--plugins", plugins, "--max-request-bytes",
                            max_bytes};
    const char *after[] = {"--listen", child->url, "--id", id, "--state-dir", child->state_folder};
    size_t given = 0;

    while (child->words[1 + given]) {
        given++;
    }
    const char **words = calloc(given + 2 * child->quarantine.count + OWN_WORDS, sizeof *words);
    if (!words) {
        return ENOMEM;
    }
    installed_path(INSTALLED_PLUGINS, plugins, sizeof plugins);
    (void)snprintf(max_bytes, sizeof max_bytes, "%" PRId64, terms->max_request_bytes);
    (void)snprintf(id, sizeof id, "%" PRId64, terms->id);
    const char **end = mempcpy(words, before, sizeof before);
    end = mempcpy(end, child->words + 1, given * sizeof *words);
    end = mempcpy(end, after, sizeof after);
    for (size_t i = 0; i < child->quarantine.count; i++) {
        *end++ = "--skip-plugin";
        *end++ = child->quarantine.items[i];
    }
    if (child->trouble.message[0]) {
        *end = "--retry";
    }
    int result = execute(&child->pid, words, shared);
    free(words);
    return result;
}

/* On one of nng's threads. */
static void on_pipe(nng_pipe pipe, nng_pipe_ev event, void *child)
{
    (void)pipe;
    ((struct child *)child)->connected = event == NNG_PIPE_EV_ADD_PRE;
}

opd_status child_start(struct child *child, const struct child_terms *terms, opd_error *error)
{
    size_t size = (size_t)terms->memory_bytes;
    int shared[SHARED];

    int result = nng_pair0_open(&child->socket);
    result = result ? result : nng_socket_set_int(child->socket, NNG_OPT_SENDBUF, SEND_BUFFER);
    result = result ? result
                    : nng_socket_set_size(child->socket, NNG_OPT_RECVMAXSZ, CHANNEL_MAX_MESSAGE);
    result = result ? result : nng_pipe_notify(child->socket, NNG_PIPE_EV_ADD_PRE, on_pipe, child);
    result = result ? result : nng_pipe_notify(child->socket, NNG_PIPE_EV_REM_POST, on_pipe, child);
    if (result) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot open a socket: %s", nng_strerror(result));
    }
    for (int i = 0; i < SHARED; i++) {
        int number = FIRST_SHARED + i;

        shared[i] = lift(
            number == CHANNEL_FD_REQUESTS  ? share_memory(&child->requests, "opd-requests", size)
            : number == CHANNEL_FD_REPLIES ? share_memory(&child->replies, "opd-replies", size)
            : number == CHANNEL_FD_JOBS    ? share_socket(&child->jobs, SOCK_SEQPACKET)
                                           : share_socket(&child->lifeline, SOCK_STREAM));
        result = shared[i] < 0 && !result ? errno : result;
    }
    result = result ? result : spawn(child, terms, shared);
    for (int i = 0; i < SHARED; i++) {
        if (shared[i] >= 0) {
            (void)close(shared[i]);
        }
    }
    if (result) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot start its process: %s", strerror(result));
    }
    return OPD_OK;
}

/* A process that is dying already keeps its own exit status. */
static void kill_child(const struct child *child)
{
    if (child->pid > 0) {
        (void)kill(child->pid, SIGKILL);
    }
}

void child_release(struct child *child, bool kill_it)
{
    if (kill_it) {
        kill_child(child);
    }
    (void)shutdown(child->lifeline, SHUT_RDWR);
    (void)shutdown(child->jobs, SHUT_RDWR);
    /* nng must not be in the middle of a message; see trunk.h. */
    for (int i = 0; child->connected && i < PART_POLLS; i++) {
        (void)usleep(1000 * EXIT_POLL_MS);
    }
    (void)nng_close(child->socket);
}

static void reap(struct child *child)
{
    for (int i = 0; i < EXIT_POLLS; i++) {
        if (waitpid(child->pid, NULL, WNOHANG) != 0) {
            return;
        }
        (void)usleep(1000 * EXIT_POLL_MS);
    }
    kill_child(child);
    (void)TEMP_FAILURE_RETRY(waitpid(child->pid, NULL, 0));
}

static void drop_memory(struct span *memory)
{
    if (memory->data) {
        (void)munmap(memory->data, memory->size);
    }
    *memory = (struct span){0};
}

static void drop_descriptor(int *descriptor)
{
    if (*descriptor >= 0) {
        (void)close(*descriptor);
    }
    *descriptor = -1;
}

void child_finish(struct child *child)
{
    if (child->pid > 0) {
        reap(child);
        (void)unlink(child->url + strlen(SCHEME));
    }
    child->pid = 0;
    child->connected = false;
    child->progress = (struct progress){0};
    child->socket = (nng_socket){0};
    drop_descriptor(&child->lifeline);
    drop_descriptor(&child->jobs);
    drop_memory(&child->requests);
    drop_memory(&child->replies);
}

bool child_connect(struct child *child)
{
    char bytes[256];

    while (!child->progress.listens) {
        ssize_t size = TEMP_FAILURE_RETRY(read(child->lifeline, bytes, sizeof bytes));

        if (size <= 0) {
            return false;
        }
        progress_read(&child->progress, bytes, (size_t)size);
    }
    return nng_dial(child->socket, child->url, NULL, NNG_FLAG_NONBLOCK) == 0;
}

static void give_up(const struct child *child, const char *why)
{
    log_error("cannot write to the worker process: %s", why);
    kill_child(child);
}

void child_send(struct child *child, struct letter *letter)
{
    int result = letter ? nng_send(child->socket, letter->body, letter->size, NNG_FLAG_NONBLOCK)
                        : NNG_ENOMEM;

    if (result && result != NNG_ECLOSED) {
        give_up(child, nng_strerror(result));
    }
    letter_free(letter);
}

void child_send_job(struct child *child, struct letter *job)
{
    if (!job) {
        give_up(child, strerror(ENOMEM));
    } else if (send(child->jobs, job->body, job->size, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 &&
               errno != EPIPE) {
        give_up(child, strerror(errno));
    }
    letter_free(job);
}

struct letter *child_receive(struct child *child)
{
    nng_msg *message;

    if (nng_recvmsg(child->socket, &message, 0) != 0) {
        return NULL;
    }
    struct letter *letter = letter_from_bytes(nng_msg_body(message), nng_msg_len(message));
    nng_msg_free(message);
    return letter;
}

struct letter *child_receive_job(struct child *child)
{
    char packet[CHANNEL_MAX_PACKET];
    ssize_t size = TEMP_FAILURE_RETRY(recv(child->jobs, packet, sizeof packet, 0));

    return size > 0 ? letter_from_bytes(packet, (size_t)size) : NULL;
}

void child_pack_end(struct child *child, struct pack *pack)
{
    siginfo_t end = {.si_code = CLD_KILLED, .si_status = SIGKILL};

    kill_child(child);
    (void)TEMP_FAILURE_RETRY(waitid(P_PID, (id_t)child->pid, &end, WEXITED | WNOWAIT));
    bool exited = end.si_code == CLD_EXITED;
    const char *complaint = progress_last(&child->progress, PROGRESS_COMPLAINT);
    opd_error trouble;

    opd_error_set(&trouble, OPD_UNAVAILABLE, "%s", complaint ? complaint : "");
    if (!complaint) {
        log_error("the worker process ended with %s %d", exited ? "exit status" : "signal",
                  end.si_status);
    } else if (strcmp(trouble.message, child->trouble.message) != 0) {
        log_error("the worker process cannot start: %s", complaint); /* once for all tries */
    }
    child->trouble = trouble;
    pack_int(pack, exited ? "exit_status" : "signal", end.si_status);
    pack_string(pack, "complaint", complaint);
}

void child_blame_plugin(struct child *child, const char *fate)
{
    const char *plugin = progress_last(&child->progress, PROGRESS_PLUGIN);

    if (plugin) {
        (void)quarantine_add(&child->quarantine, plugin, fate);
    }
}

static void trim(struct span memory)
{
    if (memory.size > KEPT_BYTES) {
        (void)madvise(memory.data + KEPT_BYTES, memory.size - KEPT_BYTES, MADV_REMOVE);
    }
}

void child_trim(struct child *child)
{
    trim(child->requests);
    trim(child->replies);
}
