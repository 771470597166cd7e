"""Random layers of experts at published widths, for the benchmarks of one node."""

import torch

from mobe_converters.factoring.factors import FactorShape
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.onnx_export.packing import Packed, PackedProjection, integer_bits
from mobe_converters.planning.reduction import Budget
from mobe_converters.quantising.grid import GROUP_SIZE
from mobe_runtime.contract import TILE

LAYERS = {
    "Qwen3-30B": Geometry(experts=128, top_k=8, hidden=2048, width=768),
    "Mixtral": Geometry(experts=8, top_k=2, hidden=4096, width=14336),
    "DeepSeek-V3": Geometry(experts=256, top_k=8, hidden=7168, width=2048),
}
REDUCTION = 0.25


def planned_shapes(geometry: Geometry) -> dict[str, FactorShape]:
    """As the plan would remove a quarter, were the three matrices equally dear."""
    budget = Budget(geometry, len(PROJECTIONS), len(PROJECTIONS) * geometry.parameters, None, None)
    return budget.plan(dict.fromkeys(PROJECTIONS, 1.0), REDUCTION)


def random_packed(shape: tuple[int, ...], encoding: str) -> Packed:
    """Made as it is stored, so that no larger copy is ever held."""
    *leading, rows, columns = shape
    tiles = (*leading, rows // TILE, columns // TILE)
    if not (bits := integer_bits(encoding)):
        weight = torch.randn(*tiles, TILE // 2, TILE, 2, dtype=torch.bfloat16)
        return Packed(weight.div_(columns**0.5), None, encoding)
    scale = torch.full((*tiles[:-1], -(-columns // GROUP_SIZE), TILE), 0.015 / columns**0.5)
    codes = torch.empty(*tiles, bits, TILE, 1, dtype=torch.int32).random_(-(2**31), 2**31)
    return Packed(codes.view(torch.uint8), scale.half(), encoding)


def random_projection(
    geometry: Geometry, name: str, shape: FactorShape | None, encoding: str
) -> PackedProjection:
    if shape is None:
        return PackedProjection(random_packed(geometry.shape(name), encoding))
    turn = 1 if geometry.pool_first(name) else -1
    own = random_packed((geometry.experts, *(geometry.short, shape.rank)[::turn]), encoding)
    pool = random_packed((shape.pool_blocks * TILE, geometry.long)[::turn], encoding)
    choices = (
        torch.arange(j, shape.pool_blocks, shape.rank_blocks) for j in range(shape.rank_blocks)
    )
    index = [each[torch.randperm(geometry.experts) % len(each)] for each in choices]
    return PackedProjection(own, lambda: pool, torch.stack(index, 1).int())


def random_layer(geometry: Geometry, encoding: str) -> list[PackedProjection]:
    shapes = planned_shapes(geometry)
    return [random_projection(geometry, name, shapes.get(name), encoding) for name in PROJECTIONS]


def random_routing(geometry: Geometry, tokens: int) -> tuple[torch.Tensor, ...]:
    """Hidden states, the router's logits, and the experts and weights that follow."""
    logits = torch.randn(tokens, geometry.experts)
    best, chosen = logits.topk(geometry.top_k)
    return torch.randn(tokens, geometry.hidden), logits, chosen, best.softmax(1)


def bytes_read(layer: list[PackedProjection], chosen: torch.Tensor) -> float:
    """That these experts cannot do without: their own matrices, and their rows of each pool."""

    def size(packed: Packed) -> int:
        return packed.weight.nbytes + (0 if packed.scale is None else packed.scale.nbytes)

    experts, total = chosen.unique().cpu(), 0.0
    for each in layer:
        total += size(each.own) * len(experts) / len(each.own.weight)
        if each.pool and each.usage is not None:
            total += (
                size(each.pool()) * len(each.usage[experts].unique()) / len(each.usage.unique())
            )
    return total
