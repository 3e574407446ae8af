/* Matrix products on cuBLAS, told in row-major terms. Sums are float32. */
#ifndef CUDNN_PRODUCT_H
#define CUDNN_PRODUCT_H

#include <opd/plugin.h>

struct matrix {
    bool transposed;
    int64_t pitch;  /* between the rows in memory */
    int64_t stride; /* between the matrices of a batch */
};

/* y[rows][columns] = alpha * a[rows][depth] * b[depth][columns]. Sizes and pitches fit an int. */
struct product {
    opd_dtype dtype;
    bool tf32;
    float alpha;
    int64_t batch;
    int64_t rows;
    int64_t depth;
    int64_t columns;
    struct matrix a;
    struct matrix b;
    struct matrix y; /* never transposed */
};

opd_status product_queue(const struct product *product, void *stream, void *y, const void *a,
                         const void *b, opd_error *error);

#endif
