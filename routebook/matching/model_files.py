"""Finds a sentence model's files, in a folder or on the Hugging Face hub."""

import hashlib
import io
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

ENGLISH_MODEL = "Xenova/all-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

Progress = Callable[[str, int, int], None]  # the model, the bytes downloaded, and their total

REVISIONS = {
    ENGLISH_MODEL: "751bff37182d3f1213fa05d7196b954e230abad9",
    MULTILINGUAL_MODEL: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}
_SAFETENSORS = "model.safetensors"
# In order of preference: int8 is smaller and faster, and ONNX needs no conversion.
_WEIGHTS = (
    "onnx/model_quantized.onnx",
    "model_quantized.onnx",
    "onnx/model_quint8_avx2.onnx",
    "onnx/model.onnx",
    "model.onnx",
    _SAFETENSORS,
)
_NEEDED = "tokenizer.json and model.onnx, or model.safetensors with config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?")


class ModelFiles(NamedTuple):
    name: str  # with the start of the weights' digest
    onnx: Path
    tokenizer: Path


def is_folder(source: str) -> bool:
    return Path(source).expanduser().is_dir() or not _HUB_NAME.fullmatch(source)


def in_folder(folder: Path) -> ModelFiles:
    # Decisions name their matcher, and a path would tell an auditor nothing.
    files = _gather("", lambda name: folder / name if (folder / name).is_file() else None)
    if files is None:
        raise FileNotFoundError(f"expected a folder with {_NEEDED}")
    return files


def on_hub(source: str, download: bool, progress: Progress | None) -> ModelFiles:
    """Return the files of `owner/name` or `owner/name@revision`, from the cache if it has them."""
    import huggingface_hub as hub

    repository, _, pinned = source.partition("@")
    revision = pinned or REVISIONS.get(repository)

    def cached(name: str) -> Path | None:
        found = hub.try_to_load_from_cache(repository, name, revision=revision)
        return Path(found) if isinstance(found, str) else None

    if files := _gather(f"{repository}@", cached):
        return files
    if not download:
        raise FileNotFoundError("it has not been downloaded yet")

    hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # Unlike a download, this call does not retry, so an offline start is not held up.
    info = hub.model_info(repository, revision=revision, timeout=5)
    listed = {each.rfilename for each in info.siblings or ()}
    bar = _reporting_bar(repository, progress) if progress else None

    def fetch(name: str) -> Path | None:
        if name not in listed:
            return None
        shown = bar if name in _WEIGHTS else _reporting_bar(repository, lambda *_: None)
        return Path(hub.hf_hub_download(repository, name, revision=revision, tqdm_class=shown))

    if files := _gather(f"{repository}@", fetch):
        return files
    raise FileNotFoundError(f"it does not have {_NEEDED}")


def _gather(prefix: str, find: Callable[[str], Path | None]) -> ModelFiles | None:
    tokenizer = find("tokenizer.json")
    weights = tokenizer and next(filter(None, map(find, _WEIGHTS)), None)
    if not (tokenizer and weights):
        return None
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if weights.name == _SAFETENSORS:
        if not (config := find("config.json")):
            return None
        weights = _converted(weights, config, digest)
    return ModelFiles(f"{prefix}sha256:{digest[:12]}", weights, tokenizer)


def _converted(weights: Path, config: Path, digest: str) -> Path:
    """Return the ONNX form of safetensors weights, which is made once and kept in the cache."""
    from huggingface_hub import cached_assets_path

    path = cached_assets_path("routebook", "onnx", "1") / f"{digest}.onnx"
    if not path.exists():
        from routebook.matching.bert_to_onnx import convert

        convert(weights, config, path)
    return path


def _reporting_bar(label: str, progress: Progress) -> Any:
    """Return a tqdm class for the hub's client, which calls `progress` and draws nothing."""
    from tqdm import tqdm  # type: ignore[import-untyped]

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"file": io.StringIO(), "disable": False})

        def update(self, n: int = 1) -> None:
            self.n += n
            progress(label, int(self.n), int(self.total or self.n))

    return Bar
