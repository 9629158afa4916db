// The weight formats, repacked. A block here is one of ggml's blocks from each of LANES rows, a row to a lane.
//
// So a product needs no sum across lanes, and weights that are unpacked once serve every token. A token's sums
// run in one fixed order, so its result does not depend on its company.
//
// A format has `take`, which copies in one row's block, and `multiply`, which adds its product with some tokens.
#pragma once

#include <algorithm>
#include <type_traits>

#include "inputs.h"

namespace evenstream {

constexpr int MAX_TOKENS = 8; // In one call of `multiply`. Their sums stay in registers.

// COUNT four-byte words of each row.
template <int COUNT> struct Interleaved {
    uint32_t words[COUNT][LANES];

    void take(int row, const uint8_t* from) {
        for (int i = 0; i < COUNT; i++) words[i][row] = load<uint32_t>(from + 4 * i);
    }
    INLINE Words operator[](int i) const { return load<Words>(words[i]); }
};

// WIDTH bits of each byte, moved from one place in the byte to another.
template <int WIDTH, class Bytes> INLINE Bytes move_bits(Bytes bytes, int from, int to = 0) {
    return (from > to ? bytes >> (from - to) : bytes << (to - from)) & ((1u << WIDTH) - 1) * 0x01010101 << to;
}

// Asks for the weights that follow. The hardware alone stops at each page, and while many tokens are multiplied.
template <int NUM_PARTS, class Block> INLINE void prefetch(const Block* block, int part) {
    constexpr int DISTANCE = LANES == 16 ? 8192 : 2048, SHARE = (sizeof(Block) / NUM_PARTS + 63) / 64 * 64;
    UNROLL for (int i = 0; i < SHARE; i += 64) {
        __builtin_prefetch((const char*)block + DISTANCE + part * (sizeof(Block) / NUM_PARTS) + i);
    }
}

// Adds to each token's total `scales` times the dot product of `word(0)` to `word(NUM_WORDS - 1)` with its values.
template <int COUNT, int NUM_WORDS, int LARGEST, class Word, class Input>
INLINE void dot(Word word, Ints scales, const Input* inputs, int first_value, Ints* totals) {
    constexpr int RUN = std::min(run_length(LARGEST), NUM_WORDS);
    UNROLL for (int start = 0; start < NUM_WORDS; start += RUN) {
        Ints runs[COUNT] = {};
        UNROLL for (int i = start; i < start + RUN; i++) {
            Words weights = word(i);
            UNROLL for (int t = 0; t < COUNT; t++) {
                runs[t] = dot_bytes(runs[t], weights, broadcast(inputs[t].values + first_value + 4 * i));
            }
        }
        UNROLL for (int t = 0; t < COUNT; t++) totals[t] = add_run(totals[t], runs[t], scales);
    }
}

// Blocks of 32 weights with one scale. `Format` gives `scales`, and four weights a lane, from 0 to LARGEST, by `word`.
template <class Format, int ZERO, int LARGEST> struct SmallBlock {
    using Input = ByteInput<ZERO>;
    static constexpr int SIZE = 32;

    template <int COUNT> INLINE void multiply(const Input* inputs, Floats* out) const {
        auto& self = static_cast<const Format&>(*this);
        prefetch<1>(&self, 0);
        Ints sums[COUNT];
        UNROLL for (int t = 0; t < COUNT; t++) sums[t] = broadcast(&inputs[t].correction);
        dot<COUNT, 8, LARGEST>([&](int i) INLINED { return self.word(i); }, to_scales(Ints{} + 1, 0), inputs, 0, sums);
        Floats scales = self.scales();
        UNROLL for (int t = 0; t < COUNT; t++) out[t] = fma(to_floats(sums[t]), scales * inputs[t].scale, out[t]);
    }
};

struct Q4_0 : SmallBlock<Q4_0, 8, 15> {
    Interleaved<4> nibbles;
    Half scale[LANES];

    void take(int row, const uint8_t* from) {
        scale[row] = load<Half>(from);
        nibbles.take(row, from + 2);
    }
    INLINE Words word(int i) const { return move_bits<4>(nibbles[i % 4], i / 4 * 4); }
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
    INLINE Words word(int i) const {
        return move_bits<4>(nibbles[i % 4], i / 4 * 4) | move_bits<1>(fifth_bits[0], i, 4);
    }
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
        return look_up(table, move_bits<4>(nibbles[i % 4], i / 4 * 4));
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
    INLINE Words word(int i) const { return bytes[i]; }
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

    template <int COUNT> INLINE void multiply(const Input* inputs, Floats* out) const {
        prefetch<1>(this, 0);
        Ints sums[COUNT] = {};
        UNROLL for (int i = 0; i < 16; i++) {
            Ints weights = load_byte_pairs(pairs[i]);
            UNROLL for (int t = 0; t < COUNT; t++) sums[t] =
                dot_pairs(sums[t], weights, broadcast(inputs[t].values + 2 * i));
        }
        Floats scales = load_halves(scale);
        UNROLL for (int t = 0; t < COUNT; t++) out[t] = fma(to_floats(sums[t]), scales * inputs[t].scale, out[t]);
    }
};

using Q8_0 = std::conditional_t<HAS_VNNI, Q8_0_Bytes, Q8_0_Shorts>;

// Embedding models are usually kept at this precision, and their inputs are not rounded at all.
struct F16 {
    static constexpr int SIZE = 32;
    struct Input {
        float values[SIZE];
        void quantize(const float* from) { memcpy(values, from, sizeof values); }
    };
    Half columns[SIZE][LANES];

    void take(int row, const uint8_t* from) {
        for (int i = 0; i < SIZE; i++) columns[i][row] = load<Half>(from + 2 * i);
    }

    template <int COUNT> INLINE void multiply(const Input* inputs, Floats* out) const {
        prefetch<1>(this, 0);
        _Pragma("GCC unroll 4") for (int i = 0; i < SIZE; i++) {
            Floats weights = load_halves(columns[i]);
            UNROLL for (int t = 0; t < COUNT; t++) out[t] = fma(weights, splat(inputs[t].values[i]), out[t]);
        }
    }
};

// Blocks of 256 weights in NUM_PARTS parts. A weight is `scale * part_scale * stored - offset * part_offset`.
// `Format` gives the offsets, and word `i` of each part's stored weights.
template <class Format, int NUM_PARTS, int LARGEST> struct SuperBlock {
    using Input = SuperInput<NUM_PARTS>;
    using PartPairs = int8_t[NUM_PARTS / 2][LANES][2];
    static constexpr int SIZE = 256, WORDS_IN_PART = 64 / NUM_PARTS;
    PartPairs part_scales;
    Half scale[LANES];

    template <int COUNT> INLINE void multiply(const Input* inputs, Floats* out) const {
        auto& self = static_cast<const Format&>(*this);
        Ints totals[COUNT] = {};
        _Pragma("GCC unroll 1") for (int pair = 0; pair < NUM_PARTS / 2; pair++) {
            UNROLL for (int half = 0; half < 2; half++) {
                int part = 2 * pair + half;
                prefetch<NUM_PARTS>(&self, part);
                auto word = [&](int i) INLINED { return self.word(part, i); };
                Ints scales = to_scales(load_byte_pairs(part_scales[pair]), half);
                dot<COUNT, WORDS_IN_PART, LARGEST>(word, scales, inputs, 4 * WORDS_IN_PART * part, totals);
            }
        }
        Floats scales = load_halves(scale), offsets = -self.offsets();
        UNROLL for (int t = 0; t < COUNT; t++) {
            Ints excess{};
            UNROLL for (int i = 0; i < NUM_PARTS / 2; i++) {
                excess = dot_pairs(excess, load_byte_pairs(self.part_offsets()[i]), broadcast(inputs[t].sums + 2 * i));
            }
            Floats sum = fma(to_floats(excess), offsets, to_floats(totals[t]) * scales);
            out[t] = fma(sum, splat(inputs[t].scale), out[t]);
        }
    }
};

// Q4_K and Q5_K. Each part is stored as Q4_0 or Q5_0 stores a block, so that every shift is a constant.
template <int BITS> struct QK : SuperBlock<QK<BITS>, 8, (1 << BITS) - 1> {
    Half offset[LANES];
    int8_t offset_pairs[4][LANES][2];
    Interleaved<BITS> parts[8];

    void take(int row, const uint8_t* from) {
        this->scale[row] = load<Half>(from);
        offset[row] = load<Half>(from + 2);
        const uint8_t *packed = from + 4, *fifth_bits = from + 16, *nibbles = fifth_bits + 32 * (BITS - 4);
        for (int i = 0; i < 4; i++) { // Sixteen numbers of six bits.
            this->part_scales[i / 2][row][i % 2] = packed[i] & 63;
            this->part_scales[i / 2 + 2][row][i % 2] = (packed[i + 8] & 15) | packed[i] >> 6 << 4;
            offset_pairs[i / 2][row][i % 2] = packed[i + 4] & 63;
            offset_pairs[i / 2 + 2][row][i % 2] = packed[i + 8] >> 4 | packed[i + 4] >> 6 << 4;
        }
        UNROLL for (int part = 0; part < 8; part++) {
            auto low = [&](int i) {
                return move_bits<4>(load<uint32_t>(nibbles + part / 2 * 32 + 4 * i), part % 2 * 4);
            };
            UNROLL for (int i = 0; i < 4; i++) parts[part].words[i][row] = low(i) | low(i + 4) << 4;
            if constexpr (BITS == 5) {
                uint32_t& high = parts[part].words[4][row] = 0;
                UNROLL for (int i = 0; i < 8; i++) high |= move_bits<1>(load<uint32_t>(fifth_bits + 4 * i), part, i);
            }
        }
    }
    INLINE Words word(int part, int i) const {
        Words low = move_bits<4>(parts[part][i % 4], i / 4 * 4);
        return BITS == 4 ? low : low | move_bits<1>(parts[part][BITS - 1], i, 4);
    }
    INLINE auto& part_offsets() const { return offset_pairs; }
    INLINE Floats offsets() const { return load_halves(offset); }
};

struct Q6_K : SuperBlock<Q6_K, 16, 63> {
    alignas(Words) Interleaved<3> parts[16]; // A part's fourth word lies in the top two bits of the other three.

    void take(int row, const uint8_t* from) {
        scale[row] = load<Half>(from + 208);
        UNROLL for (int part = 0; part < 16; part++) {
            int half = part / 8, quarter = part / 2 % 4;
            const uint8_t *low = from + 64 * half + part % 4 * 16, *high = from + 128 + 32 * half + part % 2 * 16;
            auto whole = [&](int i) {
                return move_bits<4>(load<uint32_t>(low + 4 * i), quarter / 2 * 4) |
                       move_bits<2>(load<uint32_t>(high + 4 * i), 2 * quarter, 4);
            };
            UNROLL for (int i = 0; i < 3; i++) parts[part].words[i][row] = whole(i) | move_bits<2>(whole(3), 2 * i, 6);
            part_scales[part / 2][row][part % 2] = from[192 + part];
        }
    }
    INLINE Words word(int part, int i) const {
        auto& words = parts[part];
        if (i < 3) return move_bits<6>(words[i], 0);
        return move_bits<2>(words[0], 6) | move_bits<2>(words[1], 6, 2) | move_bits<2>(words[2], 6, 4);
    }
    INLINE auto& part_offsets() const { return part_scales; }
    INLINE Floats offsets() const { return load_halves(scale) * 32; }
};

} // namespace evenstream
