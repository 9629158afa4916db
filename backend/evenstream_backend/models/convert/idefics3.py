"""The Idefics3 architecture of SmolVLM: a Llama, and a SigLIP image encoder that becomes its projector."""

from typing import Literal

import gguf
from pydantic import BaseModel, PositiveFloat, PositiveInt

from evenstream_backend.models.convert.checkpoint import Checkpoint
from evenstream_backend.models.convert.llama import Llama
from evenstream_backend.models.convert.tensors import Shape, Tensor, TensorStore


class _VisionConfig(BaseModel):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6


class _Config(BaseModel):
    vision_config: _VisionConfig
    scale_factor: PositiveInt = 2


class Idefics3(Llama):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, section="text_config")
        config = checkpoint.config(_Config)
        self._vision, self._scale = config.vision_config, config.scale_factor

    def tensor_name(self, stored_name: str) -> str:
        return super().tensor_name(stored_name).removeprefix("text_model.")

    def projector_header(self) -> gguf.GGUFWriter:
        vision, header = self._vision, gguf.GGUFWriter(None, "clip")
        preprocessor = self._checkpoint.json("preprocessor_config.json")
        header.add_type(gguf.GGUFType.MMPROJ)
        header.add_clip_has_vision_encoder(True)
        header.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
        header.add_vision_use_gelu(True)
        header.add_vision_image_size(vision.image_size)
        header.add_vision_patch_size(vision.patch_size)
        header.add_vision_embedding_length(vision.hidden_size)
        header.add_vision_feed_forward_length(vision.intermediate_size)
        header.add_vision_block_count(vision.num_hidden_layers)
        header.add_vision_head_count(vision.num_attention_heads)
        header.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
        header.add_vision_projection_dim(self._config.hidden_size)
        header.add_vision_projector_scale_factor(self._scale)
        header.add_vision_preproc_image_size(preprocessor["size"]["longest_edge"])
        header.add_vision_image_mean([float(mean) for mean in preprocessor["image_mean"]])
        header.add_vision_image_std([float(deviation) for deviation in preprocessor["image_std"]])
        return header

    def projector_tensors(self, store: TensorStore) -> dict[str, Tensor]:
        vision = self._vision
        hidden, inner, patch = vision.hidden_size, vision.intermediate_size, vision.patch_size
        layer: dict[str, tuple[str, Shape]] = {
            "ln1": ("layer_norm1", (hidden,)),
            "ln2": ("layer_norm2", (hidden,)),
            "ffn_up": ("mlp.fc1", (inner, hidden)),
            "ffn_down": ("mlp.fc2", (hidden, inner)),
            **{f"attn_{part}": (f"self_attn.{part}_proj", (hidden, hidden)) for part in ("q", "k", "v", "out")},
        }
        with_biases: dict[str, tuple[str, Shape]] = {
            "patch_embd": ("embeddings.patch_embedding", (hidden, 3, patch, patch)),
            "post_ln": ("post_layernorm", (hidden,)),
        } | {
            f"blk.{index}.{ours}": (f"encoder.layers.{index}.{theirs}", shape)
            for index in range(vision.num_hidden_layers)
            for ours, (theirs, shape) in layer.items()
        }
        tensors = {
            "mm.model.fc.weight": store.take(
                "connector.modality_projection.proj.weight", (self._config.hidden_size, hidden * self._scale**2)
            ),
            "v.position_embd.weight": store.take(
                "vision_model.embeddings.position_embedding.weight", ((vision.image_size // patch) ** 2, hidden)
            ),
        }
        for ours, (theirs, shape) in with_biases.items():
            tensors[f"v.{ours}.weight"] = store.take(f"vision_model.{theirs}.weight", shape)
            tensors[f"v.{ours}.bias"] = store.take(f"vision_model.{theirs}.bias", shape[:1])
        return tensors
