"""An ONNX graph builder with torch's tensor interface.

Functions that are written for tensors can therefore be called to add their operations to a graph.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 20, 9
_SLICE_END = 2**62


class OnnxGraph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self._ids = itertools.count()

    def add_constant(self, value: Any, dtype: Any = None) -> "SymbolicTensor":
        array, name = np.asarray(value, dtype), f"constant{next(self._ids)}"
        self.constants[name] = numpy_helper.from_array(array, name)
        return SymbolicTensor(self, name, array.dtype)

    def add_node(
        self, op_type: str, *inputs: Any, dtype: Any = None, output_count: int = 1, **options: Any
    ) -> "SymbolicTensor":
        """Add an ONNX operator with the attributes in `options`, and return its first output.

        An input is a tensor, a constant, or "" to omit an optional input. The output's `dtype`
        defaults to that of the first input.
        """
        tensors = [
            value if isinstance(value, SymbolicTensor | str) else self.add_constant(value)
            for value in inputs
        ]
        input_names = [getattr(tensor, "name", "") for tensor in tensors]
        output_names = [f"value{next(self._ids)}" for _ in range(output_count)]
        self.nodes.append(helper.make_node(op_type, input_names, output_names, **options))
        return SymbolicTensor(self, output_names[0], dtype or getattr(tensors[0], "dtype", None))

    def inline_model(self, model: onnx.ModelProto, argument: "SymbolicTensor") -> "SymbolicTensor":
        """Copy the nodes of a `model` that has one input and one output. Copies share weights."""
        prefix, subgraph = f"call{next(self._ids)}/", model.graph
        new_names = {"": "", subgraph.input[0].name: argument.name}
        for weight in subgraph.initializer:
            name = new_names[weight.name] = f"weight/{weight.name}"
            if name not in self.constants:
                self.constants[name] = numpy_helper.from_array(numpy_helper.to_array(weight), name)
        for node in subgraph.node:
            inputs, outputs = (
                [new_names.get(name, prefix + name) for name in names]
                for names in (node.input, node.output)
            )
            self.nodes.append(helper.make_node(node.op_type, inputs, outputs, domain=node.domain))
            self.nodes[-1].attribute.extend(node.attribute)
        return SymbolicTensor(self, prefix + subgraph.output[0].name, np.float32)

    def to_model(
        self, image: "SymbolicTensor", outputs: dict[str, "SymbolicTensor"]
    ) -> onnx.ModelProto:
        """Return a model from the (H, W, 3) input `image` to (H, W, 3) float32 `outputs`."""

        def describe_image(name: str, dtype: Any) -> onnx.ValueInfoProto:
            onnx_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, onnx_type, ["height", "width", 3])

        output_nodes = [
            helper.make_node("Identity", [tensor.name], [name]) for name, tensor in outputs.items()
        ]
        used_names = {name for node in self.nodes for name in node.input}
        graph = helper.make_graph(
            [*self.nodes, *output_nodes],
            "decomposer",
            [describe_image(image.name, image.dtype)],
            [describe_image(name, np.float32) for name in outputs],
            [constant for name, constant in self.constants.items() if name in used_names],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


_Method = Callable[..., "SymbolicTensor"]


def _make_unary(op_type: str) -> _Method:
    return lambda x: x.graph.add_node(op_type, x)


def _make_binary(op_type: str, *, is_reflected: bool = False, dtype: Any = None) -> _Method:
    def apply(x: "SymbolicTensor", y: Any) -> "SymbolicTensor":
        operands = (x.new_tensor(y), x) if is_reflected else (x, x.new_tensor(y))
        return x.graph.add_node(op_type, *operands, dtype=dtype)

    return apply


def _make_reduction(op_type: str) -> _Method:
    def apply(x: "SymbolicTensor", axis: int | None = None, keepdim: bool = False) -> Any:
        axes_input = [] if axis is None else [[axis]]
        return x.graph.add_node(op_type, x, *axes_input, keepdims=int(keepdim))

    return apply


class SymbolicTensor:
    """A value in an `OnnxGraph`. A method that torch or NumPy also has takes its name from them."""

    def __init__(self, graph: OnnxGraph, name: str, dtype: Any) -> None:
        self.graph, self.name, self.dtype = graph, name, dtype

    __add__ = __radd__ = _make_binary("Add")
    __mul__ = __rmul__ = _make_binary("Mul")
    __sub__, __rsub__ = _make_binary("Sub"), _make_binary("Sub", is_reflected=True)
    __truediv__, __rtruediv__ = _make_binary("Div"), _make_binary("Div", is_reflected=True)
    __pow__, __matmul__, __mod__ = map(_make_binary, ("Pow", "MatMul", "Mod"))
    __lt__, __gt__, eq = (_make_binary(op, dtype=bool) for op in ("Less", "Greater", "Equal"))
    maximum, minimum = map(_make_binary, ("Max", "Min"))
    __neg__, abs, exp, log = map(_make_unary, ("Neg", "Abs", "Exp", "Log"))
    floor, round, sqrt = map(_make_unary, ("Floor", "Round", "Sqrt"))
    sum, mean, amax = map(_make_reduction, ("ReduceSum", "ReduceMean", "ReduceMax"))

    def new_tensor(self, value: Any) -> "SymbolicTensor":
        """Convert `value` to a constant with this tensor's dtype, unless it is already a tensor."""
        is_tensor = isinstance(value, SymbolicTensor)
        return value if is_tensor else self.graph.add_constant(value, self.dtype)

    def to(self, dtype: Any) -> "SymbolicTensor":
        onnx_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.graph.add_node("Cast", self, to=onnx_type, dtype=dtype)

    def square(self) -> "SymbolicTensor":
        return self * self

    def clamp(self, min: Any = None, max: Any = None) -> "SymbolicTensor":
        result = self if min is None else self.maximum(min)
        return result if max is None else result.minimum(max)

    clip = clamp

    def where(self, condition: "SymbolicTensor", fallback: Any) -> "SymbolicTensor":
        """Select this tensor where `condition` is true, and `fallback` elsewhere."""
        fallback = self.new_tensor(fallback)
        return self.graph.add_node("Where", condition, self, fallback, dtype=self.dtype)

    def size(self, axis: int) -> "SymbolicTensor":
        return self.graph.add_node("Shape", self, dtype=np.int64).take(axis)

    def take(self, index: Any, axis: int = 0) -> "SymbolicTensor":
        return self.graph.add_node("Gather", self, index, axis=axis)

    def slice(
        self, axis: int, start: Any = 0, stop: Any = _SLICE_END, step: int = 1
    ) -> "SymbolicTensor":
        bounds = (to_int64_vector(self.graph, [bound]) for bound in (start, stop))
        return self.graph.add_node("Slice", self, *bounds, [axis], [step])

    def unsqueeze(self, axis: int) -> "SymbolicTensor":
        return self.graph.add_node("Unsqueeze", self, [axis])

    def reshape(self, *shape: Any) -> "SymbolicTensor":
        return self.graph.add_node("Reshape", self, to_int64_vector(self.graph, shape))

    def permute(self, *axes: int) -> "SymbolicTensor":
        return self.graph.add_node("Transpose", self, perm=axes)

    def flip(self, axis: int) -> "SymbolicTensor":
        return self.slice(axis, -1, -_SLICE_END, -1)

    def rot90(self, count: int, axes: tuple[int, int]) -> "SymbolicTensor":
        """Rotate by 90° `count` times. `axes` must be the last two axes."""
        result = self
        for _ in range(count % 4):
            result = self.graph.add_node("Einsum", result.flip(axes[1]), equation="...ij->...ji")
        return result

    def pad(self, before: Sequence[Any], after: Sequence[Any], mode: str) -> "SymbolicTensor":
        """Pad the last two axes. `mode` is "constant" (zeros), "reflect" or "wrap"."""
        padding = to_int64_vector(self.graph, [*before, *after])
        return self.graph.add_node("Pad", self, padding, "", [-2, -1], mode=mode)

    def percentile(self, percent: float) -> "SymbolicTensor":
        """Compute a percentile of all values, with linear interpolation as in NumPy."""
        values = self.reshape(-1)
        rank = (values.size(0) - 1).to(np.float64) * (1 - percent / 100)  # 0 is the maximum
        top_count = (rank.to(np.int64) + 2).minimum(values.size(0))
        top_values = self.graph.add_node("TopK", values, top_count.unsqueeze(0), output_count=2)
        upper, lower = top_values.take(rank.to(np.int64)), top_values.take(-1)
        return upper + (lower - upper) * (rank - rank.floor()).to(self.dtype)


def concatenate(tensors: Sequence[SymbolicTensor], axis: int = 0) -> SymbolicTensor:
    return tensors[0].graph.add_node("Concat", *tensors, axis=axis)


def arange(count: SymbolicTensor) -> SymbolicTensor:
    return count.graph.add_node("Range", count.new_tensor(0), count, count.new_tensor(1))


def to_int64_vector(graph: OnnxGraph, values: Sequence[Any]) -> SymbolicTensor:
    """Build a vector from any mix of Python integers and scalar tensors."""
    if not any(isinstance(value, SymbolicTensor) for value in values):
        return graph.add_constant(values, np.int64)
    return concatenate(
        [
            value.unsqueeze(0) if isinstance(value, SymbolicTensor) else graph.add_constant([value])
            for value in values
        ]
    )
