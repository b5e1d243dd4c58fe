"""The one table of accelerators, with the makers' figures for each."""

from typing import NamedTuple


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


class Tpu(NamedTuple):
    compiler_name: str
    """What libtpu calls it."""
    gke_label: str
    axes: int
    """Of a slice."""
    pod: int
    """Chips in the largest slice."""
    devices: int = 1
    """That JAX sees in one chip."""


class Chip(NamedTuple):
    """The figures are for one JAX device, which is half of a TPU7x chip."""

    kinds: tuple[str, ...]
    """Each is the whole of a `device_kind`, so that a MIG slice or a smaller namesake is not taken for it."""
    teraflops: int
    """Dense bfloat16."""
    memory_gib: int
    memory_gb: int
    """GB/s to and from its memory."""
    link_gb: float
    """GB/s that it can send within its slice or node, over all its links."""
    network_gb: float
    """Its share of the GB/s that its host can send to another slice or node."""
    design: Gpu | Tpu

    @property
    def capability(self) -> str | None:
        """An NVIDIA GPU's compute capability."""
        return self.design.capability if isinstance(self.design, Gpu) else None


_A100, _H100 = Gpu("8.0", 108, 164), Gpu("9.0", 132, 228)
# The sizes of nodes, a network card for each GPU, and the v4's network are assumptions.
CHIPS = {
    "v4": Chip(("TPU v4",), 275, 32, 1200, 270, 6.25, Tpu("v4", "tpu-v4-podslice", 3, 4096)),
    "v5e": Chip(
        ("TPU v5 lite", "TPU v5e"), 197, 16, 819, 200, 3.125, Tpu("v5e", "tpu-v5-lite-podslice", 2, 256)
    ),
    "v5p": Chip(("TPU v5", "TPU v5p"), 459, 95, 2765, 600, 6.25, Tpu("v5", "tpu-v5p-slice", 3, 6144)),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), 918, 32, 1638, 400, 12.5, Tpu("v6e", "tpu-v6e-slice", 2, 256)),
    "tpu7x": Chip(("TPU7x",), 1153, 96, 3690, 300, 6.25, Tpu("tpu7x", "tpu7x", 3, 9216, devices=2)),
    "a100": Chip(("NVIDIA A100-SXM4-80GB",), 312, 80, 2039, 300, 25, _A100),
    "a100-40gb": Chip(("NVIDIA A100-SXM4-40GB",), 312, 40, 1555, 300, 25, _A100),
    "a100-pcie": Chip(("NVIDIA A100 80GB PCIe",), 312, 80, 1935, 32, 25, _A100),
    "a100-pcie-40gb": Chip(("NVIDIA A100-PCIE-40GB",), 312, 40, 1555, 32, 25, _A100),
    "h100": Chip(("NVIDIA H100 80GB HBM3",), 989, 80, 3350, 450, 50, _H100),
    "h100-pcie": Chip(("NVIDIA H100 PCIe",), 756, 80, 2000, 64, 50, _H100._replace(multiprocessors=114)),
    "h100-nvl": Chip(("NVIDIA H100 NVL",), 835, 94, 3900, 300, 50, _H100._replace(node=2)),
    "h200": Chip(("NVIDIA H200",), 989, 141, 4800, 450, 50, _H100),
    "gh200": Chip(
        ("NVIDIA GH200 480GB", "NVIDIA GH200 120GB"), 989, 96, 4000, 450, 25, _H100._replace(node=4)
    ),
    "gh200-144gb": Chip(("NVIDIA GH200 144G HBM3e",), 989, 144, 4900, 450, 50, _H100._replace(node=2)),
    "b200": Chip(("NVIDIA B200",), 2250, 180, 8000, 900, 50, Gpu("10.0", 148, 228)),
    "gb200": Chip(("NVIDIA GB200",), 2500, 185, 8000, 900, 50, Gpu("10.0", 152, 228, node=4, rack=72)),
}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if device_kind in chip.kinds), None)


def peak_flops(device_kind: str) -> float | None:
    chip = chip_of(device_kind)
    return chip.teraflops * 1e12 if chip else None
