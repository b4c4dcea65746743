"""A model's files, in a folder or on the Hugging Face hub."""

import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from compiler.errors import CheckpointError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_LFS_POINTER = b"version https://git-lfs"

type Contents = dict[str, tuple[str, tuple[int, ...]]]
"""The type and the shape of each tensor in a shard."""


class Files(ABC):
    name: str
    """The folder or the id, for messages."""

    def find(self, filename: str) -> Path | None:
        """The local path of one file, downloaded if need be. None if the model has no such file."""
        path = self._fetch(filename)
        if path is None:
            return None
        try:
            with path.open("rb") as file:
                start = file.read(len(_LFS_POINTER))
        except OSError as error:
            raise CheckpointError(f"{path}: cannot read it: {error.strerror}") from None
        if start == _LFS_POINTER:
            raise CheckpointError(f"{path} is a git-lfs pointer, not the file itself; run `git lfs pull` in its folder")
        return path

    def peek(self, shard: str) -> Contents | None:
        """What a shard holds, if that can be learnt at less cost than by `find`."""
        return None

    @abstractmethod
    def listing(self) -> list[str]:
        """The names of the files at the top level."""

    @abstractmethod
    def _fetch(self, filename: str) -> Path | None: ...


def locate(name: str | os.PathLike[str], revision: str | None = None) -> Files:
    """The files of a folder or, failing that, of a Hugging Face id."""
    path = Path(name).expanduser()
    if name != "" and path.is_dir():
        return _Folder(str(path))
    if path.is_file():
        raise CheckpointError(f"{path} is a file; pass the folder that holds the checkpoint: {path.parent}")
    if isinstance(name, str) and _HUB_ID.fullmatch(name):
        return _Repository(name, revision)
    if page := re.match(rf"https?://(?:huggingface|hf)\.co/({_HUB_ID.pattern})", str(name)):
        raise CheckpointError(f"`{name}` is a web address; pass the model's id, `{page[1]}`")
    raise CheckpointError(f"`{name}` is not a folder, nor a Hugging Face id of the form `owner/model`")


@dataclass
class _Folder(Files):
    name: str

    def listing(self) -> list[str]:
        return sorted(path.name for path in Path(self.name).iterdir())

    def _fetch(self, filename: str) -> Path | None:
        path = Path(self.name, filename)
        return path if path.is_file() else None


class _Repository(Files):
    """huggingface_hub is imported on first use: it is slow to load, and folders do without it."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._requested = name, revision
        self._snapshot: Path | None = None
        self._offline = False
        # The first file pins the commit, so that all the others belong with it and cached ones cost no request.
        if config := self._fetch("config.json"):
            self._snapshot = config.parent

    @property
    def _revision(self) -> str | None:
        return self._snapshot.name if self._snapshot else self._requested

    def peek(self, shard: str) -> Contents | None:
        from huggingface_hub import parse_safetensors_file_metadata, try_to_load_from_cache

        if self._offline or try_to_load_from_cache(self.name, shard, revision=self._revision):
            return None
        try:
            tensors = parse_safetensors_file_metadata(self.name, shard, revision=self._revision).tensors
        except Exception:  # `find` meets the same failure, and names its cause.
            return None
        return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}

    def listing(self) -> list[str]:
        from huggingface_hub import list_repo_files

        if self._offline:
            raise self._unreachable("its weights are")
        try:
            return sorted(name for name in list_repo_files(self.name, revision=self._revision) if "/" not in name)
        except Exception as error:  # The HTTP client's exceptions share no base with the hub's.
            raise CheckpointError(f"{self.name}: cannot list its files: {_first_line(error)}") from error

    def _fetch(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            if self._snapshot and (cached := try_to_load_from_cache(self.name, filename, revision=self._revision)):
                return Path(cached) if isinstance(cached, str) else None
            return Path(hf_hub_download(self.name, filename, revision=self._revision, local_files_only=self._offline))
        except errors.GatedRepoError:
            raise CheckpointError(
                f"{self.name} is gated; accept its terms at https://huggingface.co/{self.name}, then `hf auth login`"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise self._unknown() from None
        except errors.LocalEntryNotFoundError as error:
            # A mirror answers a plain 404, which the client takes for a lost connection.
            if isinstance(cause := error.__cause__, errors.HfHubHTTPError) and cause.response.status_code == 404:
                if self._snapshot:
                    return None
                raise self._unknown() from None
            self._offline = True
            # A cached model stays usable without the optional files that were never asked for.
            if self._snapshot is None or filename.endswith("safetensors"):
                raise self._unreachable(f"its {filename} is") from None
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise CheckpointError(f"{self.name}: cannot download {filename}: {_first_line(error)}") from error

    def _unknown(self) -> CheckpointError:
        return CheckpointError(
            f"`{self.name}` is not a folder, nor a model on the Hugging Face hub; "
            "check the spelling, or run `hf auth login` if it is private"
        )

    def _unreachable(self, subject: str) -> CheckpointError:
        return CheckpointError(
            f"`{self.name}` is not a folder, the Hugging Face hub cannot be reached, and {subject} not in the cache; "
            "check the name, the network and HF_HUB_OFFLINE"
        )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
