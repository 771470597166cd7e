"""The decoder's graph, for every family."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from mobe_converters.checkpoints.checkpoint import CONFIG_FILE, EMBEDDING, Checkpoint, layer_prefix
from mobe_converters.checkpoints.linears import Linear, attention_linears, dense_linears
from mobe_converters.files import writing
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.onnx_export.functions import FLOAT, Matrix, look_up_rows
from mobe_converters.onnx_export.graph import ModelGraph
from mobe_converters.onnx_export.nodes import typed
from mobe_converters.onnx_export.packing import Packer
from mobe_converters.progress import Progress
from mobe_runtime import contract
from mobe_runtime.contract import Metadata
from mobe_runtime.errors import MobeError

_INT64 = ir.DataType.INT64
_END = 2**62
_MASKED = -1e30  # finite, so that a padding token, which may see nothing, gets no NaN
_FIXED_ROTARY_TYPES = ("default", "linear", "yarn", "llama3")


def _head_size(checkpoint: Checkpoint) -> int:
    queries = checkpoint.shapes[f"{layer_prefix(0)}.self_attn.q_proj.weight"][0]
    return int(queries // checkpoint.config.num_attention_heads)


def require_exportable(checkpoint: Checkpoint) -> None:
    path = checkpoint.folder / CONFIG_FILE
    rotary = checkpoint.skeleton.model.rotary_emb
    if rotary.rope_type not in _FIXED_ROTARY_TYPES:
        raise MobeError(
            f"{path}: the rope type {rotary.rope_type!r} cannot be exported. "
            f"These can: {', '.join(_FIXED_ROTARY_TYPES)}."
        )
    if _head_size(checkpoint) % 8 or _head_size(checkpoint) > contract.LARGEST_HEAD:
        raise MobeError(
            f"{path}: attention needs a head_dim that 8 divides, up to {contract.LARGEST_HEAD}."
        )
    if 2 * len(rotary.inv_freq) != _head_size(checkpoint):
        raise MobeError(f"{path}: a partial_rotary_factor cannot be exported.")


def write_decoder(
    checkpoint: Checkpoint,
    path: Path,
    packer: Packer,
    metadata: Metadata,
    progress: Progress,
    headless: bool = False,
) -> None:
    """A `headless` file gives what the output head reads, in place of logits."""
    data_path = contract.data_path(path)
    with writing(data_path), data_path.open("wb") as data:
        builder = _DecoderBuilder(checkpoint, packer, ModelGraph(data))
        model = builder.build(metadata, progress, headless)
    with writing(path):
        path.write_bytes(ir.to_proto(model).SerializeToString())


class _DecoderBuilder:
    def __init__(self, checkpoint: Checkpoint, packer: Packer, graph: ModelGraph) -> None:
        self._checkpoint, self._packer, self._graph = checkpoint, packer, graph
        self._config, self._decoder = checkpoint.config, checkpoint.decoder
        self._head_size = _head_size(checkpoint)
        self._ids = typed(contract.INPUT_IDS, _INT64, ["batch", "length"])
        mask = typed(contract.ATTENTION_MASK, _INT64, ["batch", "total_length"])
        positions = typed(contract.POSITION_IDS, _INT64, ["batch", "length"])
        self._inputs = [self._ids, mask, positions]
        self._presents: list[ir.Value] = []
        self._angles = self._rotary_angles(positions)
        # A row's new tokens end at its last 1, so rows of one cache can differ in length.
        last = graph.op("ArgMax", graph.cast(mask, FLOAT), axis=1, keepdims=0, select_last_index=1)
        self._last = graph.cast(last, ir.DataType.INT32)
        self._bias = graph.op("Where", graph.cast(mask, ir.DataType.BOOL), 0.0, _MASKED)

    def build(self, metadata: Metadata, progress: Progress, headless: bool) -> ir.Model:
        checkpoint, graph = self._checkpoint, self._graph
        progress.start("Exporting", len(checkpoint.layers))
        embedding = self._matrix(None, Linear.holding(EMBEDDING))
        hidden = look_up_rows(graph, embedding, self._ids, self._config.hidden_size)
        hidden = graph.op("Mul", hidden, float(self._decoder.embedding_scale))
        for layer in checkpoint.layers:
            graph.scope = f"layers.{layer}/"
            prefix = layer_prefix(layer)
            normed = self._norm(hidden, f"{prefix}.input_layernorm")
            hidden = graph.op("Add", hidden, self._attention(normed, layer))
            if layer == checkpoint.layers[-1]:
                hidden = self._last_positions(hidden)  # nothing later reads the others
            normed = self._norm(hidden, f"{prefix}.post_attention_layernorm")
            feed_forward = self._moe if layer in checkpoint.moe_layers else self._dense
            hidden = graph.op("Add", hidden, feed_forward(normed, layer))
            progress.advance()
        graph.scope = ""
        output = self._norm(hidden, "model.norm") if headless else self._logits(hidden, embedding)
        size = self._config.hidden_size if headless else self._config.vocab_size
        output.name, output.dtype = contract.LOGITS, FLOAT
        output.shape = ir.Shape(["batch", "kept_length", size])
        return graph.model(self._inputs, [output, *self._presents], metadata.to_properties())

    def _logits(self, hidden: ir.Value, embedding: Matrix) -> ir.Value:
        name = self._checkpoint.head_name
        head = embedding if name == EMBEDDING else self._matrix(None, Linear.holding(name))
        normed = self._norm(hidden, "model.norm", self._decoder.logit_scale)
        return self._graph.linear(normed, head, self._config.vocab_size)

    def _rotary_angles(self, positions: ir.Value) -> list[ir.Value]:
        """Cosines and sines, computed at each step: tables would be as long as the context."""
        graph, rotary = self._graph, self._checkpoint.skeleton.model.rotary_emb
        column = graph.op("Unsqueeze", graph.cast(positions, FLOAT), [2])
        angles = graph.op("Mul", column, rotary.inv_freq.float().numpy())
        scale = float(rotary.attention_scaling)
        return [graph.op("Mul", graph.op(name, angles), scale) for name in ("Cos", "Sin")]

    def _last_positions(self, hidden: ir.Value) -> ir.Value:
        keep = typed(contract.LOGITS_TO_KEEP, _INT64, [1])
        keep.const_value = ir.tensor(np.zeros(1, np.int64), name=keep.name)  # -0 keeps all
        self._inputs.append(keep)
        self._graph.initializers.append(keep)
        return self._graph.op("Slice", hidden, self._graph.op("Neg", keep), [_END], [1])

    def _tensor(self, name: str, scale: float = 1.0) -> torch.Tensor:
        return self._checkpoint.tensor(name).float() * scale

    def _norm(self, hidden: ir.Value, module: str, scale: float = 1.0) -> ir.Value:
        name = f"{module}.weight"
        weight = self._graph.weight(name, self._tensor(name, scale))
        epsilon = float(self._config.rms_norm_eps)
        return self._graph.op("RMSNormalization", hidden, weight, epsilon=epsilon)

    def _matrix(self, layer: int | None, linear: Linear) -> Matrix:
        return self._graph.matrix(linear.name, self._packer.linear(layer, linear))

    def _linears(self, hidden: ir.Value, layer: int, linear: Linear) -> Sequence[ir.Value]:
        """Several modules' outputs, from one product."""
        graph, sizes = self._graph, linear.sizes(self._checkpoint)
        output = graph.linear(hidden, self._matrix(layer, linear), sum(sizes))
        if f"{linear.modules[0]}.bias" in self._checkpoint.shapes:
            bias = torch.cat([self._tensor(f"{module}.bias") for module in linear.modules])
            output = graph.op("Add", output, graph.weight(f"{linear.name}.bias", bias))
        if len(sizes) == 1:
            return [output]
        return graph.many(len(sizes), "Split", output, sizes, axis=-1)

    def _to_residual(self, values: ir.Value) -> ir.Value:
        """Not folded into the weights: in their own 16-bit type they then stay exact."""
        scale = float(self._decoder.residual_scale)
        return values if scale == 1 else self._graph.op("Mul", values, scale)

    def _rotated(self, values: ir.Value, norm: str, heads: int) -> ir.Value:
        graph = self._graph
        if f"{norm}.weight" in self._checkpoint.shapes:
            by_head = graph.op("Reshape", values, [0, 0, heads, self._head_size])
            values = graph.op("Reshape", self._norm(by_head, norm), [0, 0, heads * self._head_size])
        # GroupQueryAttention's own rotation is wrong on left-padded rows.
        return graph.op("RotaryEmbedding", values, *self._angles, num_heads=heads)

    def _attention(self, hidden: ir.Value, layer: int) -> ir.Value:
        module = f"{layer_prefix(layer)}.self_attn"
        heads, cached_heads = self._config.num_attention_heads, self._config.num_key_value_heads
        reading, writing_back = attention_linears(layer)
        query, key, value = self._linears(hidden, layer, reading)
        kinds = [f"{layer}.key", f"{layer}.value"]
        shape: list[int | str] = ["batch", cached_heads, "past_length", self._head_size]
        pasts = [typed(contract.PAST + kind, FLOAT, shape) for kind in kinds]
        scale = self._decoder.attention_scale
        query = self._rotated(query, f"{module}.q_norm", heads)
        key = self._rotated(key, f"{module}.k_norm", cached_heads)
        attended, *presents = self._graph.attention(
            [query, key, value, *pasts, self._last, self._bias],
            num_heads=heads,
            kv_num_heads=cached_heads,
            scale=float(self._head_size**-0.5 if scale is None else scale),
            local_window_size=self._decoder.sliding_window or -1,
        )
        for present, kind in zip(presents, kinds, strict=True):
            present.name = contract.PRESENT + kind
            present.shape = ir.Shape(["batch", cached_heads, "present_length", self._head_size])
        self._inputs += pasts
        self._presents += presents
        return self._to_residual(self._linears(attended, layer, writing_back)[0])

    def _dense(self, hidden: ir.Value, layer: int) -> ir.Value:
        graph, (gate_and_up, down) = self._graph, dense_linears(self._checkpoint, layer)
        gate, up = self._linears(hidden, layer, gate_and_up)
        neurons = graph.op("Mul", graph.op("Mul", gate, graph.op("Sigmoid", gate)), up)
        return self._to_residual(self._linears(neurons, layer, down)[0])

    def _moe(self, hidden: ir.Value, layer: int) -> ir.Value:
        checkpoint, graph = self._checkpoint, self._graph
        router = f"{checkpoint.block(layer)}.{checkpoint.family.router}.weight"
        # In fp32 at every precision: a flipped choice costs more than the bytes save.
        scores = graph.op("MatMul", hidden, graph.weight(router, self._tensor(router).mT))
        if not self._decoder.renormalise_routing:
            scores = graph.op("Softmax", scores)
        weights, chosen = graph.many(2, "TopK", scores, [checkpoint.geometry.top_k])
        if self._decoder.renormalise_routing:
            weights = graph.op("Softmax", weights)
        weights = self._to_residual(weights)
        packed = {name: self._packer.projection(layer, name) for name in PROJECTIONS}
        name = f"{layer_prefix(layer)}.experts"
        return graph.experts(name, [hidden, chosen, weights], packed, checkpoint.geometry)
