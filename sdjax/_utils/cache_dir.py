"""Where compiled programs are kept between runs."""

import os
from pathlib import Path


def cache_dir(name: str) -> Path:
    """Returns a folder of sdjax's cache, which it makes if need be.

    Raises OSError unless only this user can write to it, since what lies in it is loaded as code.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sdjax"
    path = Path(os.environ.get("SDJAX_CACHE_DIR") or default) / name
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"other users can write to {path}; set SDJAX_CACHE_DIR to a private folder")
    return path
