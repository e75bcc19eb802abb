"""The processes that tests start have no torch, as users have none. transformers would take seconds to import it."""

import sys

sys.modules["torch"] = None
