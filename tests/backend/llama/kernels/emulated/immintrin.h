// Stands before the compiler's header, so that the AVX-512 kernels run, slowly, on a CPU that has only AVX2.
#pragma GCC system_header
#include_next <immintrin.h>

#ifndef EVENSTREAM_EMULATED
#define EVENSTREAM_EMULATED
#define SIMDE_NO_INLINE // Or it takes minutes to compile.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#undef _mm512_madd_epi16 // Older releases of SIMDe give this alias four arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// Those that older releases of SIMDe lack, each as two halves.
#define EVENSTREAM_HALVES(Whole, Half, convert, ...)                                                                   \
    [](auto from) {                                                                                                    \
        Half halves[2];                                                                                                \
        for (int i = 0; i < 2; i++) halves[i] = convert(__VA_ARGS__);                                                  \
        Whole whole;                                                                                                   \
        __builtin_memcpy(&whole, halves, sizeof whole);                                                                \
        return whole;                                                                                                  \
    }
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtph_ps EVENSTREAM_HALVES(__m512, __m256, _mm256_cvtph_ps, ((__m128i*)&from)[i])
#define _mm512_cvtps_epi32 EVENSTREAM_HALVES(__m512i, __m256i, _mm256_cvtps_epi32, ((__m256*)&from)[i])
#define _mm512_cvtepi8_epi32 EVENSTREAM_HALVES(__m512i, __m256i, _mm256_cvtepi8_epi32, __m128i{from[i], 0})
#define _mm512_cvtepi32_epi8(from) (__m128i) __builtin_convertvector((__v16si)(from), __v16qi)
#endif
