"""llama.cpp's files. One holds a whole checkpoint: its config, its tokenizer and its weights."""
