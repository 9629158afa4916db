// A token's activations, rounded to eight bits block by block, as ggml rounds them.
#pragma once

#include "simd.h"

namespace evenstream {

// Rounds values to whole numbers from -127 to 127, hands them over a vector at a time, and returns their scale.
template <int SIZE, class Take> INLINE float round_block(const float* values, Take take) {
    Floats largest{};
    for (int i = 0; i < SIZE; i += LANES) largest = max(largest, (Floats)(load<Ints>(values + i) & INT32_MAX));
    float top = max_of(largest), inverse = top > 1e-30f ? 127 / top : 0;
    for (int i = 0; i < SIZE; i += LANES) take(i, round_to_ints(load<Floats>(values + i) * inverse));
    return top / 127;
}

INLINE int sum_of_16(const int8_t* values) {
    __m128i halves = _mm_sad_epu8(load<__m128i>(values) ^ _mm_set1_epi8(-128), __m128i{});
    return halves[0] + halves[1] - 16 * 128;
}

// One token's share of a block of 32, for weights that are stored ZERO too high.
template <int ZERO> struct ByteInput {
    int8_t values[32];
    float scale;
    int32_t correction;

    void quantize(const float* from) {
        scale = round_block<32>(from, [&](int i, Ints rounded) { store_bytes(values + i, rounded); });
        correction = -ZERO * (sum_of_16(values) + sum_of_16(values + 16));
    }
};

struct ShortInput {
    int16_t values[32];
    float scale;

    void quantize(const float* from) {
        int8_t bytes[32];
        scale = round_block<32>(from, [&](int i, Ints rounded) { store_bytes(bytes + i, rounded); });
        for (int i = 0; i < 32; i += 2 * LANES) store(values + i, load_byte_pairs(bytes + i));
    }
};

// One token's share of a block of 256, with the sum of each of its NUM_PARTS parts.
template <int NUM_PARTS> struct SuperInput {
    int8_t values[256];
    int16_t sums[NUM_PARTS];
    float scale;

    void quantize(const float* from) {
        scale = round_block<256>(from, [&](int i, Ints rounded) { store_bytes(values + i, rounded); });
        for (auto& sum : sums) sum = 0;
        for (int i = 0; i < 16; i++) sums[i * NUM_PARTS / 16] += sum_of_16(values + 16 * i);
    }
};

} // namespace evenstream
