"""GGUF checkpoints: their files, their headers, and the description and tokenizer that their metadata holds."""
