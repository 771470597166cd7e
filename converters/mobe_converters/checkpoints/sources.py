"""From what the user typed to an open checkpoint."""

import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, metadata_load
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from yaml import YAMLError

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.authors import AuthorsCheckpoint
from mobe_converters.checkpoints.checkpoint import Checkpoint, PlainCheckpoint
from mobe_converters.checkpoints.hub import HubShards, fetching
from mobe_converters.checkpoints.mobe import AUTHORS_KEY, MobeCheckpoint, base_settings
from mobe_converters.checkpoints.names import CARD_FILE, CONFIG_FILE, MODEL_TYPE
from mobe_converters.checkpoints.outline import Outline
from mobe_converters.checkpoints.shards import Shards
from mobe_converters.files import read_json
from mobe_runtime.errors import MobeError

_LONGEST_LICENCE_NAME = 200
SHORT_NAMES = {
    "deepseek-r1": "deepseek-ai/DeepSeek-R1",
    "deepseek-v2-lite": "deepseek-ai/DeepSeek-V2-Lite",
    "deepseek-v3": "deepseek-ai/DeepSeek-V3",
    "glm-4.5-air": "zai-org/GLM-4.5-Air",
    "gpt-oss-20b": "openai/gpt-oss-20b",
    "gpt-oss-120b": "openai/gpt-oss-120b",
    "granite-1b": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "granite-3b": "ibm-granite/granite-3.1-3b-a800m-instruct",
    "kimi-k2": "moonshotai/Kimi-K2-Instruct",
    "ling-lite": "inclusionAI/Ling-lite-1.5",
    "mixtral-8x7b": "mistralai/Mixtral-8x7B-v0.1",
    "olmoe-1b": "allenai/OLMoE-1B-7B-0924",
    "phi-3.5-moe": "microsoft/Phi-3.5-MoE-instruct",
    "qwen3-30b": "Qwen/Qwen3-30B-A3B",
    "qwen3-235b": "Qwen/Qwen3-235B-A22B",
}


def _find(source: str | os.PathLike[str], option: str) -> Shards:
    """`source` is a folder, a hub id or a short name. A folder of that name wins."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return Shards(folder)
    if folder.exists():
        raise MobeError(f"{option} {source} is a file. Pass the folder that holds {CONFIG_FILE}.")
    name = os.fspath(source)
    return _on_hub(SHORT_NAMES.get(name.lower(), name), option)


def open_source(source: str | os.PathLike[str], option: str = "--in") -> Checkpoint:
    return _open(_find(source, option))


def open_folder(folder: Path) -> Checkpoint:
    return _open(Shards(folder))


def open_outline(source: str | os.PathLike[str]) -> Outline:
    """A folder needs no more than its config."""
    shards = _find(source, "--in")
    config = read_json(path := shards.folder / CONFIG_FILE)
    is_factored = config.get("model_type") == MODEL_TYPE or AUTHORS_KEY in config
    return Outline(shards, base_settings(config, path), is_factored)


def _open(shards: Shards, **changes: int) -> Checkpoint:
    """`changes` overrule the model's settings."""
    config = read_json(path := shards.folder / CONFIG_FILE)
    settings = base_settings(config, path) | changes
    if config.get("model_type") == MODEL_TYPE:
        return MobeCheckpoint(shards, settings, config)
    if AUTHORS_KEY in config:
        return AuthorsCheckpoint(shards, settings, config)
    return PlainCheckpoint(shards, settings)


def with_top_k(checkpoint: Checkpoint, top_k: int | None) -> Checkpoint:
    """The same weights, routing each token to fewer experts."""
    most = checkpoint.geometry.top_k
    if top_k is None or top_k == most:
        return checkpoint
    if not 1 <= top_k <= most:
        raise MobeError(f"--top-k must be from 1 to the model's own {most}, not {top_k}.")
    fewer = _open(checkpoint.shards, num_experts_per_tok=top_k)
    if fewer.geometry.top_k != top_k:
        raise MobeError(f"--top-k is not supported for {fewer.family.model_type}.")
    return fewer


def public_name(name: str | None) -> str | None:
    """Of a file, a folder or something on the hub. Checkpoints get shared; paths should not."""
    if name is not None and Path(name).expanduser().exists():
        return Path(name).expanduser().absolute().name
    return name


def source_record(folder: Path) -> dict[str, str | None]:
    """The hub id and commit of a folder in the hub's cache; of any other, its name alone.

    With the licence that its model card names.
    """
    folder = folder.resolve()
    repository = folder.parent.parent.name
    record: dict[str, str | None] = {"name": folder.name, "revision": None}
    if folder.parent.name == "snapshots" and repository.startswith("models--"):
        record = {"name": "/".join(repository.split("--")[1:]), "revision": folder.name}
    with suppress(OSError, ValueError, YAMLError):  # a damaged card stops no conversion
        card = metadata_load(folder / CARD_FILE) or {}
        if licence := card.get("license_name") or card.get("license"):
            record["licence"] = str(licence)[:_LONGEST_LICENCE_NAME]
    return record


def _on_hub(repository: str, option: str) -> HubShards:
    with fetching(repository, f"{option} {repository} is not a folder, and downloading it failed"):
        try:
            path = Path(hf_hub_download(repository, CONFIG_FILE))
        except GatedRepoError:  # a kind of the next
            raise
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise MobeError(
                f"{option} {repository} is not a folder, a model on the hub that you can read, or "
                f"a short name ({', '.join(SHORT_NAMES)})."
            ) from error
    # The config comes first, so that a model which will be refused costs no download.
    Architecture(Path(repository), base_settings(read_json(path), f"{repository}/{CONFIG_FILE}"))
    return HubShards(repository, path.parent)
