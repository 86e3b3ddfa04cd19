// AVX-512 with VNNI and BF16: Zen 4, Sapphire Rapids and later.
#include "avx512vnni.h"

#define SPECRACE_BF16_PAIRS
INLINE F32 dot_pairs(F32 sum, U32 w, U32 x) { return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)x); }
