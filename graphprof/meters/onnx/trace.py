"""Finding the ops that an ONNX graph runs, and their shapes.

Shapes can depend on values, so they are not inferred. Instead a copy of the graph gets one more output, the trace,
which is a list of integers. Each execution of a graph adds `-2 - n` to it, where n numbers the graph and its
subgraphs, and then the shape of each value that a formula needs, each followed by -1.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from graphprof.discovery.costs import OpInfo
from graphprof.meters.onnx.graph import dtype_name, is_float, subgraphs
from graphprof.meters.onnx.rules import ARITHMETIC, FORMULAS, FREE, READ_INPUTS, Formula, Step, rule_name

_END = -1


class _Op(NamedTuple):
    """`inputs` and `out` are places among the shapes that its graph puts in the trace."""

    name: str
    formula: Formula | None = None
    attributes: Mapping[str, Any] = {}
    dtype: str = ""
    inputs: Mapping[int, int] = {}
    out: int = 0

    def priced(self, shapes: Sequence[list[int]]) -> OpInfo:
        if self.formula is None:
            return OpInfo(self.name, known=False)
        step = Step(self.attributes, {position: shapes[at] for position, at in self.inputs.items()}, shapes[self.out])
        try:
            cost = self.formula(step)
        except (ArithmeticError, LookupError, ValueError):  # A form of the op that the formula does not know.
            cost = None
        return OpInfo(self.name, *cost or (0, 0), f"{self.dtype}{step.out}", cost is not None)


class Trace:
    """Adds the trace to `model`, as the output that is named `output`. `types` has the element types of its values."""

    def __init__(self, model: ModelProto, types: Mapping[str, int]) -> None:
        self._types, self._numbers = types, count()
        self._ops: list[list[_Op]] = []  # By the number of their graph.
        if not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
            model.opset_import.append(helper.make_opsetid("", 13))
        self.output = self._trace(model.graph)

    def ops(self, trace: Sequence[int]) -> Iterator[OpInfo]:
        executions: list[tuple[int, list[list[int]]]] = []
        for number in trace:
            if number < _END:
                executions.append((-2 - number, [[]]))
            elif number == _END:
                executions[-1][1].append([])
            else:
                executions[-1][1][-1].append(number)
        priced = (op.priced(shapes) for graph, shapes in executions for op in self._ops[graph])
        return (op for op in priced if op.macs or op.other_flops or not op.known)

    def _trace(self, graph: GraphProto) -> str:
        """Add the graph's trace as its last output."""
        ops: list[_Op] = []
        start = self._constant(graph, -2 - len(self._ops))
        self._ops.append(ops)
        traced: dict[tuple[str, bool], int] = {}  # By name, and whether the values are wanted rather than the shape.
        inner = []
        for node in list(graph.node):
            name = rule_name(node.domain, node.op_type)
            if name in ("If", "Loop", "Scan"):
                inner.append(self._flat(graph, self._trace_bodies(graph, node)))
            elif name not in FREE and not (name in ARITHMETIC and self._is_integer(node.output[0])):
                ops.append(self._op(node, name, traced))
        end, parts = self._constant(graph, _END), [start]
        for value, is_read in traced:
            read = is_read and self._add(graph, "Abs", [self._add(graph, "Cast", [value], to=TensorProto.INT64)])
            parts += [self._flat(graph, read) if read else self._add(graph, "Shape", [value]), end]
        trace = self._add(graph, "Concat", parts + inner, axis=0)
        graph.output.append(helper.make_tensor_value_info(trace, TensorProto.INT64, [None]))
        return trace

    def _is_integer(self, value: str) -> bool:
        return bool(self._types.get(value)) and not is_float(self._types[value])

    def _op(self, node: NodeProto, name: str, traced: dict[tuple[str, bool], int]) -> _Op:
        shown = f"{node.domain or 'onnx'}.{node.op_type}"
        if name not in FORMULAS:
            return _Op(shown)
        out = next(filter(None, node.output))
        inputs = {
            position: traced.setdefault((value, READ_INPUTS.get(name) == position), len(traced))
            for position, value in enumerate(node.input)
            if value
        }
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        dtype = dtype_name(self._types[out]) if self._types.get(out) else "tensor"
        return _Op(shown, FORMULAS[name], attributes, dtype, inputs, traced.setdefault((out, False), len(traced)))

    def _trace_bodies(self, graph: GraphProto, node: NodeProto) -> str:
        """Give a control-flow node one more output, with the traces of the bodies that it runs."""
        bodies, output = subgraphs(node), self._name()
        varies = any(subgraphs(inner) for inner in bodies[0].node)
        traces = [self._trace(body) for body in bodies]
        if node.op_type == "Loop" and varies:
            # A loop stacks only outputs of one size. Others must be carried from one round to the next.
            body, so_far = bodies[0], self._name()
            node.input.extend([""] * (2 - len(node.input)))
            position = len(node.input) - 2
            node.input.append(self._constant(graph))
            body.input.append(helper.make_tensor_value_info(so_far, TensorProto.INT64, [None]))
            joined = self._add(body, "Concat", [so_far, traces[0]], axis=0)
            del body.output[-1]
            body.output.insert(position + 1, helper.make_tensor_value_info(joined, TensorProto.INT64, [None]))
            node.output.insert(position, output)
            return output
        for attribute in node.attribute:
            if attribute.name in ("scan_output_axes", "scan_output_directions"):
                attribute.ints.append(0)
        node.output.append(output)
        return output

    def _name(self) -> str:
        return f"graphprof.{next(self._numbers)}"

    def _add(self, graph: GraphProto, op_type: str, inputs: list[str], **attributes: Any) -> str:
        graph.node.append(helper.make_node(op_type, inputs, [output := self._name()], **attributes))
        return output

    def _constant(self, graph: GraphProto, *values: int) -> str:
        value = helper.make_tensor("", TensorProto.INT64, [len(values)], values)
        graph.node.insert(0, helper.make_node("Constant", [], [output := self._name()], value=value))
        return output

    def _flat(self, graph: GraphProto, value: str) -> str:
        return self._add(graph, "Reshape", [value, self._constant(graph, -1)])
