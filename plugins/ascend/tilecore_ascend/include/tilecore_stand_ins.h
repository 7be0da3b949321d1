// What Bisheng has built in, for stock Clang to parse PTO's A2/A3 headers with. It fits the releases that the tests pin.
#include <cstddef>
#include <cstdint>
#include <type_traits>

#define __CCE_AICORE__ 220
#define __global__
#define __aicore__
#define __tf__
#define __in__
#define __out__
#define __gm__
#define __ubuf__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__
#define __fbuf__
#define __biasbuf__
#define __cce_get_tile_ptr(tile) tile
#define TC_LAUNCH(kernel, cores, stream, ...) kernel(__VA_ARGS__)

using half = _Float16;
using float16_t = half;
using float32_t = float;
using bfloat16_t = __bf16;

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_ALL, PIPE_FIX };
enum event_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };
enum QuantMode_t { DEQF16, F322BF16, F322F16, NoQuant, QF322B8_PRE, QF322BF16_PRE, QF322F16_PRE, REQ8, SHIFTS322S16,
    QS322BF16_PRE, VQS322BF16_PRE, VDEQF16, VQF322B8_PRE, VREQ8, VSHIFTS322S16 };
enum pad_t {};
enum cache_line_t { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum { DSB_DDR, ONLY_VALUE, ATOMIC_S32, ATOMIC_SUM };
namespace __cce_scalar {
void pipe_barrier(pipe_t);
enum addr_cal_mode_t {};
}  // namespace __cce_scalar
using __cce_scalar::addr_cal_mode_t;
void pipe_barrier(pipe_t);
void set_flag(pipe_t, pipe_t, int);
void wait_flag(pipe_t, pipe_t, int);
uint32_t get_block_idx();
template <class T> void st_atomic(T, __gm__ T *);

struct BuiltIn {
  template <class... Arguments> int64_t operator()(Arguments...) const { return 0; }
};
extern BuiltIn copy_cbuf_to_gm, copy_gm_to_cbuf_multi_nd2nz_b16, copy_gm_to_cbuf_multi_nd2nz_b32s,
    copy_gm_to_cbuf_multi_nd2nz_b8, copy_gm_to_ubuf, copy_gm_to_ubuf_align_b16, copy_gm_to_ubuf_align_b32,
    copy_gm_to_ubuf_align_b8, copy_matrix_cc_to_gm, copy_ubuf_to_gm, copy_ubuf_to_gm_align_b16,
    copy_ubuf_to_gm_align_b32, copy_ubuf_to_gm_align_b8, copy_ubuf_to_ubuf, create_cbuf_matrix, create_cbuf_matrix_bf16,
    dcci, dsb, ffts_cross_core_sync, get_block_num, get_ctrl, get_subblockdim, get_subblockid, img2colv2_cbuf_to_ca,
    img2colv2_cbuf_to_cb, ld_dev, load_cbuf_to_ca_transpose, load_cbuf_to_cb, load_cbuf_to_cb_transpose, mad, max,
    sbitset0, sbitset1, set_atomic_add, set_atomic_bf16, set_atomic_f16, set_atomic_f32, set_atomic_none,
    set_atomic_s16, set_atomic_s32, set_atomic_s8, set_cmpmask, set_ctrl, set_deqscale, set_ffts_base_addr, set_fmatrix,
    set_fmatrix_b, set_l1_3d_size, set_l3d_rpt, set_mask_count, set_mask_norm, set_mov_pad_val, set_nd_para,
    set_padding, set_st_atomic_cfg, set_vector_mask, trap, vabs, vadd, vadds, vbrcb, vcadd, vcmax, vcmin, vcmpv_eq,
    vcmpv_ge, vcmpv_gt, vcmpv_le, vcmpv_lt, vcmpv_ne, vcmpvs_eq, vcmpvs_ge, vcmpvs_gt, vcmpvs_le, vcmpvs_lt, vcmpvs_ne,
    vconv_bf162f32, vconv_f162f32, vconv_f162s16f, vconv_f162s16r, vconv_f162s16z, vconv_f162s32a, vconv_f162s32c, vconv_f162s32f, vconv_f162s32r,
    vconv_f162s32z, vconv_f162s8a, vconv_f162s8c, vconv_f162s8f, vconv_f162s8r, vconv_f162s8z, vconv_f162u8a,
    vconv_f162u8c, vconv_f162u8f, vconv_f162u8r, vconv_f162u8z, vconv_f322bf16a, vconv_f322bf16c, vconv_f322bf16f,
    vconv_f322bf16r, vconv_f322bf16z, vconv_f322f16, vconv_f322f16a, vconv_f322f16c, vconv_f322f16f, vconv_f322f16o,
    vconv_f322f16r, vconv_f322f16z, vconv_f322f32f, vconv_f322f32z, vconv_f322s32a, vconv_f322s32c, vconv_f322s32f,
    vconv_f322s32r, vconv_f322s32z, vconv_s162f16, vconv_s162f16a, vconv_s162f16c, vconv_s162f16f, vconv_s162f16r,
    vconv_s162f16z, vconv_s162f32, vconv_s322f32, vconv_s322f32a, vconv_s322f32c, vconv_s322f32f, vconv_s322f32r,
    vconv_s322f32z, vconv_s322s16, vconv_s82f16, vconv_u82f16, vdiv, vector_dup, vexp, vln, vmax, vmin, vmul, vmuls, vnot,
    vsel, vsqrt, vsub, wait_flag_dev;

// Device functions are marked [aicore], which is not C++. The header that says so leaves it out for the cost model.
#define __COSTMODEL
#define bfloat16_t bfloat16_of_the_cost_model
#include <pto/common/type.hpp>
#undef bfloat16_t
#undef __COSTMODEL
#undef AICORE  // older ones do not
#define AICORE

// Where __CCE_AICORE__ is defined, this header tells `__gm__ T` from `T`, which are one type here.
#undef __CCE_AICORE__
#include <pto/common/arch_macro.hpp>
#include <pto/common/pto_tile.hpp>
#define __CCE_AICORE__ 220

#include "tilecore_pto.h"
