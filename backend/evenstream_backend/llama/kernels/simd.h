// The thin layer over the instruction set. Everything else is written once, for vectors of LANES 32-bit lanes.
#pragma once

// GCC 12 warns of its own AVX-512 header, which leaves unused operands undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>
#include <cstring>
#include <initializer_list>

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 16")

namespace evenstream {

#ifdef EVENSTREAM_AVX512
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif

using Half = uint16_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(4 * LANES)));

template <class T> INLINE T load(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

template <class T> INLINE void store(void* to, T value) { memcpy(to, &value, sizeof value); }

// The same four bytes in every lane.
INLINE Ints broadcast(const void* from) { return Ints{} + load<int32_t>(from); }
INLINE Floats splat(float value) { return (Floats)broadcast(&value); }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Stops the compiler from reading a value again at each use, or from regrouping sums until the registers run out.
template <class Vector> INLINE void keep_in_register([[maybe_unused]] Vector& value) {
#if !defined(EVENSTREAM_AVX512) || defined(__AVX512F__) // An emulated vector has no register.
    asm("" : "+v"(value));
#endif
}

#ifdef EVENSTREAM_AVX512

constexpr int NUM_REGISTERS = 32;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE bool any_greater(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
INLINE Ints round_to_ints(Floats values) { return (Ints)_mm512_cvtps_epi32(values); }
INLINE Floats load_halves(const Half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_widened(float* to, __m256i halves) { store(to, _mm512_cvtph_ps(halves)); }
INLINE void store_bytes(int8_t* to, Ints values) { store(to, _mm512_cvtepi32_epi8((__m512i)values)); }
INLINE Ints load_bytes(const void* from) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
INLINE Ints load_byte_pairs(const void* from) { return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(from)); }

INLINE Words look_up(__m128i table, Words indexes) {
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)indexes);
}

INLINE Ints shuffle_bytes(Ints bytes, Ints order) { return (Ints)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)order); }
INLINE Shorts multiply_bytes(Words a, Ints b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE Ints multiply_shorts(Ints a, Ints b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

#else

constexpr int NUM_REGISTERS = 16;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE bool any_greater(Floats a, Floats b) { return _mm256_movemask_ps((__m256)(a > b)); }
INLINE Ints round_to_ints(Floats values) { return (Ints)_mm256_cvtps_epi32(values); }
INLINE Floats load_halves(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

// Sixteen halves become floats.
INLINE void store_widened(float* to, __m256i halves) {
    store(to, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
    store(to + 8, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)));
}

INLINE void store_bytes(int8_t* to, Ints values) {
    __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
    store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

// A signed byte for each lane; and two for each lane, as a pair of 16-bit numbers.
INLINE Ints load_bytes(const void* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))); }
INLINE Ints load_byte_pairs(const void* from) { return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(from)); }

// Each byte, from 0 to 15, picks a byte of the table.
INLINE Words look_up(__m128i table, Words indexes) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)indexes);
}

// Each byte of `order` picks one of the sixteen bytes around it.
INLINE Ints shuffle_bytes(Ints bytes, Ints order) { return (Ints)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)order); }

// Both add each product to its neighbour's. The bytes of `a` are unsigned.
INLINE Shorts multiply_bytes(Words a, Ints b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE Ints multiply_shorts(Ints a, Ints b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

#endif

#ifdef EVENSTREAM_VNNI

constexpr bool HAS_VNNI = true;

INLINE Ints dot_pairs(Ints total, Ints a, Ints b) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)total, (__m512i)a, (__m512i)b);
}

INLINE Ints to_scales(Ints pairs, int which) { return (which ? pairs : (Ints)((Words)pairs << 16)) >> 16; }

constexpr int run_length(int) { return 8; }
INLINE Ints dot_bytes(Ints run, Words weights, Ints inputs) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)run, (__m512i)weights, (__m512i)inputs);
}
INLINE Ints add_run(Ints total, Ints run, Ints scales) { return total + run * scales; }

#else

constexpr bool HAS_VNNI = false;

// Adds to each lane the dot product of two pairs of 16-bit numbers.
INLINE Ints dot_pairs(Ints total, Ints a, Ints b) {
    total += multiply_shorts(a, b);
    keep_in_register(total);
    return total;
}

// One of each lane's pair, in the form in which `add_run` takes it.
INLINE Ints to_scales(Ints pairs, int which) {
    static constexpr int32_t PLACES[] = {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
    return shuffle_bytes(pairs, load<Ints>(PLACES) * 0x04040404 + (which ? 0x03020302 : 0x01000100));
}

// `dot_bytes` adds to each lane the dot product of four unsigned weights and four signed inputs. It sums in 16 bits,
// so after a run whose length depends on the largest weight, `add_run` must scale the run and add it to a total.
constexpr int run_length(int largest) { return largest < 16 ? 8 : largest < 32 ? 4 : 2; }
INLINE Ints dot_bytes(Ints run, Words weights, Ints inputs) {
    run = (Ints)((Shorts)run + multiply_bytes(weights, inputs));
    keep_in_register(run);
    return run;
}
INLINE Ints add_run(Ints total, Ints run, Ints scales) { return dot_pairs(total, run, scales); }

#endif

// Folds the lanes into one value, always in the same order.
template <class Vector, class Fold> INLINE auto reduce(Vector values, Fold fold) {
    auto low = load<__m256>(&values);
    if constexpr (LANES == 16) low = fold(low, load<__m256>((const char*)&values + 32));
    low = fold(low, _mm256_permute2f128_ps(low, low, 1));
    low = fold(low, _mm256_shuffle_ps(low, low, 0x4E));
    return fold(low, _mm256_shuffle_ps(low, low, 0xB1))[0];
}

INLINE float sum_of(Floats values) {
    return reduce(values, [](__m256 a, __m256 b) { return a + b; });
}

INLINE float max_of(Floats values) {
    return reduce(values, [](__m256 a, __m256 b) { return _mm256_max_ps(a, b); });
}

// Two to a power of at most 127, within three parts in a million. Below -100 it is exactly 0.
INLINE Floats exp2(Floats power) {
    Ints whole = round_to_ints(power);
    Floats rest = power - to_floats(whole), series = splat(1.3333558e-3f);
    UNROLL for (float term : {9.6181291e-3f, 5.5504109e-2f, 2.4022651e-1f, 6.9314718e-1f, 1.0f}) {
        series = fma(series, rest, splat(term));
    }
    return (Floats)(((Words)series + ((Words)whole << 23)) & ~(Words)(power < -100));
}

// Writes eight columns of sixteen rows of halves as eight rows of sixteen floats.
INLINE void transpose(const Half* const* rows, int column, float* to, int pitch) {
    __m256i a[8], b[8];
    UNROLL for (int i = 0; i < 8; i++) {
        a[i] = _mm256_set_m128i(load<__m128i>(rows[i + 8] + column), load<__m128i>(rows[i] + column));
    }
    UNROLL for (int round = 0; round < 3; round++) {
        UNROLL for (int i = 0; i < 4; i++) {
            b[2 * i] = _mm256_unpacklo_epi16(a[i], a[i + 4]);
            b[2 * i + 1] = _mm256_unpackhi_epi16(a[i], a[i + 4]);
        }
        UNROLL for (int i = 0; i < 8; i++) a[i] = b[i];
    }
    UNROLL for (int i = 0; i < 8; i++) store_widened(to + i * pitch, a[i]);
}

} // namespace evenstream
