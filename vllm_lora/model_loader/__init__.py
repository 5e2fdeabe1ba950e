"""The base model's files: its config, its tokenizer and its checkpoint."""
