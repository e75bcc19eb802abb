"""Tool calls and reasoning: how models write them, how they are parsed, and the grammars that enforce them."""
