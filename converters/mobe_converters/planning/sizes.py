"""The bytes of an export, known before it is made."""

import json
import math
from dataclasses import dataclass

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.linears import latent_expansion, linears
from mobe_converters.checkpoints.metadata import licence_text, read_metadata
from mobe_converters.checkpoints.names import EMBEDDING, matrix_name
from mobe_converters.factoring.factors import FactorShape
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.onnx_export.graph import ALIGNMENT
from mobe_converters.quantising.experts import Widths
from mobe_converters.quantising.grid import GROUP_SIZE, WIDTHS
from mobe_runtime.contract import TILE

# Upper bounds on the nodes and the function bodies.
_GRAPH_BYTES = 64_000
_GRAPH_BYTES_PER_LAYER = 62_000


def _aligned(size: int) -> int:
    return ALIGNMENT * math.ceil(size / ALIGNMENT)


def _packed_bytes(count: int, rows: int, columns: int, bits: int) -> int:
    """16 and 32 bits are floating point, and have no scales."""
    rows, columns = (TILE * math.ceil(size / TILE) for size in (rows, columns))
    scales = 2 * math.ceil(columns / GROUP_SIZE) if bits in WIDTHS else 0
    return _aligned(count * rows * columns * bits // 8) + _aligned(count * rows * scales)


@dataclass(frozen=True)
class Matrix:
    """Anything that an export packs: a plain matrix, or one projection of a layer's experts."""

    name: str
    layer: int | None
    rows: int
    columns: int
    experts: Geometry | None = None
    pool_first: bool = True
    looked_up: bool = False  # a token reads one row

    def parameters(self, shape: FactorShape | None) -> float:
        if self.experts is None:
            return self.rows * self.columns
        return self.experts.parameters - (shape.saving(self.experts) if shape else 0)

    def _parts(self, shape: FactorShape | None, widths: Widths) -> tuple[int, int]:
        geometry = self.experts
        if geometry is None or shape is None:
            count = geometry.experts if geometry else 1
            return _packed_bytes(count, self.rows, self.columns, widths.own), 0
        turn = 1 if self.pool_first else -1
        own = (geometry.short, shape.rank_blocks * TILE)[::turn]
        pool = (shape.pool_blocks * TILE, geometry.long)[::turn]
        usage = _aligned(4 * geometry.experts * shape.usage_size)
        return (
            _packed_bytes(geometry.experts, own[0], own[1], widths.own) + usage,
            _packed_bytes(1, pool[0], pool[1], widths.pool),
        )

    def bytes(self, shape: FactorShape | None, widths: Widths) -> int:
        own, pool = self._parts(shape, widths)
        return own + math.ceil(pool / (shape.sharers if shape else 1))

    def bytes_per_token(self, shape: FactorShape | None, widths: Widths) -> float:
        own, pool = self._parts(shape, widths)
        geometry = self.experts
        if geometry is None:
            return own / self.rows if self.looked_up else own
        unused = 0.0
        if shape and not shape.activation:
            unused = (1 - shape.rank_blocks / shape.pool_blocks) ** geometry.top_k
        return own * geometry.top_k / geometry.experts + pool * (1 - unused)


def matrices(source: Architecture) -> list[Matrix]:
    geometry, untied = source.geometry, source.head_name != EMBEDDING
    result = [
        Matrix(
            each.name, layer, *each.shape(source), looked_up=untied and EMBEDDING in each.tensors
        )
        for layer in (None, *source.layers)
        for each in linears(source, layer)
    ]
    for layer in source.moe_layers:
        for projection in PROJECTIONS:
            name, (_, rows, columns) = matrix_name(layer, projection), geometry.shape(projection)
            first = geometry.pool_first(projection)
            result.append(Matrix(name, layer, rows, columns, geometry, first))
    return result


def unpacked_bytes(source: Architecture) -> int:
    """Of the norms, biases and routers, which stay in fp32."""
    places = (None, *source.layers)
    packed = {name for layer in places for each in linears(source, layer) for name in each.tensors}
    others = source.shapes.keys() - packed - {latent_expansion(source, i) for i in source.layers}
    padding = 2 * TILE * source.geometry.experts  # of their biases, to whole tiles
    return sum(
        _aligned(4 * (math.prod(source.shapes[name]) + padding * (".experts." in name)))
        for name in others
    )


def latent_bytes(source: Architecture, bits: int) -> int:
    """Of latent attention's matrices for each head, in a file whose weights have `bits`."""
    if not source.family.decoder or not latent_expansion(source, 0):
        return 0
    config, bits = source.config, max(8, bits)
    heads, rank = config.num_attention_heads, config.kv_lora_rank
    keys = _packed_bytes(heads, rank, config.qk_nope_head_dim, bits)
    return len(source.layers) * (keys + _packed_bytes(heads, config.v_head_dim, rank, bits))


def graph_bytes(source: Architecture) -> int:
    """At most, of the .onnx file. Only a checkpoint knows its tokenizer."""
    texts = []
    if isinstance(source, Checkpoint):
        texts = [*read_metadata(source).to_properties().values(), json.dumps(licence_text(source))]
    metadata = sum(len(text.encode()) for text in texts)
    return metadata + _GRAPH_BYTES + _GRAPH_BYTES_PER_LAYER * len(source.layers)
