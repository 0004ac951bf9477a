"""A sentence model: from a setting to a text's unit vector."""

import hashlib
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from routebook.matching.evidence import Floats
from routebook.schemas.errors import RoutebookError

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 128
MIN_SCRIPT_PIECES = 200  # a vocabulary with fewer can only spell a script out, letter by letter

_WEIGHTS = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class ModelUnavailable(RoutebookError):
    """The sentence model cannot be fetched or loaded. Routing can go on with words alone."""


class SentenceModel:
    """An ONNX encoder with mean pooling, on one thread."""

    def __init__(self, name: str, weights: Path, tokenizer: Path) -> None:
        import onnxruntime  # type: ignore[import-untyped]
        from tokenizers import Tokenizer

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # failures are raised; they need not be printed too
        self.name = name
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._tokenizer = Tokenizer.from_file(str(tokenizer))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS)
        pieces = (
            piece for piece in self._tokenizer.get_vocab() if len(piece.lstrip("#\u2581")) > 1
        )
        scripts = Counter(_script(piece[-1]) for piece in pieces)
        self._scripts = {script for script, count in scripts.items() if count >= MIN_SCRIPT_PIECES}
        self._card_vectors: dict[str, Floats] = {}
        self.dimensions = len(self.encode("a first call shows that the files belong together"))

    def knows(self, letter: str) -> bool:
        """Whether the model has words in this letter's script."""
        return _script(letter) in self._scripts

    def legible(self, text: str) -> str:
        """The text without the letters of scripts that the model does not know."""
        if text.isascii():
            return text
        letters = unicodedata.normalize("NFKC", text)
        kept = (self.knows(one) if one.isalpha() else one.isprintable() for one in letters)
        return "".join(one if keep else " " for one, keep in zip(letters, kept, strict=True))

    def encode(self, text: str) -> Floats:
        # One text a call: in a batch, int8 scaling would make a vector depend on its neighbours.
        ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        tokens = self._session.run(None, {name: feed[name] for name in self._inputs})[0][0]
        pooled: Floats = tokens.sum(axis=0, dtype=np.float32)
        pooled /= np.sqrt(pooled @ pooled)
        return pooled

    def encode_cards(self, texts: Sequence[str]) -> Floats:
        """One row for each text. Only texts that the previous call did not have are encoded."""
        known = self._card_vectors
        vectors = {t: known[t] if t in known else self.encode(t) for t in dict.fromkeys(texts)}
        self._card_vectors = vectors
        return np.array([vectors[t] for t in texts], np.float32).reshape(-1, self.dimensions)


@lru_cache(4096)
def _script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]


def load_model(setting: str) -> SentenceModel | None:
    """Load "default", a hub name or a folder; "none" gives None. Blocks while it downloads."""
    if setting == "none":
        return None
    source = DEFAULT_MODEL if setting == "default" else setting
    folder = Path(source).expanduser()
    local = folder.is_dir() or not _HUB_NAME.fullmatch(source)
    try:
        return _from_folder(folder) if local else _from_hub(source)
    except Exception as error:  # the hub, onnxruntime and tokenizers share no narrower class
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        failure = "cannot be loaded" if local else "cannot be fetched from the hub"
        raise ModelUnavailable(f"the sentence model {source} {failure}: {cause}") from error


def _from_folder(folder: Path) -> SentenceModel:
    def find(name: str) -> Path | None:
        return folder / name if (folder / name).is_file() else None

    files = _model_files(find)
    if files is None:
        raise FileNotFoundError("expected a folder with tokenizer.json and model.onnx")
    # Decisions name their matcher, and a path would tell an auditor nothing.
    with files[0].open("rb") as weights:
        digest = hashlib.file_digest(weights, "sha256").hexdigest()
    return SentenceModel(f"sha256:{digest[:12]}", *files)


def _from_hub(repository: str) -> SentenceModel:
    import huggingface_hub as hub

    def cached(name: str) -> Path | None:
        found = hub.try_to_load_from_cache(repository, name)
        return Path(found) if isinstance(found, str) else None

    if files := _model_files(cached):
        return SentenceModel(repository, *files)

    hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # Unlike a download, this call does not retry, so an offline start is not held up.
    listed = {each.rfilename for each in hub.model_info(repository, timeout=5).siblings or ()}
    files = _model_files(
        lambda name: Path(hub.hf_hub_download(repository, name)) if name in listed else None
    )
    if files is None:
        raise FileNotFoundError("it has no tokenizer.json and onnx/model.onnx")
    return SentenceModel(repository, *files)


def _model_files(find: Callable[[str], Path | None]) -> tuple[Path, Path] | None:
    """The weights, int8 where there is a choice, and the tokenizer."""
    weights = next(filter(None, map(find, _WEIGHTS)), None)
    tokenizer = weights and find("tokenizer.json")
    return (weights, tokenizer) if weights and tokenizer else None
