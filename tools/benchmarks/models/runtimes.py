"""BERT in the runtimes that people score with on a CPU, each in the precision that suits it best.

OpenVINO and ONNX Runtime are optional. Both would report their use to their makers, so that is
switched off before either is imported.
"""

import copy
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vlfast.console import say_once

Batch = tuple[Tensor, Tensor, Tensor]  # tokens, segments and mask, each [sequences, longest]
INPUTS = "tokens", "segments", "mask"
TOLERANCES = {"float32": 1e-3, "bf16": 0.05, "int8": 0.25}  # of the pooled rows' relative error


class Runtime(NamedTuple):
    name: str
    precision: str
    pool: Callable[[Batch], Tensor]  # float32 [sequences, width]

    def __str__(self) -> str:
        return f"{self.name}, {self.precision}"


class Pooled(nn.Module):
    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, tokens: Tensor, segments: Tensor, mask: Tensor) -> Tensor:
        out = self.bert(input_ids=tokens, token_type_ids=segments, attention_mask=mask)
        return out.pooler_output.float()


def in_transformers(bert: Any, dtype: torch.dtype) -> Runtime:
    model = Pooled(bert if dtype == torch.float32 else copy.deepcopy(bert).to(dtype))
    precision = "float32" if dtype == torch.float32 else "bf16"
    return Runtime("transformers", precision, torch.no_grad()(lambda batch: model(*batch)))


def installed(bert: Any, example: Batch, stem: Path) -> Iterator[Runtime]:
    """Converted models are kept in files that start with `stem`. `example` must have padding."""
    for needs, convert in (["openvino"], _openvino), (["onnxruntime", "onnx"], _onnx_runtime):
        if all(map(importlib.util.find_spec, needs)):
            yield from convert(Pooled(bert).eval(), example, stem)
        else:
            say_once(f"{needs[0]} is no peer in this run. vlfast's extra `peers` installs it.")


def _openvino(model: Pooled, example: Batch, stem: Path) -> Iterator[Runtime]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it then uses a stub
    import openvino

    path = stem.with_suffix(".xml")
    if not path.exists():
        with _quietly():
            converted = openvino.convert_model(model, example_input=example)
        openvino.save_model(converted, path, compress_to_fp16=False)
    compiled = openvino.compile_model(
        path, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    )
    exact = compiled.get_property("INFERENCE_PRECISION_HINT") == openvino.Type.f32
    yield Runtime(
        "OpenVINO",
        "float32" if exact else "bf16",
        lambda batch: torch.from_numpy(compiled([part.numpy() for part in batch])[0]),
    )


def _onnx_runtime(model: Pooled, example: Batch, stem: Path) -> Iterator[Runtime]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for Windows, which ignores the variable
    from onnxruntime.quantization import quantize_dynamic

    paths = {name: stem.with_suffix(f".{name}.onnx") for name in ("float32", "int8")}
    if not paths["int8"].exists():
        axes = {name: {0: "sequences", 1: "longest"} for name in INPUTS}
        how: dict[str, Any] = {"input_names": [*INPUTS], "dynamic_axes": axes, "dynamo": False}
        with _quietly():
            torch.onnx.export(model, example, paths["float32"], **how)
            # Without the smaller range, its sums saturate on a CPU that lacks VNNI.
            narrow = not torch.cpu._is_vnni_supported()
            quantize_dynamic(*paths.values(), ["MatMul"], reduce_range=narrow)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    for precision, path in paths.items():
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

        def pool(batch: Batch, session: Any = session) -> Tensor:
            feed = {name: part.numpy() for name, part in zip(INPUTS, batch, strict=True)}
            return torch.from_numpy(session.run(None, feed)[0])

        yield Runtime("ONNX Runtime", precision, pool)


@contextmanager
def _quietly() -> Iterator[None]:
    """Converters warn at length. The check of their output says whether that matters."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logging.disable(logging.NOTSET)
