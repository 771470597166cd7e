"""What an ONNX file records of its origin and its quality, and the model card made from that."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.metadata import licence_text
from mobe_converters.checkpoints.mobe import FactoredCheckpoint
from mobe_converters.checkpoints.sources import source_record
from mobe_converters.files import writing
from mobe_converters.reports import Report
from mobe_runtime import contract


def add_card(path: Path, source: Checkpoint, report: Report) -> None:
    recorded = source.record.get("source") if isinstance(source, FactoredCheckpoint) else None
    card = {
        "source": recorded or source_record(source.folder),
        "licence_text": licence_text(source),
        "precision": report.precision,
        "reduction": report.reduction,
        "quality": report.quality and asdict(report.quality),
        "is_against_original": not source.is_factored,
    }
    addition = onnx.ModelProto()
    addition.metadata_props.add(key=contract.CARD_KEY, value=json.dumps(card, ensure_ascii=False))
    with writing(path), path.open("ab") as file:
        file.write(addition.SerializeToString())  # protobuf merges what follows a message


def _code(text: object) -> str:
    """A checkpoint's own words stay text."""
    return "`" + re.sub(r"[`\s]+", " ", str(text)) + "`"


def _quality(card: dict[str, Any]) -> str:
    if not (quality := card.get("quality")):
        return "It was not measured at export. `mobe-export eval` measures it."
    against = "original" if card["is_against_original"] else "MoBE checkpoint (not the original)"
    return (
        f"KL {quality['kl']:.3f} nats a token from the {against}, and top-1 agreement "
        f"{quality['top1']:.1%}, on {quality['tokens']:,} tokens of held-out, model-written text."
    )


def card_text(card: dict[str, Any], commands: list[str]) -> str:
    """A file from before cards has an empty one."""
    source = card.get("source", {})
    licence = source.get("licence")
    revision = f" at {_code(source['revision'])}" if source.get("revision") else ""
    facts = {
        "Source": _code(source["name"]) + revision if source else "not recorded",
        "Licence": _code(licence) if licence else "not recorded; see the source",
    }
    if card:
        facts["Weights"] = (
            f"{_code(card['precision'])}, with {card['reduction']:.1%} of the parameters removed"
        )
    facts["Quality"] = _quality(card)
    lines = [
        *(["---", f"license: {json.dumps(licence)}", "---", ""] if licence else []),
        "# A model made smaller by mobe-export",
        "",
        *(f"- **{name}:** {value}" for name, value in facts.items()),
        "",
        "The source's licence covers the weights, and Apache-2.0 `mobe_runtime`. In this folder:",
        "",
        *(f"    {command}" for command in commands),
    ]
    return "\n".join(lines) + "\n"
