"""The child process that puts one model into the cache. Progress goes to stderr, and a failure's line to stdout."""

import errno
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from tqdm import tqdm

from evenstream.errors import StartupError
from evenstream_backend.models import cache, convert, gguf_file, source
from evenstream_backend.models.cache import CachedModel, Staging, sweep_abandoned
from evenstream_backend.models.files import writing_under
from evenstream_backend.models.source import CheckpointFolder, HubModel, with_quant
from evenstream_backend.settings import cache_dir

_LISTING_TIMEOUT_S = 30
_DENIED = (401, 403)
_IMPORT_NAME = "model.gguf"
_ENTRY_VERSION = 2


class HubUnreachable(StartupError):
    """A later try may work, and can use the files that have arrived."""


class _NoBar(tqdm):  # type: ignore[type-arg]
    """For the small files, whose bars would bury the one that matters."""

    def __init__(self, **options: Any) -> None:
        super().__init__(total=options.get("total"), disable=True)


class Repo:
    """One commit, so that a push in mid-download cannot mix two versions."""

    def __init__(self, name: str) -> None:
        self.name = name
        with self._explained():
            info = huggingface_hub.model_info(name, timeout=_LISTING_TIMEOUT_S)
        self.commit = info.sha or "main"
        self.files = [sibling.rfilename for sibling in info.siblings or ()]

    def download(self, names: list[str], folder: Path) -> list[Path]:
        """Files that an earlier try finished in `folder` are kept."""
        if missing := [name for name in names if name not in self.files]:
            raise StartupError(f"{self.name} is incomplete on the hub: it lacks {missing[0]}.")
        self._clear_leftovers(folder)
        return [self._download_one(name, folder) for name in names]

    def _clear_leftovers(self, folder: Path) -> None:
        """huggingface_hub neither resumes nor deletes a killed download, and keeps files that a commit has dropped."""
        for path in folder.rglob("*"):
            name = path.relative_to(folder).as_posix()
            is_stale = name.endswith(".incomplete") if name.startswith(".cache/") else name not in self.files
            if is_stale and path.is_file():
                path.unlink()

    def _download_one(self, name: str, folder: Path) -> Path:
        is_weights = name.lower().endswith((".gguf", ".safetensors"))
        if is_weights:
            print(f"Downloading {self.name}/{name}", file=sys.stderr)
        with self._explained(), warnings.catch_warnings():
            # The library would only warn, and then fill the disk.
            warnings.filterwarnings("error", "Not enough free disk space")
            huggingface_hub.hf_hub_download(
                self.name, name, revision=self.commit, local_dir=folder, tqdm_class=None if is_weights else _NoBar
            )
        return folder / name

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserWarning as warning:
            raise OSError(errno.ENOSPC, f"the disk has no room for {self.name}") from warning
        except Exception as error:
            # A download wraps the network's error in one that says that the file is not in the local cache.
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            if _is_from_disk(cause or error):
                raise
            raise self._explain(cause or error) from error

    def _explain(self, error: BaseException) -> StartupError:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            return StartupError(
                f"{self.name} is gated. Accept its terms at {constants.ENDPOINT}/{self.name}, then set HF_TOKEN."
            )
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
            return StartupError(
                f"{self.name} is neither a path here nor a model on the hub. "
                "Check the name, or set HF_TOKEN if the repo is private."
            )
        if status in _DENIED:
            return StartupError(f"The hub denies access to {self.name} (HTTP {status}). Check the name and HF_TOKEN.")
        if isinstance(error, errors.OfflineModeIsEnabled):
            return HubUnreachable(f"{self.name} cannot be fetched while HF_HUB_OFFLINE is set. Unset it.")
        reason = f"HTTP {status}" if status else str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        return HubUnreachable(
            f"{self.name} cannot be fetched from {constants.ENDPOINT}: {reason}. "
            "Check the network and try again, or give a local path."
        )


def _is_from_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and bool(error.errno) and not isinstance(error, ConnectionError | TimeoutError)


@dataclass(frozen=True)
class _Recipe:
    quant: str
    revision: str
    build: Callable[[], Path]
    """The slow part. It fills `Staging.new_entry` with the GGUF files, and returns one of them."""
    projector_name: str | None = None
    has_sampling: bool = False

    @staticmethod
    def of(importer: convert.Importer, revision: str, build: Callable[[], Path]) -> "_Recipe":
        projector_name = convert.PROJECTOR_NAME if importer.has_projector else None
        return _Recipe(importer.quant, revision, build, projector_name, importer.has_sampling)

    def made(self, stored: CachedModel) -> bool:
        lacks_parts = stored.version < _ENTRY_VERSION and (self.projector_name or self.has_sampling)
        return stored.revision == self.revision and not lacks_parts


def fetch(origin: CheckpointFolder | HubModel) -> None:
    with writing_under(cache_dir()):
        sweep_abandoned()
        with Staging.of(origin.place).locked() as staging:
            try:
                recipe = _from_hub(origin, staging) if isinstance(origin, HubModel) else _from_folder(origin, staging)
                entry_folder = _store(with_quant(origin.place, recipe.quant), recipe, staging)
            except HubUnreachable:
                staging.keep_downloads = staging.downloads.exists()
                raise
            _point(origin.spec, at=entry_folder)


def _from_folder(folder: CheckpointFolder, staging: Staging) -> _Recipe:
    revision = folder.revision()
    importer = convert.Importer(folder.path, folder.quant, label=folder.place)
    return _Recipe.of(importer, revision, lambda: importer.write(staging.new_entry / _IMPORT_NAME))


def _from_hub(model: HubModel, staging: Staging) -> _Recipe:
    repo = Repo(model.repo)
    if ggufs := source.models_among(repo.files):
        quant = source.choose(ggufs, model.quant, place=repo.name)
        projector = source.projector_for(ggufs[quant], repo.files)
        names = [*gguf_file.part_names(ggufs[quant]), *filter(None, [projector])]
        return _Recipe(quant, repo.commit, lambda: _download(repo, names, staging), projector and Path(projector).name)
    # The small files come first, so that a model that we cannot import costs no download of its weights.
    repo.download(convert.description_files(repo.files), staging.downloads)
    importer = convert.Importer(staging.downloads, model.quant, label=repo.name)
    return _Recipe.of(importer, repo.commit, lambda: _download_and_import(repo, importer, staging))


def _download(repo: Repo, names: list[str], staging: Staging) -> Path:
    for part in repo.download(names, staging.downloads):
        part.rename(staging.new_entry / part.name)
    return staging.new_entry / Path(names[0]).name


def _download_and_import(repo: Repo, importer: convert.Importer, staging: Staging) -> Path:
    repo.download(importer.weight_files(repo.files), staging.downloads)
    return importer.write(staging.new_entry / _IMPORT_NAME)


def _store(full_spec: str, recipe: _Recipe, staging: Staging) -> Path:
    entry_folder = cache.folder_for(full_spec)
    # Another process may have done the work while we waited for the lock.
    stored = cache.load(entry_folder)
    if stored is None or not recipe.made(stored):
        staging.new_entry.mkdir()
        parts = gguf_file.parts_of(recipe.build())
        files = list(parts)
        if recipe.projector_name:
            files.append(staging.new_entry / recipe.projector_name)
            gguf_file.check_whole(files[-1])
        CachedModel(
            staging.new_entry,
            specs=stored.specs if stored else [full_spec],
            revision=recipe.revision,
            fingerprint=gguf_file.check_and_fingerprint(parts),
            file_sizes={file.name: file.stat().st_size for file in files},
            projector_name=recipe.projector_name,
            version=_ENTRY_VERSION,
        ).save()
        staging.publish(entry_folder)
    return entry_folder


def _point(spec: str, *, at: Path) -> None:
    """Makes `spec` mean the model in that folder and no other: a repo's default quant can change with a commit."""
    for model in cache.list_cached():
        if model.folder == at and not model.answers_to(spec):
            replace(model, specs=[*model.specs, spec]).save()
        elif model.folder != at and model.answers_to(spec):
            replace(model, specs=model.specs[:1]).save()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main(spec: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logging.getLogger(huggingface_hub.__name__).setLevel(logging.ERROR)  # Any failure gets one line of ours.
    try:
        origin = source.parse(spec)
        assert isinstance(origin, CheckpointFolder | HubModel)
        fetch(origin)
    except StartupError as error:
        sys.stdout.buffer.write(" ".join(str(error).splitlines()).encode(errors="replace"))
        sys.exit(1)


if __name__ == "__main__":
    _main(sys.argv[1])
