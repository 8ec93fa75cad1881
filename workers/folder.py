"""The public home of `describe`, which reads a model's folder."""

from workers.model.folder import describe

__all__ = ["describe"]
