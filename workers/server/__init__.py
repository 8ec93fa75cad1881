"""The Ray actor that hosts one rank, and the thread and outbox through which it serves an engine."""
