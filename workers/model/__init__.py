"""What a model is, without torch: its description, its files, and how tensor parallelism divides it."""
