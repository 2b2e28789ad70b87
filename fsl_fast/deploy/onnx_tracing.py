"""Any PyTorch code as an ONNX graph, by PyTorch's exporter."""

from __future__ import annotations

import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.compose
import onnxruntime
import onnxscript
import torch
from torch import Tensor, nn

from fsl_fast.common.errors import InputError
from fsl_fast.deploy import onnx_inputs, onnx_transformer

op: Any = onnxscript.opset18  # it takes Python's numbers, which its annotations do not say


class _Traced(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.function(*inputs))


def _gelu(x: Any, approximate: str = "none") -> Any:
    return onnx_transformer.gelu(op, x, approximate)


def _hardsigmoid(x: Any) -> Any:
    """Spelt out. OpenCV takes any product with a HardSigmoid for a hard swish, even a squeeze-and-excitation gate."""
    return op.Clip(op.Add(op.Div(x, 6.0), 0.5), 0.0, 1.0)


TRANSLATIONS: dict[Any, Any] = {torch.ops.aten.gelu.default: _gelu, torch.ops.aten.hardsigmoid.default: _hardsigmoid}


def _state_casts(model: Any) -> None:
    """CastLike as Cast. onnxruntime expands the former only after it has folded, and a zero bias has one."""
    for node in model.graph:
        if node.op_type == "CastLike" and (dtype := node.inputs[1].dtype or node.outputs[0].dtype):
            node.op_type, node.attributes["to"] = "Cast", onnxscript.ir.AttrInt64("to", dtype)
            node.resize_inputs(1)


def _simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """With constants and BN layers folded. onnxruntime's basic level keeps to the standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads = 1  # nothing is run
    options.log_severity_level = 3  # errors only
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "simplified.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        simplified = onnx.load(options.optimized_model_filepath)
    del simplified.opset_import[:]
    simplified.opset_import.add(domain="", version=onnx_inputs.OPSET)
    return simplified


def trace(
    scope: str,
    owner: nn.Module,
    function: Callable[..., Sequence[Tensor]],
    examples: dict[str, Tensor],
    outputs: Sequence[str],
) -> onnx.ModelProto:
    """`function`, whose weights `owner` holds, with the first axis of every input left open."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning), torch.no_grad():
        try:
            program = torch.onnx.export(
                _Traced(owner, function).eval(),
                ([*examples.values()],),
                input_names=[*examples],
                output_names=outputs,
                dynamic_shapes=([{0: torch.export.Dim.DYNAMIC} for _ in examples],),
                opset_version=onnx_inputs.OPSET,
                dynamo=True,
                custom_translation_table=TRANSLATIONS,
                optimize=False,  # its optimiser takes an epsilon of 1e-8 or less for zero, and drops it
                verbose=False,
            )
        except torch.onnx.errors.OnnxExporterError as error:
            reason = str(error.__cause__).splitlines()[0]
            raise InputError(f"PyTorch cannot export this {scope} ({reason}). Choose another.") from error
    assert program is not None
    _state_casts(program.model)
    simplified = _simplified(program.model_proto)
    model = onnx.compose.add_prefix(simplified, f"{scope}/", rename_inputs=False, rename_outputs=False, inplace=True)
    model.ir_version = onnx_inputs.IR_VERSION
    # The exporter's notes hold stack traces, with the paths of the machine that it ran on.
    for noted in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        noted.ClearField("metadata_props")
    # Each trace numbers its symbols from the start, and a runtime takes equal names for equal sizes.
    model.graph.ClearField("value_info")
    for value in (*model.graph.input, *model.graph.output):
        for axis in value.type.tensor_type.shape.dim:
            axis.ClearField("dim_param")
    return model
