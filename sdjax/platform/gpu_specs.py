"""NVIDIA cards: what kernels and programs are sized by, and descriptions of cards that are not there."""

import dataclasses
import os
from collections.abc import Sequence

import jax
from jax.experimental import topologies

_MIB = 2**20


@dataclasses.dataclass(frozen=True)
class GpuArch:
    """What a kernel's grid and tiles depend on, and the sizes of drafts."""

    capability: int  # 90 stands for compute capability 9.0.
    cores: int  # These are streaming multiprocessors.
    shared_bytes: int  # This is the most shared memory that one block may ask for.
    flops_per_byte: float  # Its tensor cores do this much while it reads a byte.

    @classmethod
    def of(cls, device: jax.Device) -> "GpuArch":
        major, minor = device.compute_capability.split(".")
        capability = 10 * int(major) + int(minor)
        balance = _flops_per_byte(device.device_kind, capability)
        return cls(capability, device.core_count, device.shared_memory_per_block_optin, balance)

    @property
    def before_ampere(self) -> bool:
        """Whether the card has no bfloat16 arithmetic, and XLA compiles no Triton kernel for it."""
        return self.capability < 80

    @property
    def multiplies_asynchronously(self) -> bool:
        """Whether its tensor cores read shared memory on their own, as the H100's do. That takes one more buffer."""
        return self.capability // 10 == 9 or self.has_tensor_memory

    @property
    def has_tensor_memory(self) -> bool:
        """Whether its tensor cores keep their operands in a memory of their own, as the B200's do."""
        return self.capability // 10 in (10, 11)

    @property
    def threads_per_core(self) -> int:
        """The most threads that one core holds at a time."""
        if self.capability == 75:
            return 1024
        return 2048 if self.capability in (70, 80, 90, 100, 103) else 1536


@dataclasses.dataclass(frozen=True)
class GpuSpec:
    name: str
    arch: GpuArch
    memory_bytes: int  # The driver keeps some of what the box says.
    bytes_per_second: float
    flops: float  # This is for dense products in 16 bits.
    hertz: float


def _card(
    name: str, sizes: tuple[int, int, int], mib: int, bytes_per_second: float, flops: float, hertz: float
) -> GpuSpec:
    return GpuSpec(name, GpuArch(*sizes, flops / bytes_per_second), mib * _MIB, bytes_per_second, flops, hertz)


# The figures are from NVIDIA's data sheets, but for the memory, which is about what CUDA reports on each card.
GPU_SPECS = {
    "b200": _card("NVIDIA B200", (100, 148, 232_448), 182_000, 8000e9, 2250e12, 1.965e9),
    "h100": _card("NVIDIA H100 80GB HBM3", (90, 132, 232_448), 81_000, 3352e9, 989e12, 1.98e9),
    "a100": _card("NVIDIA A100-SXM4-80GB", (80, 108, 166_912), 81_000, 2039e9, 312e12, 1.41e9),
    "l4": _card("NVIDIA L4", (89, 58, 101_376), 22_500, 300e9, 121e12, 2.04e9),
    "rtx5090": _card("NVIDIA GeForce RTX 5090", (120, 170, 101_376), 32_100, 1792e9, 209e12, 2.41e9),
    "rtx4090": _card("NVIDIA GeForce RTX 4090", (89, 128, 101_376), 24_100, 1008e9, 165e12, 2.52e9),
    "rtx3090": _card("NVIDIA GeForce RTX 3090", (86, 82, 101_376), 24_100, 936e9, 71e12, 1.695e9),
    "t4": _card("Tesla T4", (75, 40, 65_536), 15_000, 320e9, 65e12, 1.59e9),
}


def _flops_per_byte(name: str, capability: int) -> float:
    """Returns a listed card's own figure. Any other is taken to be like the weakest of its generation, or of all."""
    cards = GPU_SPECS.values()
    alike = [card for card in cards if card.name == name] or [one for one in cards if one.arch.capability == capability]
    return min(card.arch.flops_per_byte for card in alike or cards)


def aot_devices(card: GpuSpec, count: int = 1) -> Sequence[jax.Device]:
    """Returns devices that XLA can compile for, though nothing runs on them.

    It needs JAX's CUDA plugin, but no driver.
    """
    arch = card.arch
    # XLA checks a program against its allocator's limit. With no allocator, it takes 80% of this figure for that.
    memory = card.memory_bytes * 5 // 4
    description = f"""
        gpu_device_info {{
          threads_per_block_limit: 1024
          threads_per_warp: 32
          threads_per_core_limit: {arch.threads_per_core}
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {arch.shared_bytes}
          shared_memory_per_core: {arch.shared_bytes + 1024}
          core_count: {arch.cores}
          fpus_per_core: 128
          registers_per_core_limit: 65536
          registers_per_block_limit: 65536
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
          clock_rate_ghz: 1.98
          memory_bandwidth: {int(card.bytes_per_second)}
          device_memory_size: {memory}
          l2_cache_size: 52428800
          cuda_compute_capability {{ major: {arch.capability // 10} minor: {arch.capability % 10} }}
        }}
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 12 }}
        runtime_version {{ major: 13 }}"""
    jax.devices()  # JAX looks for its plugins when it starts.
    try:
        topology = topologies.get_topology_desc("aot", "cuda", target_config=description, topology=f"1x1x{count}")
    except (NotImplementedError, RuntimeError) as error:
        raise ValueError(f"compiling for a card needs `pip install 'sdjax[cuda]'` ({error})") from error
    return topology.devices


def start_without_gpu() -> None:
    """Keeps JAX off any GPU that is there, and lets its CUDA plugin load if none is. JAX must not have started."""
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    jax.config.update("jax_platforms", "cpu")
