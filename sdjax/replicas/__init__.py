"""Data parallelism: several cores, each in a process of its own, behind one front end."""

from collections.abc import Callable

from sdjax.config import Options
from sdjax.core.messages import Core, LocalCore
from sdjax.replicas.actors import start_actors
from sdjax.replicas.processes import start_processes
from sdjax.replicas.router import Router


def start_replicas(options: Options, build: Callable[[], LocalCore]) -> Core:
    """Each replica's process calls `build`."""
    start = start_actors if options.data_parallel_backend == "ray" else start_processes
    return Router(start(options.data_parallel_size, options.tensor_parallel_size), build, options.block_size)
