/* A spec is words between spaces, of which the first names the operator.
 *
 *   a|b|         one of these, here perhaps nothing; after `name=` it chooses among values
 *   [N,C,2H]     an input of this shape. N, H, W and D are small sizes that differ within a pair;
 *                C, K and M lie around vector widths; other capitals are 1 to 4. 2H is twice H.
 *   c[..] p[..]  a constant from -1 to 1, and one from 0.5 to 2
 *   b[..]        a bool input
 *   u[..]        a float32 constant from 0 to 4
 *   iH[..]       int64 indices below H
 *   {1,-1}       an int64 list; f{..} is a float32 one, v{..} of the sample's dtype
 *   i3 v0.5      a scalar of those types, and also f0.5 and b1
 *   -            an absent input
 *   name=value   an attribute, of the type that the operator declares; lists are a,b,c
 *   @11          the opset
 *   :domain      the operator's domain
 *   >2           the number of outputs
 *   ~5           five times the usual tolerance
 *   +300         the mean of the inputs that follow
 *   !            the inputs that follow hold many NaNs and infinities; any sample may hold a few
 */
#include "daemon/check/node_specs.h"

#include <stddef.h>

#define IMAGES "[N,C,H,W]|[N,C,H,W]|[N,C,W]|[N,C,D,H,W]"
#define TENSORS "[N,C,H,W]|[N,H,C]|[H,C]|[N,A,D,H,W]"
#define REDUCE(op) op " " TENSORS " {1}|{-1}|{0,1}|{-2,-1}|{2,3}|{1,2}|{0,-1}| keepdims=0|1 ~2"
#define BINARY(op)                                                                                 \
    op " [N,C,H,W] [N,C,H,W]|[N,C,1,1]|[1,C,1,1]|p[C,1,1]|p[W]|p[]|[N,1,H,W]|[H,1]",               \
        op " [N,C,1,1]|c[]|[W]|[1,C,H,W] [N,C,H,W]", op " [N,H,C] p[C]|[N,H,1]|[N,H,C]|[1,H,C]"
#define RESIZE_MODES                                                                               \
    " mode=nearest|linear|cubic nearest_mode=floor|ceil|round_prefer_floor|round_prefer_ceil"      \
    " coordinate_transformation_mode=half_pixel|asymmetric|align_corners|pytorch_half_pixel"

const char *const node_specs[] = {
    BINARY("Add"),
    BINARY("Sub"),
    BINARY("Mul"),
    BINARY("Div"),
    "Pow [N,C,H,W] v2|v3|v0.5|v-1|[N,C,H,W]|i2",
    "Pow +2.5 [N,C,H,W] v0|v-2|v5|v0.5|v-0.5|v1.7",
    "Pow ! [N,C,H] v2|v3|v0.5|v-1|v2.5",
    "Add [N,3,16H,16W]|[N,3,9H,9W] c[3,1,1]|[N,3,1,1]", /* few channels, and many tiles */
    "Mul [64H,8W,A] c[A]|[64H,1,1]|[64H,8W,A]",
    "Max ! [N,C,H,W] [N,C,H,W]|c[C,1,1]|v0",
    "Min ! [N,C,H,W] [N,C,H,W]|c[C,1,1]|v0",
    "Max i9[N,C,H] i9[C,1]|i9[N,C,H]",
    "Min i9[N,C,H] i9[C,1]|i9[N,C,H]",
    "Neg " TENSORS,
    "Neg i9[N,C,H]",
    "Div i900[N,C,H] i9[C,1]|i-1|i-7",
    "Mod i900[N,C,H] i9[C,1]|i-1|i-7 fmod=0|1",
    "Sum [N,C,H,W] [N,C,H,W]|c[C,1,1] [W]||",
    "Mod [N,C,H] p[C,1]|p[N,C,H] fmod=0|1",
    "BitShift [N,C,H] p[H] direction=LEFT|RIGHT",
    "PRelu [N,C,H,W] c[C,1,1]|c[1]|c[1,C,1,1]|c[W]",
    "Relu ! [N,C,H,W]|[C]|[]",
    "Clip ! [N,C,H,W] v-1|-|[] v1||[]",
    "Where b[N,C,H,W]|b[N,1,H,1] [N,C,H,W]|[] [N,C,H,W]|[C,1,1]",
    BINARY("Greater"),
    "Greater [N,3,16H,16W] v0|[N,3,1,1]|[16W]", /* many tiles */
    "Where b[64H,8W,A]|b[A] [64H,8W,A]|v1 [64H,1,1]|[64H,8W,A]",
    "Cast b[N,C,H] to=1|2|6|7",
    "Cast i300[N,C,H] to=1|2|6|9",
    "Cast " TENSORS " to=1|1|2|3|5|6|7|9|10|11|16",
    "Cast +100|+60000|! [N,C,H,W]|[N,3,9H,9W] to=1|2|10|16",
    "CastLike " TENSORS " f1|i1|b1",
    "QuantizeLinear [N,C,H,W] f0.03125|f0.5|p[C] output_dtype=2|3|4|5|21|22",
    "DequantizeLinear [N,C,H,W] f0.01|f{0.5} axis=1|-1",
    "Dropout " TENSORS " >1|>2",

    "ConvTranspose [N,A,1,W] c[A,C,5,3] strides=3,1 pads=2,0,2,0", /* fewer rows than the stride */
    "Gemm [H,K] [K,M] [M]|[H,M]|[H,1]| alpha=1|0.5 beta=1|2 ~3",
    "Gemm [K,H] [M,K] [M]| transA=1 transB=1 ~3",
    "MatMul [N,A,M,K]|[A,M,K]|[M,K]|[K]|[N,1,M,K] [N,A,K,C]|[A,K,C]|[K,C]|[K] ~3",
    "MatMul [H,0] [0,C]",
    "DeformConv [N,C,H,W] c[M,C,3,3] [N,18,H,W] c[M]|- [N,9,H,W]| pads=1,1,1,1 ~10",
    "DeformConv [N,6A,2H,W] c[2M,3A,2,1] [N,12,H,W] c[2M]|- [N,6,H,W]| strides=2,1 group=2 "
    "offset_group=3 ~10",
    "DeformConv [N,C,W] c[M,C,1] [N,1,W] ~3",
    "RNN [H,N,K] c[1,B,K] c[1,B,B] c[1,2B]| direction=forward|reverse >1|>2 ~10",
    "GRU [H,N,K] c[2,3B,K] c[2,3B,B] c[2,6B]|- - [2,N,B]| direction=bidirectional "
    "linear_before_reset=0|1 >1|>2 ~10",
    "GRU [9N,2,A] c[1,3M,A] c[1,3M,M] layout=1 linear_before_reset=0|1 clip=100|1 >2 ~10",
    "LSTM [H,N,K] c[1,4B,K] c[1,4B,B] c[1,8B]|- - [1,N,B]|- [1,N,B]|- c[1,3B]| "
    "direction=forward|reverse input_forget=0|1 >1|>3 ~10",
    "LSTM [2,9N,A] c[2,4M,A] c[2,4M,M] c[2,8M] direction=bidirectional >3 ~10",
    "RotaryEmbedding [N,A,H,2C] c[K,C] c[K,C] iK[N,H] interleaved=0|1",
    "RotaryEmbedding [N,H,8C] [N,H,C] [N,H,C] num_heads=2 rotary_embedding_dim=2C",
    "DFT [N,C,H,1]|[N,C,H,2] iC|- i1|i2| inverse=0|1 ~10",
    "DFT [N,C,H,1] onesided=1 ~10",
    "Det [N,A,A]|[B,B] ~10",
    "Einsum [N,H,K] [N,K,W] equation=bij,bjk->bik|...ij,...jk|bij,bjk->kb ~3",
    "Einsum [N,C,H,W] [N,K,C] equation=bchw,bkc->bkhw|bchw,bkc->hbwk|bchw,bkc->bk ~3",
    "Einsum [N,A,C,H,W] [N,K,A,C] equation=bmchw,bnmc->bmhwn|bmchw,bnmc->bnhw ~3",
    "Einsum [H,K] [C]|[1] equation=ij,k->ijk|ij,k->kji",
    "Attention !| [N,A,20H,K] [N,A,20W,K] [N,A,20W,M] [N,1,20H,20W]|[20W]|b[20H,1]| ~3",
    "Einsum [N,H,H] equation=bii->bi|bij->ji|bij->",
    "Attention [N,2A,H,K] [N,A,W,K] [N,A,W,M] [H,W]|b[H,W]|| is_causal=0|1 softcap=0|0|2 ~3",
    "Attention [N,H,2K] [N,W,2K] [N,W,2M] q_num_heads=2 kv_num_heads=2 scale=0.25 ~3",

    "GlobalAveragePool " IMAGES,
    "GlobalAveragePool [N,C,9H,9W]",
    "GlobalMaxPool !| " IMAGES,
    "GlobalLpPool " IMAGES " p=1|2|3",
    "BatchNormalization " IMAGES "|[N,C] c[C] c[C] c[C] p[C] epsilon=0.00001|0.1",
    "BatchNormalization " IMAGES " c[C] c[C] c[C] p[C] training_mode=1 >1|>3 ~10",
    "InstanceNormalization " IMAGES " c[C] c[C] ~10",
    "InstanceNormalization +300 [N,C,4H,4W] c[C] c[C] ~20",
    "InstanceNormalization +300 [N,A,24H,24W] c[A] c[A] ~20",
    "GroupNormalization @18 [N,2C,H,W]|[N,2C] c[2] c[2] num_groups=2 ~10",
    "GroupNormalization [N,4C,H,W]|[N,4C,W] c[4C] c[4C] num_groups=1|2|4 ~10",
    "GroupNormalization +300 [N,2C,4H,4W] c[2C] c[2C] num_groups=2 ~20",
    "LayerNormalization [N,H,C]|[N,H,W,C]|[H,C] c[C] c[C]| >1|>1|>3 ~10",
    "LayerNormalization [N,A,B,C] c[B,C] c[B,C]| axis=2 ~10",
    "LayerNormalization +300 [N,H,16A] c[16A] c[16A] ~20",
    "LayerNormalization +300 [N,C,4H,4W] c[4H,4W] c[4H,4W]| axis=2 ~20",
    "LayerNormalization +300 [N,C,4H,W] [C,4H,W]|[1,C,4H,W] [C,4H,W]| axis=1 ~20",
    "LayerNormalization [N,C,D,H,W] [N,C,D,H,W] [N,C,D,H,W]| axis=0 ~10",
    "RMSNormalization [N,H,C]|[N,H,W,C] c[C] ~10",
    "RMSNormalization [N,C,D,H,W] [H,W] axis=3 ~10",
    "RMSNormalization [N,C,4W] [C,4W] axis=1 ~10",
    "LpNormalization " TENSORS " axis=1|-1 p=1|2",
    "LRN [N,C,H,W] size=1|2|3|5 alpha=0.0001|0.5",
    "Softmax " TENSORS " axis=-1|-1|1|0 @11||",
    "Softmax +300 [N,H,C]",
    "Softmax ! [N,A,4H,4W]|[4H,4W,2A] axis=1|-1", /* short rows */
    "Softmax ! [N,C,H,W] axis=1|2|3",
    "LogSoftmax " TENSORS " axis=-1|1|0 @11||",

    "Resize [N,C,H,W] - f{1,1,2,2}|f{1,1,1.5,3}|f{1,1,0.6,0.8}" RESIZE_MODES,
    "Resize [N,C,H,W] - - {N,C,3D,2A} antialias=0|0|0|1" RESIZE_MODES,
    "Resize [N,C,D,H,W] - f{1,1,2,2,2}|f{1,1,1,1.5,2}" RESIZE_MODES,
    "Resize [N,C,W] - f{1,1,2}|f{1,2,1}" RESIZE_MODES,
    "Upsample @9 [N,C,H,W] f{1,1,2,2}|f{1,1,1.5,3} mode=nearest|linear",
    "Pad [N,C,2H,2W] {0,0,1,1,0,0,1,1}|{0,0,0,1,0,0,1,0}|{0,1,0,-1,0,2,1,0} v2| "
    "mode=constant|constant|reflect|edge|wrap",
    "Pad [N,H,W,C] {0,0,0,0,0,A,B,0}",
    "GridSample [N,C,H,W] c[N,A,B,2] mode=linear|nearest|cubic "
    "padding_mode=zeros|border|reflection align_corners=0|1",
    "GridSample !| [N,C,H,W] [N,4H,B,2] mode=linear|linear|cubic padding_mode=zeros|border ~2",
    "AffineGrid [N,2,3] {N,C,H,W} align_corners=0|1",
    "RoiAlign [N,C,H,W] p[A,4] iN[A] output_height=2 output_width=3 mode=avg|max "
    "sampling_ratio=0|2 spatial_scale=2",
    "MaxRoiPool [4,C,H,W] u[A,5] pooled_shape=2,3 spatial_scale=1|2",
    "CropAndResize :com.microsoft [N,C,H,W] c[A,4] iN[A] {D,B} mode=bilinear|nearest",
    "RandomNormalLike [N,C,H,W] seed=3 mean=1 scale=2",
    "RandomUniformLike [N,C,H,W] seed=3 low=-1 high=2",
    "Col2Im [N,3C,W] {W} {3} pads=1,1",
    "MaxUnpool [N,C,W] iC[N,C,W] kernel_shape=2 strides=2",
    "CenterCropPad [N,C,H,W] {D,B} axes=2,-1",
    "RoiAlign [N,C,4H,4W] u[A,4] iN[A] output_height=2 output_width=1 mode=avg|max "
    "sampling_ratio=0|5 spatial_scale=7",
    "DepthToSpace [N,4C,H,W] blocksize=2 mode=DCR|CRD",
    "SpaceToDepth [N,C,2H,2W] blocksize=2",

    REDUCE("ReduceSum"),
    REDUCE("ReduceMean"),
    REDUCE("ReduceMax"),
    REDUCE("ReduceMin"),
    REDUCE("ReduceProd"),
    REDUCE("ReduceL1"),
    REDUCE("ReduceL2"),
    REDUCE("ReduceLogSumExp"),
    REDUCE("ReduceSumSquare"),
    "ReduceLogSum +3 " TENSORS " {1}|{-1}| keepdims=0|1",
    "ReduceMin i900[C] keepdims=0|1",
    "ReduceMax i900[C] {0}| keepdims=0|1",
    "ReduceProd i9[A] keepdims=0|1",
    "ReduceSum [N,0,W] {1}",
    "ReduceMean +3 [N,A,32H,32W]|[A,32C,3,H] {2,3}|{1}|{2}| keepdims=0|1 ~2",
    "ReduceL2 [N,A,32H,32W] {2,3} keepdims=0|1 ~2",
    "ReduceMax ! [N,C,H,W] {1}|{2,3}|{3}",
    "ReduceMean [N,C,H,W] {2,3}|{-1,-2} keepdims=0|1",
    "ReduceMean @13 [N,C,D,H,W] axes=2,3,4|1 keepdims=0|1",
    "ArgMax " TENSORS " axis=0|1|-1 keepdims=0|1 select_last_index=0|1",
    "ArgMin " TENSORS " axis=0|1|-1 keepdims=0|1 select_last_index=0|1",
    "ArgMax ! [N,C,H,4W] axis=1|3 select_last_index=0|0|1",
    "ArgMin ! [N,C,H,4W] axis=1|3 select_last_index=0|0|1",
    "TopK [N,4C,4W] {A} axis=1|-1 largest=0|1",
    "TopK !| [N,40C] {C}|{40C}|{1} largest=0|1",
    "CumSum " TENSORS " i0|i1|i-1 exclusive=0|1 reverse=0|1",

    "Reshape [N,C,H,W] {0,-1}|{0,0,-1}|{-1}",
    "Flatten [N,C,H,W] axis=1|2",
    "Transpose [N,C,H,W] perm=0,2,3,1|0,3,1,2|3,2,1,0",
    "Squeeze [N,1,H,1] {1}|{1,3}",
    "Unsqueeze [N,C] {0}|{2,3}",
    "Concat [N,C,H,W] [N,K,H,W] [N,A,H,W]| axis=1",
    "Split [N,2C,H,W] num_outputs=2 axis=1 >2",
    "Slice [N,2C,H,W] {1}|{-1} {100}|{0} {1} {1}|{2}|{-1}",
    "Expand [N,1,H,1] {N,C,H,W}",
    "Tile [N,C,H] {A,1,B}|{1,2,1}",
    "Gather [A,C,H,W] iA[]|iA[B]|iA[B,D] axis=0",
    "Gather [N,H,C] iH[]|iH[B]|iH[B,D] axis=1",
    "Gather [N,C,H,W] iC[K] axis=1",
    "Gather [A,1500W] iA[B] axis=0", /* runs that are cut */
    "GatherElements [N,C,H] iC[N,A,H] axis=1",
    "GatherND [H,H,C] iH[A,2]|iH[A,B,1]",
    "GatherND [A,H,C] iH[A,B,1] batch_dims=1",
    "ScatterND [H,W,C] iH[A,1] [A,W,C] reduction=none|add|mul|max|min",
    "ScatterND [H,H,C] iH[B,A,2] [B,A,C]",
    "ScatterND [A,1500W] iA[B,1] [B,1500W] reduction=none|add",
    "ScatterElements [N,C,H] iC[N,A,H] [N,A,H] axis=1 reduction=none|add|mul|max|min",
    "Scatter @9 [N,C,H] iC[N,A,H] [N,A,H] axis=1",
    "Compress [N,C,H] b[C] axis=1",
    "Compress [N,C,H] b[C]",
    "Unique b[N,C,H] >1|>4 sorted=0|1",
    "Unique b[C,2] axis=0 >4",
    "ReverseSequence [H,N,C] iH[N]",
    "OneHot iC[N,H] iC v{0,1}|v{2,5} axis=-1|0|1",
    "CumProd [N,C,H] i0|i-1 exclusive=0|1 reverse=0|1",
    "Trilu [N,H,C] i0|i1|i-2| upper=0|1",
    "Shape " TENSORS " start=0|1",
    "Size " TENSORS,
    "Constant value_ints=1,2,3",
    "Constant value_float=1.5",
    "ConstantOfShape {N,C,H}",
    "Range v1 v9|v70 v1|v2",
    "NonZero b[N,C,H]|[H,W]",
    "NonMaxSuppression u[N,C,4] u[N,A,C] {3}|{100} f{0.3} f{1}| center_point_box=0|1",
    "NonMaxSuppression !| [N,3C,4] [N,A,3C] {1000} f{0}|f{0.6} f{0}| center_point_box=0|1",
    NULL,
};
