// The weight formats, repacked. A block here is one of ggml's blocks from each of LANES rows, a row to a lane.
//
// So a product needs no sum across lanes, and weights that are unpacked once serve every token. All sums within a
// block are exact, and blocks are added in order, so a token's result does not depend on its company.
//
// A format has `take`, which copies in one row's block, and `multiply`, which adds its product with some tokens.
#pragma once

#include <type_traits>

#include "simd.h"

namespace evenstream {

constexpr int MAX_TOKENS = 16; // In one call of `multiply`.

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

// COUNT four-byte words of each row.
template <int COUNT> struct Interleaved {
    uint32_t words[COUNT][LANES];

    void take(int row, const uint8_t* from) {
        for (int i = 0; i < COUNT; i++) words[i][row] = load<uint32_t>(from + 4 * i);
    }

    // WIDTH bits from each byte of a word.
    template <int WIDTH> INLINE Words bits(int word, int shift) const {
        return load<Words>(words[word]) >> shift & ((1u << WIDTH) - 1) * 0x01010101;
    }
};

// Asks for the weights that follow. The hardware alone stops at each page, and while many tokens are multiplied.
template <int NUM_PARTS, class Block> INLINE void prefetch(const Block* block, int part) {
    constexpr int DISTANCE = 2048, SHARE = (sizeof(Block) / NUM_PARTS + 63) / 64 * 64;
    UNROLL for (int i = 0; i < SHARE; i += 64) {
        __builtin_prefetch((const char*)block + DISTANCE + part * (sizeof(Block) / NUM_PARTS) + i);
    }
}

// Blocks of 32 weights with one scale. `Format` gives `scales`, and four weights a lane, from 0 to LARGEST, by `word`.
template <class Format, int ZERO, int LARGEST> struct SmallBlock {
    using Input = ByteInput<ZERO>;
    static constexpr int SIZE = 32;

    INLINE void multiply(const Input* inputs, int num_tokens, Floats* out) const {
        auto& self = static_cast<const Format&>(*this);
        prefetch<1>(&self, 0);
        Words weights[8];
        UNROLL for (int i = 0; i < 8; i++) weights[i] = self.word(i);
        Floats scales = self.scales();
        for (int t = 0; t < num_tokens; t++) {
            Ints sum = dot_bytes<8, LARGEST>(broadcast(&inputs[t].correction), weights, inputs[t].values);
            out[t] = fma(to_floats(sum), scales * inputs[t].scale, out[t]);
        }
    }
};

struct Q4_0 : SmallBlock<Q4_0, 8, 15> {
    Interleaved<4> nibbles;
    Half scale[LANES];

    void take(int row, const uint8_t* from) {
        scale[row] = load<Half>(from);
        nibbles.take(row, from + 2);
    }
    INLINE Words word(int i) const { return nibbles.bits<4>(i % 4, i / 4 * 4); }
    INLINE Floats scales() const { return load_halves(scale); }
};

struct Q5_0 : SmallBlock<Q5_0, 16, 31> {
    Interleaved<4> nibbles;
    Interleaved<1> fifth_bits; // Bit i of each byte belongs to word i.
    Half scale[LANES];

    void take(int row, const uint8_t* from) {
        scale[row] = load<Half>(from);
        uint32_t stored = load<uint32_t>(from + 2), &spread = fifth_bits.words[0][row] = 0;
        for (int i = 0; i < 32; i++) spread |= (stored >> i & 1) << (i % 4 * 8 + i / 4);
        nibbles.take(row, from + 6);
    }
    INLINE Words word(int i) const { return nibbles.bits<4>(i % 4, i / 4 * 4) | fifth_bits.bits<1>(0, i) << 4; }
    INLINE Floats scales() const { return load_halves(scale); }
};

struct MXFP4 : SmallBlock<MXFP4, 12, 24> {
    Interleaved<4> nibbles;
    uint8_t exponent[LANES];

    void take(int row, const uint8_t* from) {
        exponent[row] = from[0];
        nibbles.take(row, from + 1);
    }
    INLINE Words word(int i) const {
        // Twice the value of each four-bit float, plus 12.
        __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
        return look_up(table, nibbles.bits<4>(i % 4, i / 4 * 4));
    }
    INLINE Floats scales() const { return (Floats)((load_bytes(exponent) & 0xFF) << 23) * 0.5f; }
};

struct Q8_0_Bytes : SmallBlock<Q8_0_Bytes, 128, 255> {
    Interleaved<8> bytes;
    Half scale[LANES];

    void take(int row, const uint8_t* from) {
        scale[row] = load<Half>(from);
        bytes.take(row, from + 2);
        for (auto& word : bytes.words) word[row] ^= 0x80808080;
    }
    INLINE Words word(int i) const { return load<Words>(bytes.words[i]); }
    INLINE Floats scales() const { return load_halves(scale); }
};

// Without VNNI, products of whole bytes overflow their 16-bit sums. Widening both sides is the cheapest way round.
struct Q8_0_Shorts {
    using Input = ShortInput;
    static constexpr int SIZE = 32;
    uint16_t pairs[16][LANES];
    Half scale[LANES];

    void take(int row, const uint8_t* from) {
        scale[row] = load<Half>(from);
        for (int i = 0; i < 16; i++) pairs[i][row] = load<uint16_t>(from + 2 + 2 * i);
    }

    INLINE void multiply(const Input* inputs, int num_tokens, Floats* out) const {
        Floats scales = load_halves(scale);
        UNROLL for (int half = 0; half < 2; half++) { // So that the weights fit in registers.
            prefetch<2>(this, half);
            Ints weights[8];
            UNROLL for (int i = 0; i < 8; i++) weights[i] = load_byte_pairs(pairs[8 * half + i]);
            for (int t = 0; t < num_tokens; t++) {
                Ints sum{};
                UNROLL for (int i = 0; i < 8; i++) {
                    sum = dot_pairs(sum, weights[i], broadcast(inputs[t].values + 16 * half + 2 * i));
                }
                out[t] = fma(to_floats(sum), scales * inputs[t].scale, out[t]);
            }
        }
    }
};

using Q8_0 = std::conditional_t<HAS_VNNI, Q8_0_Bytes, Q8_0_Shorts>;

// Blocks of 256 weights in NUM_PARTS parts. A weight is `scale * part_scale * stored - offset * part_offset`.
// `Format` fills those in, and gives word `i` of each `slice` of 32 stored weights.
template <class Format, int NUM_PARTS, int LARGEST> struct SuperBlock {
    using Input = SuperInput<NUM_PARTS>;
    static constexpr int SIZE = 256, PARTS_IN_SLICE = NUM_PARTS / 8, WORDS_IN_PART = 8 / PARTS_IN_SLICE;
    int8_t part_scale[NUM_PARTS][LANES], part_offset[NUM_PARTS / 2][LANES][2];
    Half scale[LANES];

    INLINE void multiply(const Input* inputs, int num_tokens, Floats* out) const {
        auto& self = static_cast<const Format&>(*this);
        Ints totals[MAX_TOKENS];
        UNROLL for (int slice = 0; slice < 8; slice++) {
            prefetch<8>(&self, slice);
            Words weights[8];
            Ints scales[PARTS_IN_SLICE];
            UNROLL for (int i = 0; i < 8; i++) weights[i] = self.word(slice, i);
            UNROLL for (int i = 0; i < PARTS_IN_SLICE; i++) {
                scales[i] = to_scales(load_bytes(part_scale[slice * PARTS_IN_SLICE + i]));
            }
            for (int t = 0; t < num_tokens; t++) {
                Ints total = slice ? totals[t] : Ints{};
                UNROLL for (int i = 0; i < PARTS_IN_SLICE; i++) {
                    const int8_t* values = inputs[t].values + 32 * slice + 4 * WORDS_IN_PART * i;
                    total = dot_bytes<WORDS_IN_PART, LARGEST>(total, weights + WORDS_IN_PART * i, values, scales[i]);
                }
                totals[t] = total;
            }
        }
        Floats scales = load_halves(scale), offsets = -self.offsets();
        Ints part_offsets[NUM_PARTS / 2];
        UNROLL for (int i = 0; i < NUM_PARTS / 2; i++) part_offsets[i] = load_byte_pairs(part_offset[i]);
        for (int t = 0; t < num_tokens; t++) {
            Ints excess{};
            UNROLL for (int i = 0; i < NUM_PARTS / 2; i++) {
                excess = dot_pairs(excess, part_offsets[i], broadcast(inputs[t].sums + 2 * i));
            }
            Floats sum = fma(to_floats(excess), offsets, to_floats(totals[t]) * scales);
            out[t] = fma(sum, splat(inputs[t].scale), out[t]);
        }
    }
};

// Q4_K and Q5_K.
template <int BITS> struct QK : SuperBlock<QK<BITS>, 8, (1 << BITS) - 1> {
    static constexpr int NUM_HIGH_WORDS = 8 * (BITS - 4);
    Half offset[LANES];
    Interleaved<NUM_HIGH_WORDS + 32> stored; // The fifth bits, if any, and then the nibbles.

    void take(int row, const uint8_t* from) {
        this->scale[row] = load<Half>(from);
        offset[row] = load<Half>(from + 2);
        const uint8_t* packed = from + 4; // Sixteen numbers of six bits.
        for (int i = 0; i < 4; i++) {
            this->part_scale[i][row] = packed[i] & 63;
            this->part_scale[i + 4][row] = (packed[i + 8] & 15) | packed[i] >> 6 << 4;
            this->part_offset[i / 2][row][i % 2] = packed[i + 4] & 63;
            this->part_offset[i / 2 + 2][row][i % 2] = packed[i + 8] >> 4 | packed[i + 4] >> 6 << 4;
        }
        stored.take(row, from + 16);
    }
    INLINE Words word(int slice, int i) const {
        Words low = stored.template bits<4>(NUM_HIGH_WORDS + slice / 2 * 8 + i, slice % 2 * 4);
        return BITS == 4 ? low : low | stored.template bits<1>(i, slice) << 4;
    }
    INLINE Floats offsets() const { return load_halves(offset); }
};

struct Q6_K : SuperBlock<Q6_K, 16, 63> {
    Interleaved<48> stored; // The nibbles, and then the top two bits.

    void take(int row, const uint8_t* from) {
        stored.take(row, from);
        for (int i = 0; i < 16; i++) part_scale[i][row] = part_offset[i / 2][row][i % 2] = from[192 + i];
        scale[row] = load<Half>(from + 208);
    }
    INLINE Words word(int slice, int i) const {
        int half = slice / 4, quarter = slice % 4;
        Words low = stored.bits<4>(16 * half + quarter % 2 * 8 + i, quarter / 2 * 4);
        return low | stored.bits<2>(32 + 8 * half + i, 2 * quarter) << 4;
    }
    INLINE Floats offsets() const { return load_halves(scale) * 32; }
};

} // namespace evenstream
