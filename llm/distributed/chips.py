"""The one table of accelerators, with the makers' figures for each, and a description of a set of them."""

import dataclasses
import functools
import math
from typing import Literal, NamedTuple


class Gpu(NamedTuple):
    capability: str
    """NVIDIA's compute capability."""
    multiprocessors: int
    shared_kib: int
    """Shared memory in each multiprocessor."""
    node: int = 8
    """GPUs that a host has, or that NVLink joins within it."""
    rack: int | None = None
    """The most GPUs that NVLink joins, if it reaches beyond a node."""
    gke_labels: tuple[str, ...] = ()
    """What GKE calls a node pool's accelerator."""


class Tpu(NamedTuple):
    compiler_name: str
    """What libtpu calls it."""
    gke_label: str
    axes: int
    """Dimensions of a slice's torus."""
    pod: int
    """Chips in the largest slice."""
    devices: int = 1
    """JAX devices in one chip."""
    gcloud_name: str | None = None
    """How a TPU VM's accelerator type begins, if not with the chip's key."""
    overlap: Literal["async_permute", "async_gather", "fused_gather"] | None = None
    """How XLA is asked to overlap collectives with matmuls. Newer libtpu refuses to fuse them on a v5p, and a
    TPU7x by default leaves them to its SparseCores."""
    vmem_limit_kib: int | None = None
    """Vector memory that one operation may use, for larger tiles than XLA's default allows."""
    large_blocks: bool = False
    """Whether its vector memory, and its wider matrix unit, suit large blocks in splash attention."""


class Chip(NamedTuple):
    """The figures are for one JAX device, which is half of a TPU7x chip."""

    kinds: tuple[str, ...]
    """Each is the whole of a `device_kind`, so that a MIG slice or a smaller namesake is not taken for it."""
    teraflops: int
    """Dense bfloat16."""
    memory_gib: int
    memory_gb: int
    """HBM bandwidth, in GB/s."""
    link_gb: float
    """GB/s that it can send within its slice or node (ICI or NVLink), over all its links."""
    network_gb: float
    """Its share of the GB/s that its host can send to another slice or node."""
    design: Gpu | Tpu

    @property
    def platform(self) -> str:
        return "gpu" if isinstance(self.design, Gpu) else "tpu"

    @property
    def capability(self) -> str | None:
        """An NVIDIA GPU's compute capability."""
        return self.design.capability if isinstance(self.design, Gpu) else None


_V4 = Tpu("v4", "tpu-v4-podslice", 3, 4096, overlap="async_permute")
_V5E = Tpu("v5e", "tpu-v5-lite-podslice", 2, 256, gcloud_name="v5litepod", overlap="fused_gather")
_V5P = Tpu("v5", "tpu-v5p-slice", 3, 6144, overlap="async_gather", vmem_limit_kib=65472)
_V6E = Tpu("v6e", "tpu-v6e-slice", 2, 256, overlap="fused_gather", vmem_limit_kib=98304, large_blocks=True)
_TPU7X = Tpu("tpu7x", "tpu7x", 3, 9216, devices=2, vmem_limit_kib=65536, large_blocks=True)
_A100 = functools.partial(Gpu, "8.0", multiprocessors=108, shared_kib=164)
_H100 = functools.partial(Gpu, "9.0", multiprocessors=132, shared_kib=228)
_H100_SXM = _H100(gke_labels=("nvidia-h100-80gb", "nvidia-h100-mega-80gb"))
_B200 = Gpu("10.0", 148, 228, gke_labels=("nvidia-b200",))
_GB200 = Gpu("10.0", 152, 228, node=4, rack=72, gke_labels=("nvidia-gb200",))

# The sizes of nodes, a network card for each GPU, and the v4's network are assumptions.
CHIPS = {
    "v4": Chip(("TPU v4",), 275, 32, 1200, 270, 6.25, _V4),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), 197, 16, 819, 200, 3.125, _V5E),
    "v5p": Chip(("TPU v5", "TPU v5p"), 459, 95, 2765, 600, 6.25, _V5P),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), 918, 32, 1638, 400, 12.5, _V6E),
    "tpu7x": Chip(("TPU7x",), 1153, 96, 3690, 300, 6.25, _TPU7X),
    "a100": Chip(("NVIDIA A100-SXM4-80GB",), 312, 80, 2039, 300, 25, _A100(gke_labels=("nvidia-a100-80gb",))),
    "a100-40gb": Chip(
        ("NVIDIA A100-SXM4-40GB",), 312, 40, 1555, 300, 25, _A100(gke_labels=("nvidia-tesla-a100",))
    ),
    "a100-pcie": Chip(("NVIDIA A100 80GB PCIe",), 312, 80, 1935, 32, 25, _A100()),
    "a100-pcie-40gb": Chip(("NVIDIA A100-PCIE-40GB",), 312, 40, 1555, 32, 25, _A100()),
    "h100": Chip(("NVIDIA H100 80GB HBM3",), 989, 80, 3350, 450, 50, _H100_SXM),
    "h100-pcie": Chip(("NVIDIA H100 PCIe",), 756, 80, 2000, 64, 50, _H100(multiprocessors=114)),
    "h100-nvl": Chip(("NVIDIA H100 NVL",), 835, 94, 3900, 300, 50, _H100(node=2)),
    "h200": Chip(("NVIDIA H200",), 989, 141, 4800, 450, 50, _H100(gke_labels=("nvidia-h200-141gb",))),
    "gh200": Chip(("NVIDIA GH200 480GB", "NVIDIA GH200 120GB"), 989, 96, 4000, 450, 25, _H100(node=4)),
    "gh200-144gb": Chip(("NVIDIA GH200 144G HBM3e",), 989, 144, 4900, 450, 50, _H100(node=2)),
    "b200": Chip(("NVIDIA B200",), 2250, 180, 8000, 900, 50, _B200),
    "gb200": Chip(("NVIDIA GB200",), 2500, 185, 8000, 900, 50, _GB200),
}
TPUS = {name: chip.design for name, chip in CHIPS.items() if isinstance(chip.design, Tpu)}
GPUS = {name: chip.design for name, chip in CHIPS.items() if isinstance(chip.design, Gpu)}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if device_kind in chip.kinds), None)


def tpu_of(device_kind: str) -> Tpu | None:
    chip = chip_of(device_kind)
    return chip.design if chip and isinstance(chip.design, Tpu) else None


def peak_flops(device_kind: str) -> float | None:
    chip = chip_of(device_kind)
    return chip.teraflops * 1e12 if chip else None


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices that an estimate is for: those at hand, or a target of `llm plan`.

    It has a JAX device's attributes too, and so can stand for one when execution options are chosen.
    """

    name: str
    chip: Chip
    """Its rates only rank layouts, so a known chip's will do for an unknown one."""
    shape: tuple[int, ...]
    """Of one slice: the devices that a fast network joins, which on GPUs are a node or a rack. Where a chip
    is several devices, they are a last axis."""
    devices: int
    usable_bytes: int
    """What a step should need at most, on the device that has least."""
    capacity_bytes: int
    """More than this cannot fit on a device. It is `usable_bytes` where a device reports its limit."""
    platform: str
    device_kind: str
    compute_capability: str | None

    @classmethod
    def of(cls, name: str, chip: Chip, shape: tuple[int, ...], devices: int, usable_bytes: int) -> "Devices":
        """Devices of a known chip that are not at hand."""
        kind = chip.kinds[0]
        return cls(
            name, chip, shape, devices, usable_bytes, usable_bytes, chip.platform, kind, chip.capability
        )

    @property
    def slice_size(self) -> int:
        """Devices in one slice."""
        return math.prod(self.shape)

    @property
    def slices(self) -> int:
        return max(1, self.devices // self.slice_size)
