"""Turns a conversation into its prompt through the model's chat template. Start at `template.py`."""
