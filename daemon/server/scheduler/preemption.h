/* Decides when one job makes another pause. Like the batcher, it does no I/O and reads no clock.
 *
 * A higher priority passes at once. Within a priority, the job goes first that would end its next
 * slice first, counted in its queue's share of the workers' time: a short job passes a long one at
 * once, and two long ones take turns. Within a queue, only a much smaller request passes.
 *
 * So that nothing starves, a job that has waited BATCHER_STARVATION_NS in all gets one part in
 * BATCHER_TURNS of the time, in turns that are short enough to delay nobody much. */
#ifndef SERVER_SCHEDULER_PREEMPTION_H
#define SERVER_SCHEDULER_PREEMPTION_H

#include "daemon/server/scheduler/batcher.h"

enum {
    PREEMPTION_TURN_NS = 4000000
};

/* The least time until `job`, which waits or is paused, passes `other`. It is 0 if it does now, and
 * INT64_MAX if it never will. */
int64_t preemption_delay_ns(const struct job_charge *job, const struct job_charge *other,
                            int64_t now_ns);

/* Which of two paused jobs goes on first. */
bool preemption_prefers(const struct job_charge *job, const struct job_charge *other,
                        int64_t now_ns);

/* Call these when a job is asked to pause for `passing`, when it has paused, and when it goes on.
 */
void preemption_ask(struct job_charge *job, const struct job_charge *passing, int64_t now_ns);
void preemption_pause(struct job_charge *job, int64_t now_ns);
void preemption_resume(struct job_charge *job, int64_t now_ns);

#endif
