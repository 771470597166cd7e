"""The decoder's graph, for every family."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.linears import Linear
from mobe_converters.checkpoints.names import EMBEDDING, HEAD_BIAS, layer_prefix
from mobe_converters.families import SUPPORTED
from mobe_converters.files import writing
from mobe_converters.onnx_export.attention import Attention, cached_size
from mobe_converters.onnx_export.feed_forward import feed_forward
from mobe_converters.onnx_export.functions import FLOAT, Matrix
from mobe_converters.onnx_export.graph import ModelGraph
from mobe_converters.onnx_export.modules import Modules
from mobe_converters.onnx_export.nodes import typed
from mobe_converters.onnx_export.packing import Packer
from mobe_converters.onnx_export.rotary import ROTARY_TYPES
from mobe_converters.onnx_export.stages import in_stages, states_before
from mobe_converters.options import ONE_CPU, Deployment
from mobe_converters.progress import Progress
from mobe_runtime import contract
from mobe_runtime.contract import Metadata
from mobe_runtime.errors import MobeError

_INT64 = ir.DataType.INT64
_END = 2**62


def require_exportable(model: Architecture, deployment: Deployment = ONE_CPU) -> None:
    path = model.config_path
    if deployment.stages > len(model.layers):
        raise MobeError(f"--stages must be at most the model's {len(model.layers)} layers.")
    if not model.family.decoder:
        raise MobeError(
            f"{path}: the family {model.family.model_type!r} cannot be exported or fine-tuned, "
            f"though `analyze`, `compress` and `expand` take it. {SUPPORTED}"
        )
    if model.config.hidden_act not in ("silu", "swish"):
        raise MobeError(f"{path}: hidden_act {model.config.hidden_act!r} cannot be exported.")
    rotary, size = model.skeleton.model.rotary_emb, cached_size(model)
    if rotary.rope_type not in ROTARY_TYPES:
        raise MobeError(
            f"{path}: the rope type {rotary.rope_type!r} cannot be exported. "
            f"These can: {', '.join(ROTARY_TYPES)}."
        )
    if size % 8 or size > contract.LARGEST_HEAD:
        raise MobeError(
            f"{path}: attention needs a head_dim that 8 divides, up to {contract.LARGEST_HEAD}."
        )


def write_decoder(
    checkpoint: Checkpoint,
    path: Path,
    packer: Packer,
    metadata: Metadata,
    progress: Progress,
    headless: bool = False,
    deployment: Deployment = ONE_CPU,
) -> None:
    """A `headless` file gives what the output head reads, in place of logits."""
    data_path = contract.data_path(path)
    with writing(data_path), data_path.open("wb") as data:
        modules = Modules(checkpoint, packer, ModelGraph(data))
        model = ir.to_proto(_build(modules, metadata, progress, headless, deployment.target))
    depth, count = len(checkpoint.layers), deployment.stages
    firsts = [depth * stage // count for stage in range(1, count)]
    with writing(path):
        path.write_bytes(
            in_stages(model, firsts, checkpoint.config.hidden_size).SerializeToString()
        )


def _build(
    modules: Modules, metadata: Metadata, progress: Progress, headless: bool, target: str
) -> ir.Model:
    checkpoint, graph, config = modules.checkpoint, modules.graph, modules.checkpoint.config
    progress.start("Exporting", len(checkpoint.layers))
    ids = typed(contract.INPUT_IDS, _INT64, ["batch", "length"])
    mask = typed(contract.ATTENTION_MASK, _INT64, ["batch", "total_length"])
    positions = typed(contract.POSITION_IDS, _INT64, ["batch", "length"])
    is_exact = modules.packer.is_floating and target == "cpu"
    attention = Attention(modules, mask, positions, FLOAT if is_exact else ir.DataType.FLOAT16)
    embedding = modules.matrix(None, Linear.holding(EMBEDDING))
    hidden = graph.look_up(ids, embedding, config.vocab_size, config.hidden_size)
    hidden = graph.scaled(hidden, checkpoint.decoder.embedding_scale)
    for layer in checkpoint.layers:
        graph.scope, prefix = f"layers.{layer}/", layer_prefix(layer)
        hidden.name = states_before(layer)
        normed = modules.norm(hidden, f"{prefix}.input_layernorm")
        hidden = graph.op("Add", hidden, attention.add(normed, layer))
        if layer == checkpoint.layers[-1]:  # nothing later reads the other positions
            hidden = graph.op("Slice", hidden, _first_kept(graph), [_END], [1])
        normed = modules.norm(hidden, f"{prefix}.post_attention_layernorm")
        hidden = graph.op("Add", hidden, feed_forward(modules, normed, layer))
        progress.advance()
    graph.scope = ""
    output = modules.norm(hidden, "model.norm") if headless else _logits(modules, hidden, embedding)
    size = config.hidden_size if headless else config.vocab_size
    output.name, output.dtype = contract.LOGITS, FLOAT
    output.shape = ir.Shape(["batch", "kept_length", size])
    inputs = [ids, mask, positions, *attention.pasts]
    properties = metadata.to_properties() | {contract.TARGET_KEY: target}
    return graph.model(inputs, [output, *attention.presents], properties)


def _first_kept(graph: ModelGraph) -> ir.Value:
    """-0 keeps all. It passes through an empty tensor's shape, which keeps it off a GPU."""
    count = graph.optional_input(contract.LOGITS_TO_KEEP)
    empty = graph.op("Expand", np.zeros((0, 1), np.float32), count)
    return graph.op("Neg", graph.op("Shape", empty, start=1))


def _logits(modules: Modules, hidden: ir.Value, embedding: Matrix) -> ir.Value:
    checkpoint, graph, name = modules.checkpoint, modules.graph, modules.checkpoint.head_name
    head = embedding if name == EMBEDDING else modules.matrix(None, Linear.holding(name))
    normed = modules.norm(hidden, "model.norm", checkpoint.decoder.logit_scale)
    logits = graph.linear(normed, head, checkpoint.config.vocab_size)
    return graph.op("Add", logits, modules.weight(HEAD_BIAS)) if modules.has(HEAD_BIAS) else logits
