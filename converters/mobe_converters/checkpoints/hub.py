"""A model on the hub. Its small files come at once, and each shard when it is first read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import (
    RepoFile,
    cached_assets_path,
    hf_hub_download,
    list_repo_tree,
    parse_safetensors_file_metadata,
    snapshot_download,
)
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils.tqdm import disable_progress_bars

from mobe_converters.checkpoints.names import CARD_FILE, COMPANION_FILES, CONFIG_FILE
from mobe_converters.checkpoints.shards import INDEX_FILE, Entry, Shards
from mobe_converters.files import read_json, write_json
from mobe_runtime.errors import MobeError


@contextmanager
def fetching(repository: str, failure: str) -> Iterator[None]:
    try:
        yield
    except MobeError:
        raise
    except GatedRepoError as error:
        raise MobeError(
            f"{repository} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from error
    except Exception as error:  # the HTTP client's errors pass through the hub's
        cause = str(error).partition("\n")[0].rstrip(".")
        raise MobeError(f"{failure}: {cause}. Run the same command again to resume.") from error


class HubShards(Shards):
    """`folder` is in the hub's cache, and is named after the commit, which pins every file."""

    def __init__(self, repository: str, folder: Path) -> None:
        super().__init__(folder)
        self._repository, self._commit = repository, folder.name
        self._borrowed: Path | None = None
        wanted = [CONFIG_FILE, CARD_FILE, INDEX_FILE, *COMPANION_FILES]
        with self._fetching("the tokenizer"), disable_progress_bars():
            snapshot_download(repository, revision=self._commit, allow_patterns=wanted)

    def _fetching(self, what: str) -> Any:
        return fetching(self._repository, f"Downloading {what} of {self._repository} failed")

    def has(self, file: Path) -> bool:
        return file.exists() or file.name in self._listed_sizes

    @cached_property
    def _notes(self) -> Path:
        """Of shards that are not here. Those that are never read then need no connection again."""
        return cached_assets_path("mobe-export", self._repository, self._commit)

    def _noted(self, file: Path, kind: str, ask: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        note = self._notes / f"{file.name}.{kind}.json"
        if note.exists():
            return read_json(note)
        with self._fetching(file.name):
            answer = ask()
        write_json(note, answer)
        return answer

    def entries(self, file: Path) -> dict[str, Entry]:
        if file.exists():
            return super().entries(file)

        def ask() -> dict[str, Any]:
            header = parse_safetensors_file_metadata(
                self._repository, file.name, revision=self._commit
            )
            return {name: [each.shape, each.dtype] for name, each in header.tensors.items()}

        header = self._noted(file, "header", ask)
        return {name: Entry(file, tuple(shape), dtype) for name, (shape, dtype) in header.items()}

    def size(self, file: Path) -> int:
        if file.exists():
            return super().size(file)
        if not self.has(file):
            raise MobeError(f"{self._repository} lacks {file.name}, which its index names.")
        return self._listed_sizes[file.name]

    @cached_property
    def _listed_sizes(self) -> dict[str, int]:
        def ask() -> dict[str, Any]:
            listing = list_repo_tree(self._repository, revision=self._commit)
            return {each.path: each.size for each in listing if isinstance(each, RepoFile)}

        return self._noted(self.folder / INDEX_FILE, "sizes", ask)

    def stamp(self, file: Path) -> tuple[str | int, ...]:
        return self._commit, file.name

    def missing(self) -> list[Path]:
        return [file for file in self.files() if not file.exists()]

    def local(self, file: Path) -> Path:
        for folder in (self.folder, self._borrowed):
            if folder and (folder / file.name).exists():
                return folder / file.name
        with self._fetching(file.name):
            return Path(
                hf_hub_download(
                    self._repository, file.name, revision=self._commit, local_dir=self._borrowed
                )
            )

    def borrow_into(self, folder: Path) -> None:
        self._borrowed = folder

    def drop(self, is_spent: Callable[[Path], bool]) -> None:
        for file in filter(is_spent, self.files()):
            if self._borrowed:
                (self._borrowed / file.name).unlink(missing_ok=True)
