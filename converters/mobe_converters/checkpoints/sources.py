"""From what the user typed to an open checkpoint."""

import os
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.authors import AuthorsCheckpoint
from mobe_converters.checkpoints.checkpoint import Checkpoint, PlainCheckpoint
from mobe_converters.checkpoints.mobe import AUTHORS_KEY, MODEL_TYPE, MobeCheckpoint, base_settings
from mobe_converters.checkpoints.names import COMPANION_FILES, CONFIG_FILE
from mobe_converters.checkpoints.store import INDEX_FILE
from mobe_converters.files import read_json
from mobe_runtime.errors import MobeError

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


def open_source(source: str | os.PathLike[str], option: str = "--in") -> Checkpoint:
    """`source` is a folder, a hub id or a short name. A folder of that name wins."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return open_folder(folder)
    if folder.exists():
        raise MobeError(f"{option} {source} is a file. Pass the folder that holds {CONFIG_FILE}.")
    name = os.fspath(source)
    return open_folder(_download(SHORT_NAMES.get(name.lower(), name), option))


def open_folder(folder: Path, **changes: int) -> Checkpoint:
    """`changes` overrule the model's settings."""
    config = read_json(folder / CONFIG_FILE)
    settings = base_settings(config, folder / CONFIG_FILE) | changes
    if config.get("model_type") == MODEL_TYPE:
        return MobeCheckpoint(folder, settings, config)
    if AUTHORS_KEY in config:
        return AuthorsCheckpoint(folder, settings, config)
    return PlainCheckpoint(folder, settings)


def with_top_k(checkpoint: Checkpoint, top_k: int | None) -> Checkpoint:
    """The same weights, routing each token to fewer experts."""
    most = checkpoint.geometry.top_k
    if top_k is None:
        return checkpoint
    if not 1 <= top_k <= most:
        raise MobeError(f"--top-k must be from 1 to the model's own {most}, not {top_k}.")
    fewer = open_folder(checkpoint.folder, num_experts_per_tok=top_k)
    if fewer.geometry.top_k != top_k:
        raise MobeError(f"--top-k is not supported for {fewer.family.model_type}.")
    return fewer


def public_name(name: str | None) -> str | None:
    """Of a file, a folder or something on the hub. Checkpoints get shared; paths should not."""
    if name is not None and Path(name).expanduser().exists():
        return Path(name).expanduser().absolute().name
    return name


def source_record(folder: Path) -> dict[str, str | None]:
    """The hub id and commit of a folder in the hub's cache; of any other, its name alone."""
    folder = folder.resolve()
    repository = folder.parent.parent.name
    if folder.parent.name == "snapshots" and repository.startswith("models--"):
        return {"name": "/".join(repository.split("--")[1:]), "revision": folder.name}
    return {"name": folder.name, "revision": None}


def _download(repository: str, option: str) -> Path:
    try:
        # The config comes first, so that a model which will be refused costs no download.
        config = read_json(Path(hf_hub_download(repository, CONFIG_FILE)))
        Architecture(Path(repository), base_settings(config, f"{repository}/{CONFIG_FILE}"))
        wanted = [CONFIG_FILE, INDEX_FILE, "model*.safetensors", "bases-*.safetensors"]
        return Path(snapshot_download(repository, allow_patterns=[*wanted, *COMPANION_FILES]))
    except MobeError:
        raise
    except GatedRepoError as error:
        raise MobeError(
            f"{repository} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise MobeError(
            f"{option} {repository} is not a folder, a model on the hub that you can read, or a "
            f"short name ({', '.join(SHORT_NAMES)})."
        ) from error
    except Exception as error:  # the HTTP client's errors pass through the hub's
        cause = str(error).partition("\n")[0]
        raise MobeError(
            f"{option} {repository} is not a folder, and downloading it failed: {cause}"
        ) from error
