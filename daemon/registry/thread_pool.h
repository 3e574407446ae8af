/* Work on the host's threads. Any thread may call.
 *
 * A pthreadpool job ends only when every thread has checked in, and its caller spins until then. If
 * another process has a core, each job so costs a time slice, and a network of fifty layers takes
 * half a second. So many steps are made one job: the caller posts parallel loops, and the other
 * threads help with them. The caller waits only for helpers that took part, and waiting yields the
 * core.
 *
 * Work that pauses keeps its threads, which sleep where they are. So a job or a load leases a pool
 * of its own, and the host's serves everything else. */
#ifndef REGISTRY_THREAD_POOL_H
#define REGISTRY_THREAD_POOL_H

#include <opd/plugin.h>

#include "daemon/registry/run_control.h"

/* Between these two, this thread's work follows `control`, and leases a pool once it needs one. */
void thread_pool_enter(const opd_host *host, struct run_control *control);
void thread_pool_leave(void);
struct run_control *thread_pool_control(void); /* or NULL */

/* The host with this thread's pool, which is `host` unless it has entered. NULL if it is to keep to
 * one thread. */
const opd_host *thread_pool_host(const opd_host *host);

/* Waits while the work is to pause, and returns false if it is cancelled. The caller holds no lock.
 */
bool thread_pool_checkpoint(void);

/* A clock that stands still while this thread's work is paused. */
int64_t thread_pool_clock_ns(void);

/* Says whether this thread's work holds no lock, so that opd_host.checkpoint may interrupt it. */
void thread_pool_allow_checkpoints(bool allowed);

/* opd_host.checkpoint. */
bool thread_pool_kernel_checkpoint(const opd_host *host);

/* Ends the threads of the pools that are not on lease. */
void thread_pool_free_idle(void);

/* opd_host.parallel. It never waits for the pool, since its caller may hold a lock that the pool's
 * present user needs. While another thread has the pool, the caller runs the whole loop. */
void thread_pool_parallel(const opd_host *host, size_t count, opd_task *task, void *context);

/* Waits for the pool of a host from thread_pool_host(), and calls `task` once, with denormals
 * flushed to zero and the other threads standing by for host->parallel. It must not use the pool by
 * any other way. */
void thread_pool_run(const opd_host *host, opd_task *task, void *context);

/* A host like this one that does all its work on the calling thread. It still states the same
 * number of threads, so kernels divide their work alike, and give the same bits. */
opd_host host_without_pool(const opd_host *host);

/* Tells that this thread has let a library use the pool. */
void thread_pool_note_awake(void);

/* Puts the pool's threads to sleep, if this thread let a library wake them. They would otherwise
 * spin for many milliseconds, on the cores that the daemon and the client need next. */
void thread_pool_sleep(const opd_host *host);

#endif
