"""The device that JAX computes on."""

import jax


def default_device() -> jax.Device:
    """Returns the device that `jax.default_device` has chosen, or else the first."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined, unused-ignore]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def is_nvidia(device: jax.Device) -> bool:
    """Returns whether CUDA drives the device. JAX calls the platform of an AMD GPU "gpu" too."""
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
