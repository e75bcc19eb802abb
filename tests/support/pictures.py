"""Images in the forms that users send, and a web server of our own that has one."""

import base64
import contextlib
import http.server
import io
import struct
import threading
import types
import zlib

import numpy as np
from PIL import Image

from sdjax import LLM
from tests.support.fake_core import fake_cores
from tests.support.vision import tiny_vision


def noise(seed, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(picture, form="PNG", **options):
    file = io.BytesIO()
    picture.save(file, form, **options)
    return file.getvalue()


PNG = saved(noise(0, 20, 12))


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def png_header(width, height):
    """A file that claims this size, and has the pixels of a small one."""
    chunk = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[33:]


@contextlib.contextmanager
def hosting():
    """A server on loopback. `paths` has what it was asked for, and /held answers once `release` is set."""
    state = types.SimpleNamespace(paths=[], release=threading.Event())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.paths.append(self.path)
            path, _, target = self.path.partition("?")
            if path == "/held":
                state.release.wait()
            if path == "/hang-up":
                return
            with contextlib.suppress(OSError):
                self.send_response({"/redirect": 302, "/loop": 302, "/absent": 404}.get(path, 200))
                self.send_header("Location", target or path)
                self.end_headers()
                while path in ("/endless", "/trickle") and not state.release.wait(0.02):
                    self.wfile.write(bytes(1000 if path == "/endless" else 1))
                self.wfile.write(PNG)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        state.host = f"127.0.0.1:{server.server_port}"
        state.url = f"http://{state.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield state
        finally:
            state.release.set()
            server.shutdown()


def seeing_llm(family="qwen3_5", **options):
    """An `LLM` with a real processor and no model, and the list of the sequences that its core is given."""
    sequences = []

    def script(sequence):
        sequences.append(sequence)
        return [*[100] * 3, *sequence.eos_ids]

    with fake_cores(script=script, takes_images=True):
        return LLM(tiny_vision(family), **options), sequences


def digests(sequence):
    return [placed.image.digest for placed in sequence.images]
