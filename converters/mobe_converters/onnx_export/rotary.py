"""Rotary position embeddings, computed at each step: tables would be as long as the context."""

import onnx_ir as ir
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.onnx_export.functions import FLOAT
from mobe_converters.onnx_export.graph import ModelGraph
from mobe_converters.onnx_export.nodes import Operand
from mobe_runtime import contract

ROTARY_TYPES = ("default", "linear", "yarn", "llama3", "longrope")


class Rotary:
    def __init__(self, model: Architecture, graph: ModelGraph, positions: ir.Value) -> None:
        self._graph, rotary = graph, model.skeleton.model.rotary_emb
        self._size, self._interleaved = 2 * len(rotary.inv_freq), model.decoder.interleaved_rotary
        frequencies: Operand = rotary.inv_freq.float().numpy()
        scale: Operand = float(rotary.attention_scaling)
        if rotary.rope_type == "longrope":
            frequencies, scale = self._by_length(model, positions)
        column = graph.op("Unsqueeze", graph.cast(positions, FLOAT), [2])
        angles = graph.op("Mul", column, frequencies)
        self._angles = [graph.op("Mul", graph.op(name, angles), scale) for name in ("Cos", "Sin")]

    def _by_length(self, model: Architecture, positions: ir.Value) -> tuple[ir.Value, ir.Value]:
        """LongRoPE turns all of a text by other angles, if it outruns the original context."""
        graph, config = self._graph, model.config
        original = config.rope_parameters["original_max_position_embeddings"]
        (short, scale), (long, _) = (
            ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=length)
            for length in (original, original + 1)
        )
        short_scale, long_scale = model.decoder.rotary_scales or (scale, scale)
        furthest, _ = graph.many(2, "TopK", positions, [1])  # ReduceMax would need cuDNN
        reached = graph.op("Add", furthest, 1)
        length = graph.op("Max", reached, graph.optional_input(contract.PLANNED_LENGTH))
        is_long = graph.op("Unsqueeze", graph.op("Greater", length, original), [2])
        return (
            graph.op("Where", is_long, long.numpy(), short.numpy()),
            graph.op("Where", is_long, float(long_scale), float(short_scale)),
        )

    def rotate(self, values: ir.Value, heads: int) -> ir.Value:
        """The start of each head. GroupQueryAttention's own is wrong on left-padded rows."""
        return self._graph.op(
            "RotaryEmbedding",
            values,
            *self._angles,
            num_heads=heads,
            rotary_embedding_dim=self._size,
            interleaved=int(self._interleaved),
        )
