#include "plugins/simd/index/sort.h"

#define FEW 48            /* items, which insertion sorts sooner */
#define CHECKPOINT 262144 /* items between two */
#define DIGITS 4
#define RADIX 256

static void sort_few(struct ranked *items, int64_t count)
{
    for (int64_t i = 1; i < count; i++) {
        struct ranked item = items[i];
        int64_t hole = i;

        for (; hole > 0 && items[hole - 1].key > item.key; hole--) {
            items[hole] = items[hole - 1];
        }
        items[hole] = item;
    }
}

static void pause_at(const opd_host *host, int64_t done)
{
    if (done % CHECKPOINT == CHECKPOINT - 1) {
        (void)host->checkpoint(host);
    }
}

/* A radix sort, from the lowest byte up. An even number of passes ends where it began. */
void sort_ranked(const opd_host *host, struct ranked *items, struct ranked *spare, int64_t count)
{
    if (count <= FEW) {
        sort_few(items, count);
        return;
    }
    uint32_t starts[DIGITS][RADIX] = {{0}};

    for (int64_t i = 0; i < count; i++) {
        for (int digit = 0; digit < DIGITS; digit++) {
            starts[digit][(items[i].key >> 8 * digit) % RADIX]++;
        }
        pause_at(host, i);
    }
    for (int digit = 0; digit < DIGITS; digit++) {
        const struct ranked *from = digit % 2 ? spare : items;
        struct ranked *to = digit % 2 ? items : spare;

        for (uint32_t value = 0, total = 0; value < RADIX; value++) {
            total += starts[digit][value];
            starts[digit][value] = total - starts[digit][value];
        }
        for (int64_t i = 0; i < count; i++) {
            to[starts[digit][(from[i].key >> 8 * digit) % RADIX]++] = from[i];
            pause_at(host, i);
        }
    }
}
