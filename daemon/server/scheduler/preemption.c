#include "daemon/server/scheduler/preemption.h"

#include "daemon/base/clock.h"

enum {
    SWITCH_NS = 1000000, /* less than this is not worth a pause */
    MUCH_SMALLER = 4,
    MOST_LEAD_NS = 3 * BATCHER_SLICE_NS,
};

static int64_t at_least(int64_t ns, int64_t least_ns)
{
    return ns > least_ns ? ns : least_ns;
}

static int64_t spent_ns(const struct job_charge *job, int64_t now_ns)
{
    return job->queue->spent_ns - job->advance_ns + charge_used_ns(job, now_ns);
}

/* A job that has outrun its estimate is likely to go on for as long again. */
static int64_t length_ns(const struct job_charge *job, int64_t now_ns)
{
    return at_least(job->estimate_ns, charge_used_ns(job, now_ns));
}

static int64_t slice_ns(const struct job_charge *job, int64_t now_ns)
{
    return time_min(length_ns(job, now_ns), BATCHER_SLICE_NS);
}

/* Until a paused job is owed a turn. */
static int64_t owed_in_ns(const struct job_charge *job, int64_t now_ns)
{
    int64_t wait_ns = at_least(BATCHER_STARVATION_NS - job->waited_ns,
                               (BATCHER_TURNS - 1) * (PREEMPTION_TURN_NS - job->owed_ns));

    return job->paused_ns ? at_least(job->paused_ns + wait_ns - now_ns, 0) : INT64_MAX;
}

static int64_t deserved_in_ns(const struct job_charge *job, const struct job_charge *other,
                              int64_t now_ns)
{
    if (job->priority != other->priority) {
        return job->priority > other->priority ? 0 : INT64_MAX;
    }
    if (job->queue == other->queue) {
        return MUCH_SMALLER * job->leader_bytes <= other->leader_bytes
                   ? at_least(BATCHER_SLICE_NS - length_ns(other, now_ns), 0)
                   : INT64_MAX;
    }
    /* The job's slice counts twice, so that equal jobs do not pass each other. */
    int64_t behind_ns = spent_ns(job, now_ns) + 2 * slice_ns(job, now_ns) + SWITCH_NS -
                        spent_ns(other, now_ns) - slice_ns(other, now_ns);

    return behind_ns > 0 ? behind_ns / 2 + 1 : 0;
}

int64_t preemption_delay_ns(const struct job_charge *job, const struct job_charge *other,
                            int64_t now_ns)
{
    if (owed_in_ns(other, now_ns) == 0) {
        return PREEMPTION_TURN_NS;
    }
    return at_least(time_min(owed_in_ns(job, now_ns), deserved_in_ns(job, other, now_ns)),
                    at_least(other->turn_end_ns - now_ns, 0));
}

bool preemption_prefers(const struct job_charge *job, const struct job_charge *other,
                        int64_t now_ns)
{
    bool owed = owed_in_ns(job, now_ns) == 0;

    if (owed || owed_in_ns(other, now_ns) == 0) {
        return owed && (owed_in_ns(other, now_ns) > 0 || job->paused_ns < other->paused_ns);
    }
    if (job->priority != other->priority) {
        return job->priority > other->priority;
    }
    if (job->queue == other->queue) {
        return job->leader_bytes < other->leader_bytes;
    }
    return spent_ns(job, now_ns) + slice_ns(job, now_ns) <
           spent_ns(other, now_ns) + slice_ns(other, now_ns);
}

/* A greater lead comes from time that nobody else wanted, which is no debt. */
void preemption_ask(struct job_charge *job, const struct job_charge *passing, int64_t now_ns)
{
    int64_t level_ns = at_least(job->queue->batcher->spent_ns, spent_ns(passing, now_ns));

    job->queue->spent_ns -= at_least(spent_ns(job, now_ns) - level_ns - MOST_LEAD_NS, 0);
}

void preemption_pause(struct job_charge *job, int64_t now_ns)
{
    charge_set_sharers(job, 0, now_ns);
    job->owed_ns = at_least(job->owed_ns - (now_ns - job->resumed_ns), 0);
    job->queue->spent_ns += job->used_ns - job->advance_ns;
    job->advance_ns = job->used_ns;
    job->paused_ns = now_ns;
    job->turn_end_ns = 0;
}

void preemption_resume(struct job_charge *job, int64_t now_ns)
{
    struct batcher *batcher = job->queue->batcher;
    int64_t wait_ns = now_ns - job->paused_ns;

    if (owed_in_ns(job, now_ns) == 0) {
        job->turn_end_ns = now_ns + PREEMPTION_TURN_NS;
    } else {
        batcher->spent_ns = at_least(batcher->spent_ns, job->queue->spent_ns);
    }
    job->waited_ns += wait_ns;
    job->owed_ns = time_min(job->owed_ns + wait_ns / (BATCHER_TURNS - 1), PREEMPTION_TURN_NS);
    job->paused_ns = 0;
    job->resumed_ns = now_ns;
    charge_set_sharers(job, 1, now_ns);
}
