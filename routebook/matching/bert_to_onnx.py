"""Converts a BERT encoder from safetensors to int8 ONNX, so that it runs without PyTorch."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from safetensors import safe_open

_RUNTIME = "com.microsoft"  # the domain of ONNX Runtime's own operators


def convert(weights: Path, config: Path, target: Path) -> None:
    settings = json.loads(config.read_bytes())
    if (settings.get("model_type"), settings.get("hidden_act")) != ("bert", "gelu"):
        raise ValueError("only BERT models are read from safetensors; export this one to ONNX")
    with safe_open(weights, "numpy") as tensors:
        model = _Bert(tensors, settings).model()
    # Another process may be loading the same model, and must never see half a file.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        onnx.save(model, draft := Path(folder, target.name))
        draft.replace(target)


class _Bert:
    """Builds the graph for one text without padding. Each method returns its output's name."""

    def __init__(self, tensors: Any, settings: dict[str, Any]) -> None:
        self._tensors, self._settings = tensors, settings
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def model(self) -> onnx.ModelProto:
        states = self._embeddings("input_ids")
        for number in range(self._settings["num_hidden_layers"]):
            states = self._layer(states, f"encoder.layer.{number}")
        ids = helper.make_tensor_value_info("input_ids", TensorProto.INT64, [1, "tokens"])
        output = helper.make_tensor_value_info(states, TensorProto.FLOAT, [1, "tokens", None])
        graph = helper.make_graph(self._nodes, "bert", [ids], [output], self._constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_RUNTIME, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def _embeddings(self, ids: str) -> str:
        table, scales = _quantized(self._read("embeddings.word_embeddings.weight"))
        words = self._node("Cast", self._node("Gather", table, ids), to=TensorProto.FLOAT)
        words = self._node("Mul", words, self._node("Gather", scales, ids))
        places = self._read("embeddings.position_embeddings.weight")
        places += self._read("embeddings.token_type_embeddings.weight")[0]
        used = self._node("Slice", places, np.array([0]), self._node("Shape", ids, start=1))
        return self._sum_and_normalize(words, used, "embeddings")

    def _layer(self, states: str, name: str) -> str:
        parts = (f"{name}.attention.self.{part}" for part in ("query", "key", "value"))
        projected = [self._linear(states, part) for part in parts]
        heads = self._settings["num_attention_heads"]
        attended = self._node("MultiHeadAttention", *projected, domain=_RUNTIME, num_heads=heads)
        attended = self._linear(attended, f"{name}.attention.output.dense")
        states = self._sum_and_normalize(states, attended, f"{name}.attention.output")
        hidden = self._linear(states, f"{name}.intermediate.dense")
        output = self._linear(self._node("Gelu", hidden, domain=_RUNTIME), f"{name}.output.dense")
        return self._sum_and_normalize(states, output, f"{name}.output")

    def _linear(self, states: str, name: str) -> str:
        weights, scales = _quantized(self._read(f"{name}.weight"), largest=63)
        inputs = states, weights.T, scales[:, 0], "", self._read(f"{name}.bias")
        return self._node("DynamicQuantizeMatMul", *inputs, domain=_RUNTIME)

    def _sum_and_normalize(self, first: str, second: str, name: str) -> str:
        scale, bias = (self._read(f"{name}.LayerNorm.{part}") for part in ("weight", "bias"))
        total, epsilon = self._node("Add", first, second), self._settings["layer_norm_eps"]
        return self._node("LayerNormalization", total, scale, bias, epsilon=epsilon)

    def _read(self, name: str) -> NDArray[np.float32]:
        return np.require(self._tensors.get_tensor(name), np.float32, "W")

    def _node(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"node{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, array: NDArray[Any]) -> str:
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return self._constants[-1].name


def _quantized(
    matrix: NDArray[np.float32], largest: int = 127
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Return the matrix, which is overwritten, as int8 with a scale for each row.

    Weights of products stay within 63, since larger ones overflow on CPUs without VNNI.
    """
    peaks = np.maximum(matrix.max(axis=1, keepdims=True), -matrix.min(axis=1, keepdims=True))
    scales = np.maximum(peaks, np.float32(1e-9)) / largest
    matrix /= scales
    return np.rint(matrix, out=matrix).astype(np.int8), scales
