"""One client's stored responses, and the parts of a request that refer to them."""

import dataclasses
import reprlib
from collections.abc import Callable

from sdjax.serve.api.responses.request import InputItem, ResponsesBody
from sdjax.serve.encoding import Json, encode
from sdjax.serve.errors import Refusal
from sdjax.serve.store import Store


@dataclasses.dataclass(frozen=True)
class StoredResponses:
    """The store as one API key sees it. A response's entry has all of its input, so it outlasts those before it."""

    store: Store
    key: str

    def keeper(self, body: ResponsesBody) -> Callable[[Json], None]:
        """Returns the function that stores the body's response, and each item of its output.

        The event loop calls that, so the history, which may be long, is encoded now.
        """
        history = b",".join(encode(item.model_dump(exclude_unset=True)) for item in body.items())

        def keep(response: Json) -> None:
            for item in response["output"]:
                self.store.put(self.key, item["id"], encode({"object": "item", "item": item}))
            entry = b'{"object":"response","input":[%s],"response":%s}' % (history, encode(response))
            self.store.put(self.key, response["id"], entry)  # It comes last, so that its items cannot push it out.

        return keep

    def has(self, response_id: str) -> bool:
        """Returns whether anything is stored under this id."""
        return self.store.has(self.key, response_id)

    def response(self, response_id: str) -> Json:
        """Returns a response as it was sent."""
        return self._entry("response", response_id, None)["response"]

    def delete(self, response_id: str) -> None:
        """Forgets a response and its items."""
        for item in self.response(response_id)["output"]:
            self.store.delete(self.key, item["id"])
        self.store.delete(self.key, response_id)

    def completed(self, body: ResponsesBody, max_bytes: int) -> ResponsesBody:
        """Returns the body with the items that it refers to in its input. References may add `max_bytes` in all."""
        items = []
        if body.previous_response_id is not None:
            previous = self._entry("response", body.previous_response_id, "previous_response_id")
            if previous["response"]["status"] == "queued":
                raise Refusal(400, "the previous response has not finished yet", "previous_response_id")
            items = [InputItem.model_validate(item) for item in [*previous["input"], *previous["response"]["output"]]]
        added_bytes = 0
        for item in body.items():
            if item.type == "item_reference" or item.model_fields_set == {"id"}:
                stored = self._entry("item", item.id, "input")["item"]
                added_bytes += len(encode(stored))
                if added_bytes > max_bytes:
                    raise Refusal(413, f"the items that the input refers to are longer than {max_bytes} bytes", "input")
                item = InputItem.model_validate(stored)
            items.append(item)
        return body.model_copy(update={"input": items})

    def _entry(self, kind: str, entry_id: str, field: str | None) -> Json:
        entry = self.store.get(self.key, entry_id)
        if entry is None or entry["object"] != kind:
            message = f"the {kind} {reprlib.repr(entry_id)} is not stored; a server keeps only its recent ones"
            raise Refusal(404, message, field)
        return entry
