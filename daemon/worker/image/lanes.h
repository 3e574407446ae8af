/* Vectors for the arithmetic on pixels. A loop is INLINE, and so is compiled twice: in a plain
 * function, and in one for TARGET_AVX2. */
#ifndef IMAGE_LANES_H
#define IMAGE_LANES_H

#include <opd/plugin.h>

#define INLINE static inline __attribute__((always_inline))

#ifdef __x86_64__
#define TARGET_AVX2 __attribute__((target("avx2")))
#else
#define TARGET_AVX2
#endif

enum {
    VECTOR = 32 /* bytes */
};

typedef int32_t lanes __attribute__((vector_size(VECTOR)));
typedef uint32_t words __attribute__((vector_size(VECTOR)));

/* Clamps each lane to between 0 and 255. */
#define LANES_TO_BYTES(x) ((words)(((x) & ~((x) >> 31)) | (255 - (x)) >> 31) & 0xff)

#endif
