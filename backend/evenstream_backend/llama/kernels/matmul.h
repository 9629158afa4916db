// The product of weights with any number of tokens: MUL_MAT, and MUL_MAT_ID for experts.
#pragma once

#include <thread>
#include <utility>

#include "formats.h"
#include "team.h"

namespace evenstream {

// Up to MAX_TOKENS tokens that meet the same matrix.
struct Strip {
    int first, count;
};

// Which rows of the input meet which matrix. A dense product has one expert.
struct Routing {
    struct Token {
        const float* input;
        float* output;
    };
    struct Expert {
        int index, first_strip, end_strip;
    };
    std::vector<Token> tokens; // By expert.
    std::vector<Strip> strips;
    std::vector<Expert> experts; // Those that have a token.

    void route(const ggml_tensor* node) {
        const ggml_tensor *input = node->src[1], *ids = node->op == GGML_OP_MUL_MAT_ID ? node->src[2] : nullptr;
        auto for_each_token = [&](auto visit) {
            for (int i3 = 0; i3 < node->ne[3]; i3++)
                for (int i2 = 0; i2 < node->ne[2]; i2++)
                    for (int i1 = 0; i1 < node->ne[1]; i1++) visit(ids ? row_of<int32_t>(ids, i2)[i1] : 0, i1, i2, i3);
        };
        places.assign(node->src[0]->ne[2], 0);
        for_each_token([&](int expert, int, int, int) { places.at(expert)++; });
        strips.clear();
        experts.clear();
        int end = 0;
        for (int expert = 0; expert < (int)places.size(); expert++) {
            int count = std::exchange(places[expert], end), num_strips = divide_up(count, MAX_TOKENS);
            if (count) experts.push_back({expert, (int)strips.size(), (int)strips.size() + num_strips});
            for (int i = 0; i < num_strips; i++) {
                strips.push_back({end, (count + i) / num_strips});
                end += strips.back().count;
            }
        }
        tokens.resize(end);
        for_each_token([&](int expert, int i1, int i2, int i3) {
            tokens[places[expert]++] = {row_of<float>(input, i1 % input->ne[1], i2, i3),
                                        row_of<float>(node, i1, i2, i3)};
        });
    }

  private:
    std::vector<int> places;
};

struct Matmul : TensorTraits {
    virtual size_t packed_size(const ggml_tensor* weights) const = 0;
    virtual void repack(ggml_tensor* weights, const uint8_t* stored, int num_threads) const = 0;
};

// A matrix is a column of panels. A panel is LANES rows, as blocks in the order in which they are read.
template <class Block> class PackedMatmul : public Matmul {
    using Input = typename Block::Input;
    static constexpr size_t CACHED_BYTES = LANES << 14; // Weights that stay in a core's cache while every strip passes.

    static int num_blocks(const ggml_tensor* weights) { return weights->ne[0] / Block::SIZE; }
    static int num_panels(const ggml_tensor* weights) { return divide_up(weights->ne[1], LANES); }

  public:
    size_t packed_size(const ggml_tensor* weights) const override {
        return sizeof(Block) * num_blocks(weights) * num_panels(weights) * weights->ne[2];
    }

    void repack(ggml_tensor* weights, const uint8_t* stored, int num_threads) const override {
        const int64_t blocks = num_blocks(weights), panels = num_panels(weights), total = panels * weights->ne[2];
        auto repack_share = [=](int thread) {
            for (int64_t panel = total * thread / num_threads; panel < total * (thread + 1) / num_threads; panel++) {
                for (int lane = 0; lane < LANES; lane++) {
                    int64_t row = std::min(panel % panels * LANES + lane, weights->ne[1] - 1); // Padded with the last.
                    const uint8_t* from = stored + panel / panels * weights->nb[2] + row * weights->nb[1];
                    Block* to = (Block*)weights->data + panel * blocks;
                    for (int block = 0; block < blocks; block++)
                        to[block].take(lane, from + block * (weights->nb[1] / blocks));
                }
            }
        };
        std::vector<std::thread> threads;
        for (int thread = 1; thread < num_threads; thread++) threads.emplace_back(repack_share, thread);
        repack_share(0);
        for (auto& thread : threads) thread.join();
    }

    bool work_size(int, const ggml_tensor* node, size_t& size) override {
        size = Team::OWN_BYTES + sizeof(Input) * num_blocks(node->src[0]) * ggml_nrows(node);
        return true;
    }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* node) override {
        const Team team(*params);
        const ggml_tensor* weights = node->src[0];
        const int blocks = num_blocks(weights), panels = num_panels(weights);
        static thread_local Routing own_routing;
        Routing& routing = own_routing;
        routing.route(node);
        quantize(team, routing, blocks);

        bool is_read_once = routing.strips.size() == routing.experts.size();
        int longest = is_read_once ? INT32_MAX : divide_up(CACHED_BYTES, sizeof(Block) * blocks);
        team.share_out(routing.experts.size() * panels, longest, [&](int start, int end) {
            for (int i = start / panels; i * panels < end; i++) {
                auto [expert, first_strip, end_strip] = routing.experts[i];
                for (int s = first_strip; s < end_strip; s++) {
                    auto [first, count] = routing.strips[s];
                    for (int panel = std::max(start - i * panels, 0); panel < std::min(end - i * panels, panels);
                         panel++) {
                        const Block* from = (Block*)weights->data + ((size_t)expert * panels + panel) * blocks;
                        Floats sums[MAX_TOKENS];
                        multiply(from, blocks, team.shared<Input>() + (size_t)first * blocks, count, sums);
                        write(sums, &routing.tokens[first], count, panel * LANES, weights->ne[1]);
                    }
                }
            }
        });
        return true;
    }

  private:
    // A strip's inputs lie block by block, and within a block token by token. Each thread does an equal stretch.
    static void quantize(const Team& team, const Routing& routing, int blocks) {
        int64_t total = routing.tokens.size() * blocks;
        int64_t start = total * team.thread / team.size, end = total * (team.thread + 1) / team.size;
        for (auto [first, count] : routing.strips) {
            int64_t base = (int64_t)first * blocks;
            int end_block = std::clamp<int64_t>(divide_up(end - base, count), 0, blocks);
            for (int block = std::max<int64_t>(divide_up(start - base, count), 0); block < end_block; block++) {
                Input* to = team.shared<Input>() + base + block * count;
                for (int t = 0; t < count; t++) to[t].quantize(routing.tokens[first + t].input + block * Block::SIZE);
            }
        }
    }

    template <int COUNT = MAX_TOKENS>
    static void multiply(const Block* panel, int blocks, const Input* inputs, int count, Floats* out) {
        if constexpr (COUNT > 1) {
            if (count < COUNT) return multiply<COUNT - 1>(panel, blocks, inputs, count, out);
        }
        Floats sums[COUNT] = {};
        for (int block = 0; block < blocks; block++)
            panel[block].template multiply<COUNT>(inputs + block * COUNT, sums);
        UNROLL for (int t = 0; t < COUNT; t++) out[t] = sums[t];
    }

    static void write(const Floats* sums, const Routing::Token* tokens, int count, int row, int num_rows) {
        for (int t = 0; t < count; t++) {
            if (row + LANES <= num_rows)
                store(tokens[t].output + row, sums[t]);
            else
                memcpy(tokens[t].output + row, sums + t, sizeof(float) * (num_rows - row));
        }
    }
};

// The kernel for weights of this type, if there is one.
inline Matmul* matmul_for(ggml_type type) {
    static PackedMatmul<Q4_0> q4_0;
    static PackedMatmul<Q5_0> q5_0;
    static PackedMatmul<Q8_0> q8_0;
    static PackedMatmul<MXFP4> mxfp4;
    static PackedMatmul<QK<4>> q4_k;
    static PackedMatmul<QK<5>> q5_k;
    static PackedMatmul<Q6_K> q6_k;
    static PackedMatmul<F16> f16;
    switch (type) {
    case GGML_TYPE_F16: return &f16;
    case GGML_TYPE_Q4_0: return &q4_0;
    case GGML_TYPE_Q5_0: return &q5_0;
    case GGML_TYPE_Q8_0: return &q8_0;
    case GGML_TYPE_MXFP4: return &mxfp4;
    case GGML_TYPE_Q4_K: return &q4_k;
    case GGML_TYPE_Q5_K: return &q5_k;
    case GGML_TYPE_Q6_K: return &q6_k;
    default: return nullptr;
    }
}

// Routers and LoRA adapters: thin matrices of floats, left as they are stored. They are a small part of a pass, but
// llama.cpp sums them in another order for one token than for several, and that would undo all the rest.
struct ThinMatmul : TensorTraits {
    static bool covers(const ggml_tensor* node) {
        const ggml_tensor *weights = node->src[0], *input = node->src[1];
        bool is_float =
            weights->type == GGML_TYPE_F32 || weights->type == GGML_TYPE_F16 || weights->type == GGML_TYPE_BF16;
        return is_float && weights->op == GGML_OP_NONE && ggml_is_matrix(weights) && input->type == GGML_TYPE_F32 &&
               std::min(weights->ne[0], weights->ne[1]) <= 256;
    }

    bool work_size(int, const ggml_tensor*, size_t& size) override {
        size = Team::OWN_BYTES;
        return true;
    }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* node) override {
        const ggml_tensor* weights = node->src[0];
        const ggml_vec_dot_t dot = ggml_get_type_traits_cpu(GGML_TYPE_F32)->vec_dot;
        const ggml_to_float_t widen = ggml_get_type_traits(weights->type)->to_float;
        std::vector<float> widened(widen ? weights->ne[0] : 0);
        Routing routing;
        routing.route(node);
        Team(*params).share_out(weights->ne[1], INT32_MAX, [&](int start, int end) {
            for (int row = start; row < end; row++) {
                if (widen) widen(row_of(weights, row), widened.data(), weights->ne[0]);
                const float* values = widen ? widened.data() : row_of<float>(weights, row);
                for (auto token : routing.tokens)
                    dot(weights->ne[0], token.output + row, 0, values, 0, token.input, 0, 1);
            }
        });
        return true;
    }
};

} // namespace evenstream
