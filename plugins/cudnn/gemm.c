#include "plugins/cudnn/product.h"

#include "plugins/cudnn/gpu.h"

static cublasOperation_t operation_of(const struct matrix *matrix)
{
    return matrix->transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

/* cuBLAS reads by columns, and so sees every matrix transposed: it is asked for y' = b' a'. */
opd_status product_queue(const struct product *product, void *stream, void *y, const void *a,
                         const void *b, opd_error *error)
{
    const float beta = 0;
    cudaDataType type = product->dtype == OPD_FLOAT16    ? CUDA_R_16F
                        : product->dtype == OPD_BFLOAT16 ? CUDA_R_16BF
                                                         : CUDA_R_32F;
    cublasComputeType_t compute = product->tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    int m = (int)product->columns;
    int n = (int)product->rows;
    int k = (int)product->depth;

    TRY(gpu_enter(error));
    /* Setting the stream drops the workspace, without which cuBLAS allocates within a recording. */
    TRY(CUBLAS(error, cublasSetStream, gpu.cublas, stream));
    TRY(CUBLAS(error, cublasSetWorkspace, gpu.cublas, gpu.cublas_workspace,
               CUBLAS_WORKSPACE_BYTES));
    if (product->batch == 1) {
        return CUBLAS(error, cublasGemmEx, gpu.cublas, operation_of(&product->b),
                      operation_of(&product->a), m, n, k, &product->alpha, b, type,
                      (int)product->b.pitch, a, type, (int)product->a.pitch, &beta, y, type,
                      (int)product->y.pitch, compute, CUBLAS_GEMM_DEFAULT);
    }
    return CUBLAS(error, cublasGemmStridedBatchedEx, gpu.cublas, operation_of(&product->b),
                  operation_of(&product->a), m, n, k, &product->alpha, b, type,
                  (int)product->b.pitch, product->b.stride, a, type, (int)product->a.pitch,
                  product->a.stride, &beta, y, type, (int)product->y.pitch, product->y.stride,
                  (int)product->batch, compute, CUBLAS_GEMM_DEFAULT);
}
