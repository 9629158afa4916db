// GELU, for which ggml looks each value up in a table. That took a fifth of a small embedding model's pass.
#pragma once

#include "simd.h"
#include "team.h"

namespace evenstream {

struct Gelu : TensorTraits {
    static bool covers(const ggml_tensor* node) {
        return ggml_get_unary_op(node) == GGML_UNARY_OP_GELU && node->type == GGML_TYPE_F32 &&
               node->ne[0] % LANES == 0 && ggml_is_contiguous(node) && ggml_is_contiguous(node->src[0]);
    }

    bool work_size(int, const ggml_tensor*, size_t&) override { return false; }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* node) override {
        const float* from = (const float*)node->src[0]->data;
        const int64_t total = ggml_nelements(node) / LANES, thread = params->thread, size = params->num_threads;
        for (int64_t i = total * thread / size; i < total * (thread + 1) / size; i++) {
            // The usual form with tanh, as x / (1 + 2 ** power).
            Floats x = load<Floats>(from + i * LANES), power = x * fma(x * x, splat(-0.10294324f), splat(-2.3022082f));
            store((float*)node->data + i * LANES, x / (1 + exp2(-max(-power, splat(-100)))));
        }
        return true;
    }
};

} // namespace evenstream
