"""A roofline of the compiled step: each GPU kernel takes the longer of its FLOPs' time and its bytes'.

It ignores caches, launches and collectives. So it ranks programs, and does not predict a time.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from llm.distributed.chips import CHIPS, Chip

KINDS = ("matmul", "attention", "other")
# Shares of the maker's figures. On an H100 they are 800 and 400 TFLOP/s, and 3 TB/s.
_RATES = {kind: rate / CHIPS["h100"].teraflops for kind, rate in zip(KINDS, (800, 400, 800), strict=True)}
_BANDWIDTH = 3000 / CHIPS["h100"].memory_gb

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_FREE = re.compile(
    "parameter|constant|bitcast|tuple|get-tuple-element|opt-barrier|after-all|(partition|replica)-id|.*-done"
    "|(all-(gather|reduce|to-all)|reduce-scatter|collective-permute|async)(-start)?"
)
_READS_A_PART = ("slice", "dynamic-slice", "gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # in place, and which operand they write


class Kernel(NamedTuple):
    name: str
    kind: str
    flops: float
    bytes: float
    launches: int
    """In a step."""

    def seconds(self, chip: Chip) -> float:
        computing = self.flops / (_RATES[self.kind] * chip.teraflops * 1e12)
        return self.launches * max(computing, self.bytes / (_BANDWIDTH * chip.memory_gb * 1e9))


class _Instruction(NamedTuple):
    result: str
    """Its type."""
    operation: str
    operands: list[str]
    attributes: str

    @property
    def shape(self) -> list[int]:
        """Of its first result."""
        return _integers(_ARRAY.findall(self.result)[0][1])

    @property
    def bytes(self) -> int:
        arrays = _ARRAY.findall(self.result)
        if self.operation == "custom-call":  # without its workspace, which is a vector of bytes
            arrays = [(bits, shape) for bits, shape in arrays if bits != "8" or "," in shape]
        return sum(int(bits or 8) * math.prod(_integers(shape)) // 8 for bits, shape in arrays)

    def called(self, role: str) -> str:
        return re.findall(rf"\b{role}=%([^\s,]+)", self.attributes)[0]


Computation = dict[str, _Instruction]


def seconds(hlo_text: str, chip: Chip, microbatches: int) -> dict[str, float]:
    """The time of one device's step, by kind of kernel."""
    found = kernels(hlo_text, microbatches)
    return {kind: math.fsum(each.seconds(chip) for each in found if each.kind == kind) for kind in KINDS}


def kernels(hlo_text: str, microbatches: int = 1) -> list[Kernel]:
    """The kernels in a GPU's optimised HLO. A loop of unknown length is the one over the microbatches."""
    parts = _COMPUTATION.findall(hlo_text)
    computations = {name: _parse(body) for _, name, body in parts}

    def launched(computation: Computation, times: int) -> Iterator[Kernel]:
        for name, each in computation.items():
            if each.operation == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)', each.attributes)
                trip_count = int(known[1]) if known else microbatches
                yield from launched(computations[each.called("body")], times * trip_count)
            elif each.operation == "call":
                yield from launched(computations[each.called("to_apply")], times)
            elif each.operation == "conditional":  # its last branch is the one for True, and the usual one
                branch = re.findall(r"branch_computations=\{[^}]*%([^\s,}]+)\}", each.attributes)[0]
                yield from launched(computations[branch], times)
            elif each.operation == "fusion":
                fused = computations[each.called("calls")]
                flops = sum(_dot_flops(x, fused) for x in fused.values() if x.operation == "dot")
                yield Kernel(name, "matmul" if flops else "other", flops, _fusion_bytes(fused), times)
            elif not _FREE.fullmatch(each.operation):
                size = each.bytes + sum(computation[operand].bytes for operand in each.operands)
                yield Kernel(name, *_kind_and_flops(each, computation), size, times)

    return list(launched(computations[next(name for entry, name, _ in parts if entry)], 1))


def _parse(body: str) -> Computation:
    return {
        name: _Instruction(result, operation, re.findall(r"%([^\s,]+)", operands), attributes)
        for name, result, operation, operands, attributes in _INSTRUCTION.findall(body)
    }


def _integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _dot_flops(dot: _Instruction, computation: Computation) -> int:
    summed = _integers(re.findall(r'lhs_contracting_dim\w+"?[=:]\s*[\[{](.*?)[\]}]', dot.attributes)[0])
    left = computation[dot.operands[0]].shape
    return 2 * math.prod(dot.shape) * math.prod(left[axis] for axis in summed)


def _kind_and_flops(each: _Instruction, computation: Computation) -> tuple[str, float]:
    if each.operation == "dot" or "__cublas$" in each.attributes:
        # An 8-bit matmul runs at twice the rate.
        return "matmul", _dot_flops(each, computation) / (2 if "$f8" in each.attributes else 1)
    ours = re.search(r"flash_flops_(\d+)", each.attributes)  # the scope that our Triton kernel opens
    if ours:
        if each.operation == "custom-call":
            return "attention", int(ours[1])
    elif "__cudnn$fmha" in each.attributes:
        text = each.attributes.partition("backend_config=")[2]
        config = json.JSONDecoder().raw_decode(text)[0]["cudnn_fmha_backend_config"]
        B, H, T, S = map(int, config["intermediate_tensor_shape"]["dimensions"])
        keys = min(S / 2 if "CAUSAL" in config["mask_type"] else S, config.get("sliding_window_length") or S)
        matmuls = 5 if "Backward" in each.attributes else 2
        return "attention", 2 * matmuls * B * H * T * keys * computation[each.operands[0]].shape[-1]
    return "other", 0


def _fusion_bytes(fused: Computation) -> int:
    """A slice counts as what it takes, and an update in place as what it writes."""

    def source(name: str) -> str:
        return source(fused[name].operands[0]) if fused[name].operation == "bitcast" else name

    read = {name: 0 for name, each in fused.items() if each.operation == "parameter"}
    for each in fused.values():
        for index, name in enumerate(map(source, each.operands)):
            if name not in read or each.operation == "bitcast" or (index == 0 and each.operation in _UPDATES):
                continue
            read[name] += each.bytes if index == 0 and each.operation in _READS_A_PART else fused[name].bytes

    def written(name: str) -> int:
        each = fused[source(name)]
        if each.operation == "tuple":
            return sum(map(written, each.operands))
        if each.operation in _UPDATES:
            return fused[each.operands[_UPDATES[each.operation]]].bytes
        return each.bytes

    return sum(min(size, fused[name].bytes) for name, size in read.items()) + written(list(fused)[-1])
