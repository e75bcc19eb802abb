"""The engine core: it takes sequences of token ids, and sends back their new tokens."""
