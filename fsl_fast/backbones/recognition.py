"""timm's vision transformers, described for the engine by the layers that they are made of, whatever their names."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from timm import layers
from timm.layers.activations import QuickGELU
from timm.models import deit, eva, vision_transformer
from torch import Tensor, nn

from fsl_fast.backbones.description import Description, Tensors, Unrecognised, require
from fsl_fast.runtime.transformer import BlockSpec, LinearSpec, MlpSpec, NormSpec, TransformerSpec

NETWORKS = vision_transformer.VisionTransformer, eva.Eva
BLOCKS = vision_transformer.Block, eva.EvaBlock
ATTENTIONS = vision_transformer.Attention, eva.EvaAttention, getattr(layers, "AttentionRope", eva.EvaAttention)
ACTIVATIONS: dict[type, str] = {
    nn.GELU: "gelu",
    layers.GELU: "gelu",
    layers.GELUTanh: "gelu_tanh",
    QuickGELU: "quick_gelu",
    nn.SiLU: "silu",
}


def describe_transformer(owner: nn.Module, network: Any, size: int, class_token: bool) -> Description | None:
    """`owner` holds `network`, and its state dict names the tensors. None if it is not a plain transformer."""
    describer = _Describer(owner)
    try:
        with torch.no_grad():
            return Description(describer.transformer(network, size, class_token), describer.kept)
    except Unrecognised:
        return None


def _runs_as(layer: object, *kinds: Any) -> bool:
    """A subclass counts only if it computes the same."""
    return "forward" not in vars(layer) and any(type(layer).forward is kind.forward for kind in kinds)  # type: ignore[attr-defined]


def _absent(layer: object) -> bool:
    return layer is None or type(layer) is nn.Identity


def _require_absent(parent: nn.Module, *names: str) -> None:
    require(all(_absent(getattr(parent, name, None)) for name in names))


class _Describer(Tensors):
    def transformer(self, network: Any, size: int, class_token: bool) -> TransformerSpec:
        require(_runs_as(network, *NETWORKS) and _runs_as(network.patch_embed, layers.PatchEmbed))
        require(any(type(network).forward_features is kind.forward_features for kind in NETWORKS))
        _require_absent(network, "head", "head_dist")
        _require_absent(network.patch_embed, "norm")
        require(len(network.blocks) and not getattr(network, "rope_mixed", False))
        start, rope = self.start(network, size)
        halves = getattr(getattr(network.blocks[0], "attn", None), "rotate_half", False)
        pool = None if _absent(getattr(network, "attn_pool", None)) else network.attn_pool
        return TransformerSpec(
            size=size,
            patches=self.keep(network.patch_embed.proj.weight),
            start=self.keep(start),
            first_norm=self.norm(getattr(network, "norm_pre", None)),
            rotation=None if rope is None else self.keep(_rotation(rope, len(start), halves)),
            rotates_halves=halves,
            blocks=[self.block(block) for block in network.blocks],
            last_norm=self.norm(network.norm),
            class_token=class_token,
            pooled=_pooled(network, len(start), attends=pool is not None),
            pool=pool and self.pool(pool),
            pool_query=pool and self.keep(pool.q(pool.latent).flatten()),
            vector_norm=self.norm(network.fc_norm),
        )

    def start(self, network: Any, size: int) -> tuple[Tensor, Tensor | None]:
        """timm itself adds the positions and the prefix, in whichever of its ways this network does."""
        conv = network.patch_embed.proj
        side = conv.kernel_size[0]
        geometry = conv.in_channels, conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
        require(_runs_as(conv, nn.Conv2d) and geometry == (3, (side, side), (side, side), (0, 0), (1, 1), 1))
        require(size % side == 0 or not getattr(network.patch_embed, "dynamic_img_pad", False))
        try:
            found = network._pos_embed(network.patch_embed(conv.weight.new_zeros(1, 3, size, size)))
        except (AssertionError, RuntimeError) as error:  # it does not take this size, and will say so when it runs
            raise Unrecognised from error
        tokens, rope = found if isinstance(found, tuple) else (found, None)
        require(tokens.shape[1] == network.num_prefix_tokens + (size // side) ** 2)
        return tokens[0], rope

    def block(self, block: Any) -> BlockSpec:
        require(_runs_as(block, *BLOCKS) and _runs_as(block.attn, *ATTENTIONS))
        attention = block.attn
        _require_absent(attention, "q_norm", "k_norm", "gate")
        require(getattr(attention, "num_kv_groups", 1) == 1)
        if attention.qkv is None:
            inner = self.linear([attention.q_proj, attention.k_proj, attention.v_proj], block.norm1)
        elif getattr(attention, "q_bias", None) is None:
            inner = self.linear([attention.qkv], block.norm1)
        else:
            bias = torch.cat([attention.q_bias, attention.k_bias, attention.v_bias])
            inner = self.linear([attention.qkv], block.norm1, bias=bias)
        outer = self.linear([attention.proj], getattr(attention, "norm", None), _layer_scale(block, 1))
        mlp = self.mlp(block.mlp, block.norm2, _layer_scale(block, 2))
        return BlockSpec(heads=attention.num_heads, inner=inner, outer=outer, mlp=mlp)

    def pool(self, pool: Any) -> BlockSpec:
        """SigLIP's: one learned query attends to the tokens."""
        require(_runs_as(pool, layers.AttentionPoolLatent) and pool.latent_len == 1 and pool.pool)
        require(pool.mlp is not None)
        _require_absent(pool, "q_norm", "k_norm", "pos_embed")
        inner, outer = self.linear([pool.kv]), self.linear([pool.proj])
        return BlockSpec(heads=pool.num_heads, inner=inner, outer=outer, mlp=self.mlp(pool.mlp, pool.norm, None))

    def mlp(self, mlp: Any, norm: Any, factors: Tensor | None) -> MlpSpec:
        if _runs_as(mlp, layers.SwiGLU):
            up, values = self.linear([mlp.fc1_g], norm), self.linear([mlp.fc1_x])
        elif _runs_as(mlp, layers.GluMlp):
            half = mlp.fc1.out_features // 2
            gates, others = (slice(0, half), slice(half, 2 * half))[:: -1 if mlp.gate_last else 1]
            up, values = self.linear([mlp.fc1], norm, rows=gates), self.linear([mlp.fc1], rows=others)
        else:
            require(_runs_as(mlp, layers.Mlp))
            up, values = self.linear([mlp.fc1], norm), None
        require(type(mlp.act) in ACTIVATIONS)
        activation = "gelu_tanh" if getattr(mlp.act, "approximate", "") == "tanh" else ACTIVATIONS[type(mlp.act)]
        return MlpSpec(up=up, values=values, activation=activation, down=self.linear([mlp.fc2], mlp.norm, factors))

    def linear(
        self,
        parts: list[Any],
        norm: Any = None,
        factors: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        rows: slice = slice(None),
    ) -> LinearSpec:
        """Layers on one input, as one."""
        require(all(type(part) is nn.Linear and _runs_as(part, nn.Linear) for part in parts))
        if bias is None:
            biases = [part.weight.new_zeros(part.out_features) if part.bias is None else part.bias for part in parts]
            bias = biases[0] if len(parts) == 1 and rows.stop is None else torch.cat(biases)[rows]
        return LinearSpec(
            norm=self.norm(norm),
            weight=[(self.keep(part.weight), *rows.indices(part.out_features)[:2]) for part in parts],
            bias=self.keep(bias),
            factors=None if factors is None else self.keep(factors),
        )

    def norm(self, norm: Any) -> NormSpec | None:
        if _absent(norm):
            return None
        require(_runs_as(norm, nn.LayerNorm, layers.LayerNorm) and norm.weight is not None)
        beta = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
        return NormSpec(gamma=self.keep(norm.weight), beta=self.keep(beta), eps=norm.eps)


def _layer_scale(block: Any, branch: int) -> Tensor | None:
    if _absent(layer := getattr(block, f"ls{branch}", None)):
        return getattr(block, f"gamma_{branch}", None)
    require(_runs_as(layer, vision_transformer.LayerScale))
    return layer.gamma  # type: ignore[union-attr]


def _pooled(network: Any, tokens: int, attends: bool) -> tuple[int, int]:
    if type(network).forward_head is deit.VisionTransformerDistilled.forward_head:
        return 0, 2
    require(any(type(network).forward_head is kind.forward_head for kind in NETWORKS))
    if network.global_pool == "token" and not attends:
        return 0, 1
    require(attends or network.global_pool == "avg")
    # Where timm has no option for it, its attention pools take the prefix too.
    return 0 if getattr(network, "pool_include_prefix", attends) else network.num_prefix_tokens, tokens


def _rotation(rope: Tensor, tokens: int, halves: bool) -> Tensor:
    """timm's sines and cosines of the patches, as the factors of a `Rotation`. The prefix does not turn."""
    require(rope.ndim == 2)
    sines, cosines = rope.chunk(2, 1)
    channels, prefix = torch.arange(sines.shape[1], device=rope.device), (0, 0, tokens - len(rope), 0)
    first_of_pair = channels < len(channels) // 2 if halves else channels % 2 == 0
    return torch.stack([F.pad(cosines, prefix, value=1), F.pad(torch.where(first_of_pair, -sines, sines), prefix)], 1)
