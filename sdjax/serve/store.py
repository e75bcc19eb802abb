"""Recent responses and their items, which later requests to /v1/responses refer to by id."""

import json
import threading

from cachetools import LRUCache

from sdjax.serve.encoding import Json


class Store:
    """Keeps JSON in memory, apart for each API key. A key has `max_bytes`, and loses what it has used least lately.

    Any thread may call it.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._by_key: dict[str, LRUCache[str, bytes]] = {}
        self._lock = threading.Lock()

    def put(self, key: str, entry_id: str, encoded: bytes) -> None:
        """Keeps an entry's JSON, unless it alone is larger than the store. An earlier one of that id goes anyway."""
        with self._lock:
            self._entries(key).pop(entry_id, None)
            if len(encoded) <= self._max_bytes:
                self._entries(key)[entry_id] = encoded

    def has(self, key: str, entry_id: str) -> bool:
        """Returns whether this key has an entry of that id."""
        with self._lock:
            return entry_id in self._entries(key)

    def get(self, key: str, entry_id: str) -> Json | None:
        """Returns the entry, or None if this key has none of that id."""
        with self._lock:
            encoded = self._entries(key).get(entry_id)
        return None if encoded is None else json.loads(encoded)

    def delete(self, key: str, entry_id: str) -> None:
        """Forgets the entry, if this key has it."""
        with self._lock:
            self._entries(key).pop(entry_id, None)

    def _entries(self, key: str) -> LRUCache[str, bytes]:
        return self._by_key.setdefault(key, LRUCache(self._max_bytes, len))
