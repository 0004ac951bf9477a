"""Sentence encoders, which turn a text into a unit vector: a local model, or an embeddings API."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from routebook.matching.language import Vocabulary
from routebook.matching.model_files import ModelFiles
from routebook.schemas.errors import RoutebookError
from routebook.schemas.rules import EmbeddingsApi

Floats = NDArray[np.float32]

MAX_TOKENS = 128
MAX_UNRELATED_COSINE = 0.2
API_BATCH = 64
API_TIMEOUT_S = 10

# Unrelated texts, whose mean vector is what a model gives to any text at all.
_UNRELATED = """
    Book a table for two | The glacier melted | Why did the build fail | She plays the cello |
    Pay the gas bill | Roman history | My knee hurts | Paint the fence green | Who scored the goal |
    Translate this poem | A recipe for soup | The train is late | Adopt a kitten | Prime numbers |
    Sign the contract | It will rain | Sell my shares | Election results | Hire a designer |
    Orbit of Mars | Good night | Wash the wool in cold water | Reset the router | Wedding gifts
"""


class ModelUnavailable(RoutebookError):
    """The sentence model cannot be fetched, loaded or reached. Words alone can still route."""


class Encoder(ABC):
    name: str  # with a digest; Decisions show it, and stored vectors are filed under it
    dimensions: int

    def __init__(self, name: str) -> None:
        self.name = name
        self._card_vectors: dict[str, Floats] = {}
        probes = unit(self._vectors([text.strip() for text in _UNRELATED.split("|")]))
        self.dimensions = probes.shape[1]
        # Some models give any two texts a cosine of 0.7. Removing their mean restores the scale.
        mean = probes.mean(axis=0)
        self._origin = mean if mean @ mean > MAX_UNRELATED_COSINE else None

    @abstractmethod
    def _vectors(self, texts: Sequence[str]) -> Floats: ...

    def can_read(self, text: str) -> bool:
        return True

    def is_foreign(self, text: str) -> bool:
        """Whether the text is so clearly in another language that it is worth another model."""
        return False

    def legible(self, text: str) -> str:
        """Return the text without the letters that the model does not know."""
        return text.encode(errors="ignore").decode()

    def encode(self, texts: Sequence[str]) -> Floats:
        """Return one row for each text."""
        if not texts:
            return np.zeros((0, self.dimensions), np.float32)
        vectors = unit(self._vectors(texts))
        return vectors if self._origin is None else unit(vectors - self._origin)

    def encode_cards(self, texts: Sequence[str]) -> Floats:
        """Like `encode`, but reuses the vectors of the previous call."""
        known = self._card_vectors
        new = [text for text in dict.fromkeys(texts) if text not in known]
        known = known | dict(zip(new, self.encode(new), strict=True))
        self._card_vectors = {text: known[text] for text in texts}
        return np.array([known[text] for text in texts], np.float32).reshape(-1, self.dimensions)


class OnnxEncoder(Encoder):
    """An ONNX model with mean pooling, on one thread."""

    def __init__(self, files: ModelFiles) -> None:
        import onnxruntime  # type: ignore[import-untyped]
        from tokenizers import Tokenizer

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # failures are raised; they need not be printed too
        self._session = onnxruntime.InferenceSession(files.onnx, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._tokenizer = Tokenizer.from_file(str(files.tokenizer))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS)
        self._vocabulary = Vocabulary(self._tokenizer.get_vocab())
        super().__init__(files.name)

    def can_read(self, text: str) -> bool:
        return self._vocabulary.covers(text)

    def is_foreign(self, text: str) -> bool:
        return self._vocabulary.is_foreign(text)

    def legible(self, text: str) -> str:
        return self._vocabulary.legible(text)

    def _vectors(self, texts: Sequence[str]) -> Floats:
        # One text a call: in a batch, int8 scaling would make a vector depend on its neighbours.
        return np.array([self._pooled(text) for text in texts])

    def _pooled(self, text: str) -> Floats:
        ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        tokens = self._session.run(None, {name: feed[name] for name in self._inputs})[0][0]
        return np.asarray(tokens.sum(axis=0, dtype=np.float32))


class ApiEncoder(Encoder):
    """A model behind an OpenAI-style `/embeddings` endpoint."""

    def __init__(self, api: EmbeddingsApi) -> None:
        import httpx

        url = httpx.URL(api.url)
        self._url = url.copy_with(
            path=url.path.rstrip("/").removesuffix("/embeddings") + "/embeddings"
        )
        self._api, self._client = api, httpx.Client(timeout=API_TIMEOUT_S)
        # The weights are out of sight, so the digest is that of the address and the name.
        digest = hashlib.sha256(f"{self._url} {api.name}".encode()).hexdigest()
        super().__init__(f"{api.name}@api:{digest[:12]}")

    def _vectors(self, texts: Sequence[str]) -> Floats:
        starts = range(0, len(texts), API_BATCH)
        return np.concatenate([self._request(texts[at : at + API_BATCH]) for at in starts])

    def _request(self, texts: Sequence[str]) -> Floats:
        import httpx

        headers = {}
        if variable := self._api.token_env:
            if not (token := os.environ.get(variable, "").strip()):
                raise self._failure(f"needs a token, and {variable} is not set")
            headers["Authorization"] = f"Bearer {token}"
        body = {"model": self._api.name, "input": [text or "." for text in texts]}
        # No error quotes the response or the exception, which may repeat a text or the token.
        try:
            response = self._client.post(self._url, json=body, headers=headers)
            if not response.is_success:
                raise self._failure(f"answered HTTP {response.status_code}")
            by_index = {row["index"]: row["embedding"] for row in response.json()["data"]}
            vectors = np.array([by_index[at] for at in range(len(texts))], np.float32)
        except httpx.HTTPError as error:
            raise self._failure(f"cannot be reached ({type(error).__name__})") from None
        except (ValueError, LookupError, TypeError):
            vectors = np.zeros(0, np.float32)
        if vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
            raise self._failure("did not answer with one embedding for each text")
        return vectors

    def _failure(self, cause: str) -> ModelUnavailable:
        return ModelUnavailable(f"the embeddings API at {self._url} {cause}")


def times_each(matrix: Floats, vectors: Floats) -> Floats:
    """Return `matrix @ vector` for each row of `vectors`.

    One product of the two matrices would be rounded differently for each number of rows, so a
    task's scores would depend on its batch.
    """
    return (matrix @ vectors[:, :, None])[:, :, 0]


def unit(vectors: Floats) -> Floats:
    """Scale each row to length 1; a row of zeros stays."""
    return np.asarray(vectors / np.sqrt(np.vecdot(vectors, vectors) + 1e-18)[:, None])
