"""The models that clients can name, and the adapters that they load while the server runs."""

import itertools
import os
import reprlib
import threading
import time
from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from sdjax.frontend.adapters import Adapters, Lora
from sdjax.lora.request import LoRARequest
from sdjax.serve.encoding import Json
from sdjax.serve.errors import Refusal
from sdjax.serve.protocol import Body

Models = Mapping[str, Lora | None]  # The base and each adapter, by the name that clients use.

MAX_ADAPTERS = 256  # Each stays in host memory until it is unloaded.


class _UnloadBody(Body):
    HINTS = ("lora_int_id",)

    lora_name: str = Field(min_length=1, max_length=1024)


class _LoadBody(_UnloadBody):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False
    is_3d_lora_weight: Literal[False] = False  # Only an adapter of experts has such weights.


class ServedModels:
    """Each API key's table of models. All begin with the same, and a key changes only its own.

    A table is replaced and never changed, so a request can go on with the one that it has found. Any thread may call
    the methods.
    """

    def __init__(self, at_start: Models, adapters: Adapters, max_model_len: int) -> None:
        self._at_start = at_start
        self._adapters = adapters
        self._max_model_len = max_model_len
        self._created = int(time.time())
        self._by_key: dict[str, Models] = {}
        self._adapter_ids = itertools.count(len(at_start))
        self._changing = threading.Lock()

    def of(self, key: str) -> Models:
        """Returns the models that this key can name now."""
        return self._by_key.get(key, self._at_start)

    def cards(self, key: str) -> dict[str, Json]:
        """Returns the description of each of the key's models, by its name."""
        base = next(iter(self._at_start))
        common = {"object": "model", "created": self._created, "owned_by": "sdjax"}
        common["max_model_len"] = self._max_model_len
        cards = {}
        for name, lora in self.of(key).items():
            lineage = {"root": _origin(lora.request), "parent": base} if lora else {"root": base, "parent": None}
            cards[name] = {"id": name} | common | lineage
        return cards

    def load(self, key: str, raw: bytes) -> str:
        """Reads the adapter that a request's body names, and adds it to the key's models. Returns the reply."""
        body = _LoadBody.read(raw, self.of(key))
        self._check_place_for(body, self.of(key))
        if os.path.isabs(body.lora_path) and not os.path.exists(body.lora_path):
            raise Refusal(404, f"there is no folder {body.lora_path!r}", "lora_path")
        lora = self._adapters.read(LoRARequest(body.lora_name, next(self._adapter_ids), body.lora_path))
        with self._changing:
            self._check_place_for(body, self.of(key))  # Another request may have taken it meanwhile.
            self._by_key[key] = {**self.of(key), body.lora_name: lora}
        return f"The adapter {body.lora_name!a} was loaded successfully."

    def unload(self, key: str, raw: bytes) -> str:
        """Removes the adapter that a request's body names from the key's models. Returns the reply."""
        name = _UnloadBody.read(raw, self.of(key)).lora_name
        with self._changing:
            models = dict(self.of(key))
            if models.pop(name, None) is None:
                raise Refusal(404, f"no adapter has the name {reprlib.repr(name)}", "lora_name")
            self._by_key[key] = models
        return f"The adapter {name!a} was unloaded successfully."

    @staticmethod
    def _check_place_for(body: _LoadBody, models: Models) -> None:
        """Raises unless the adapter can join these models under its name."""
        name = reprlib.repr(body.lora_name)
        if body.lora_name not in models:
            if sum(lora is not None for lora in models.values()) >= MAX_ADAPTERS:
                raise Refusal(400, f"{MAX_ADAPTERS} adapters are loaded, which is the limit; unload one first")
        elif models[body.lora_name] is None:
            raise Refusal(400, f"{name} is a name of the base model; choose another", "lora_name")
        elif not body.load_inplace:
            raise Refusal(400, f"the adapter {name} has already been loaded; load_inplace replaces it", "lora_name")


def _origin(request: LoRARequest) -> str:
    """Returns an adapter's folder or hub id. One that was given as arrays has only its name."""
    return request.lora_name if isinstance(request.lora_path, Mapping) else os.fspath(request.path)
