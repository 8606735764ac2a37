"""Hand a graph description to a QNN backend, tensor by tensor and op by op."""

import struct
from ctypes import byref, c_uint32, c_void_p
from typing import Any

import numpy as np

from pipeline.graph.ir import Array, Graph, Op, Param, PerAxis, PerBlock, PerTensor, Tensor
from pipeline.qnn import abi
from pipeline.qnn.library import Library

SCALE_OFFSET = np.dtype([("scale", "<f4"), ("offset", "<i4")])


def attach(tensor: abi.TensorStruct, values: Array) -> None:
    """Point a tensor at contiguous memory, which the caller keeps alive."""
    tensor.v1.data, tensor.v1.data_size = values.ctypes.data, values.nbytes


class Emitter:
    """Fills one graph handle. It owns the memory that the backend may point into."""

    def __init__(self, library: Library, handle: c_void_p, graph: Graph) -> None:
        self.handle = handle
        self._library = library
        self._tensors: dict[str, abi.TensorStruct] = {}
        self._memory: list[Any] = [graph]
        self.inputs = [self._declare(tensor, abi.INPUT) for tensor in graph.inputs]
        self.outputs = [self._declare(tensor, abi.OUTPUT) for tensor in graph.outputs]
        for op in graph.ops:
            self._add(op)

    def _declare(self, tensor: Tensor, role: int = abi.INNER) -> abi.TensorStruct:
        if tensor.name in self._tensors:
            return self._tensors[tensor.name]
        declared = abi.TensorStruct(version=1)
        fields = declared.v1
        fields.name = tensor.name.encode()
        fields.role = role if tensor.data is None else abi.CONSTANT
        is_bias = tensor.dtype == "int32" and tensor.encoding
        fields.dtype = abi.INT32_CODES if is_bias else abi.DATA_TYPES[tensor.dtype]
        fields.rank, fields.dims = len(tensor.shape), (c_uint32 * len(tensor.shape))(*tensor.shape)
        fields.encoding = self._encoding(tensor)
        if tensor.data is not None:
            self._memory.append(np.ascontiguousarray(tensor.data))
            attach(declared, self._memory[-1])
        self._library.call("tensorCreateGraphTensor", self.handle, byref(declared), about=tensor.name)
        self._tensors[tensor.name] = declared
        return declared

    def _encoding(self, tensor: Tensor) -> abi.TensorEncoding:
        def address(values: Array) -> int:
            self._memory.append(values)
            return values.ctypes.data

        values: tuple[float, ...]
        match tensor.encoding:
            case None:
                return abi.TensorEncoding(abi.UNDEFINED, abi.UNDEFINED)
            case PerTensor(scale, offset):
                (kind, layout), values = abi.PER_TENSOR, (scale, offset)
            case PerAxis(scales, axis):
                pairs = np.zeros(len(scales), SCALE_OFFSET)
                pairs["scale"] = scales
                (kind, layout), values = abi.PER_AXIS, (axis, len(pairs), address(pairs))
            case PerBlock(bits, scales, offsets):
                block = np.array([1, tensor.shape[1] // scales.shape[1]], np.uint32)
                pairs = np.stack([scales, offsets], -1, dtype=np.float32)
                (kind, layout), values = abi.PER_BLOCK, (bits, address(block), address(pairs))
        encoding = abi.TensorEncoding(abi.DEFINED, kind)
        struct.pack_into(layout, encoding.fields, 0, *values)
        return encoding

    def _param(self, op_name: str, name: str, value: Param) -> abi.Param:
        param = abi.Param(isinstance(value, tuple), name.encode())
        if isinstance(value, tuple):
            values = np.array(value, np.uint32)
            param.value.tensor = self._declare(Tensor(f"{op_name}_{name}", values.shape, "uint32", values))
        else:
            dtype = {bool: "bool", int: "uint32", float: "float32"}[type(value)]
            param.value.scalar.dtype = abi.DATA_TYPES[dtype]
            setattr(param.value.scalar.value, dtype, value)
        return param

    def _add(self, op: Op) -> None:
        name = f"op_{op.outputs[0].name}"
        params = [self._param(name, key, value) for key, value in op.params.items()]
        inputs, outputs = ([self._declare(tensor) for tensor in side] for side in (op.inputs, op.outputs))
        config = abi.OpConfig(1, name.encode(), b"qti.aisw", op.kind.encode())
        config.param_count, config.params = len(params), (abi.Param * len(params))(*params)
        config.input_count, config.inputs = len(inputs), (abi.TensorStruct * len(inputs))(*inputs)
        config.output_count, config.outputs = len(outputs), (abi.TensorStruct * len(outputs))(*outputs)
        self._memory.append(config)
        self._library.call("graphAddNode", self.handle, config, about=name)
