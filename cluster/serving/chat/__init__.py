"""From a conversation to its prompt, through the model's chat template."""
