#include "daemon/base/memory.h"

#include <opd/plugin.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/base/memory_limit.h"
#include "daemon/base/size.h"

enum {
    HUGE_PAGE = 2 << 20,
    LEAST_CHECKED = 1 << 20, /* smaller blocks come out of what memory_available() sets aside */
    /* Asking the kernel takes long, so a share of its answer may be used without asking again. */
    UNCHECKED_SHARE = 64,
    MOST_UNCHECKED = 64 << 20,
    STEP_SHARE = 16, /* of what is available, is touched before asking again */
};

/* Lies OPD_ALIGNMENT bytes before the caller's memory. */
struct header {
    size_t bytes;
    size_t mapped; /* 0 for heap memory */
    size_t requested;
};

struct refusal {
    size_t wanted; /* 0 if there is none */
    size_t available;
};

static _Thread_local size_t balance;
static _Thread_local struct refusal refusal;
static _Thread_local size_t refusals;
static atomic_size_t unchecked_bytes;

static bool needs_no_check(size_t bytes)
{
    refusal.wanted = 0;
    if (bytes < LEAST_CHECKED) {
        return true;
    }
    for (size_t left = atomic_load(&unchecked_bytes); left >= bytes;) {
        if (atomic_compare_exchange_weak(&unchecked_bytes, &left, left - bytes)) {
            return true;
        }
    }
    return false;
}

static bool check(size_t bytes, size_t available)
{
    atomic_store(&unchecked_bytes,
                 size_min(size_subtract(available, bytes) / UNCHECKED_SHARE, MOST_UNCHECKED));
    refusal = (struct refusal){bytes > available ? bytes : 0, available};
    return bytes <= available;
}

bool memory_fits(size_t bytes)
{
    return needs_no_check(bytes) || check(bytes, memory_available());
}

/* The bytes of the pages from `at` on that are not in memory. */
static size_t count_missing(char *at, const char *end, size_t page)
{
    unsigned char present[4096];
    size_t missing = 0;

    for (at -= (uintptr_t)at % page; at < end; at += sizeof present * page) {
        size_t size = size_min((size_t)(end - at), sizeof present * page);
        bool known = mincore(at, size, present) == 0;

        for (size_t i = 0; i * page < size; i++) {
            missing += known && (present[i] & 1) ? 0 : page;
        }
    }
    return missing;
}

/* Workers that want the same free memory at once each see the other's pages come, step by step, so
 * one gives up before the kernel has to kill. That is a passing shortage, and no refusal. */
bool memory_commit(void *memory, size_t bytes)
{
    size_t page = (size_t)getpagesize();
    char *start = memory;

    for (size_t done = needs_no_check(bytes) ? bytes : 0; done < bytes;) {
        size_t missing = count_missing(start + done, start + bytes, page);
        size_t available = memory_available();

        if (!check(missing, available)) {
            refusal.wanted = done > 0 ? 0 : missing;
            return false;
        }
        if (missing <= available / UNCHECKED_SHARE) {
            break;
        }
        size_t end = size_min(done + size_max(available / STEP_SHARE, LEAST_CHECKED), bytes);
        for (; done < end; done += page) {
            volatile char *byte = start + done;

            *byte = *byte;
        }
    }
    return true;
}

bool memory_was_refused(opd_error *error)
{
    if (refusal.wanted == 0) {
        return false;
    }
    opd_error_set(error, OPD_TOO_LARGE,
                  "it needs %zu more bytes of memory, and %zu are free of the %zu that the machine "
                  "or the cgroup allows",
                  refusal.wanted, refusal.available, memory_limit());
    refusal.wanted = 0;
    refusals++;
    return true;
}

size_t memory_refusals(void)
{
    return refusals;
}

/* The start is aligned but the size is not rounded up, so the tail stays on small pages and
 * nothing is wasted. */
static void *map_huge(size_t bytes)
{
    char *start =
        mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (start == MAP_FAILED) {
        return NULL;
    }
    size_t head = -(uintptr_t)start & (HUGE_PAGE - 1);
    if (head > 0) {
        (void)munmap(start, head);
    }
    (void)munmap(start + head + bytes, HUGE_PAGE - head);
    (void)madvise(start + head, bytes, MADV_HUGEPAGE); /* only a hint */
    return start + head;
}

static bool wants_huge_pages(size_t bytes)
{
#ifdef __SANITIZE_ADDRESS__
    return bytes > (size_t)1 << 30; /* the sanitizer watches only the heap */
#else
    return bytes >= HUGE_PAGE;
#endif
}

void *memory_allocate(size_t bytes)
{
    size_t total = size_align(size_add(bytes, OPD_ALIGNMENT + OPD_PADDING), OPD_ALIGNMENT);
    size_t mapped = 0;
    struct header *header;

    if (!memory_fits(total) || total > PTRDIFF_MAX / 2) {
        return NULL;
    }
    if (wants_huge_pages(total)) {
        mapped = size_align(total, (size_t)getpagesize());
        header = map_huge(mapped);
    } else {
        header = aligned_alloc(OPD_ALIGNMENT, total);
    }
    if (!header) {
        return NULL;
    }
    *header = (struct header){total, mapped, bytes};
    balance += total;
    char *memory = (char *)header + OPD_ALIGNMENT;
    if (!memory_commit(memory, bytes)) {
        memory_free(memory);
        return NULL;
    }
    return memory;
}

void memory_free(void *memory)
{
    if (!memory) {
        return;
    }
    struct header *header = (struct header *)((char *)memory - OPD_ALIGNMENT);

    balance -= header->bytes;
    if (header->mapped) {
        (void)munmap(header, header->mapped);
    } else {
        free(header);
    }
}

size_t memory_size(const void *memory)
{
    return ((const struct header *)((const char *)memory - OPD_ALIGNMENT))->requested;
}

size_t memory_balance(void)
{
    return balance;
}
