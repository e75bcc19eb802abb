"""Between text and tokens: prompts, chat templates, detokenizing and grammars. Nothing here uses JAX."""
