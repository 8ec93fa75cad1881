"""Muntin on Ray Serve: configuration, HTTP, the model deployments, the controller and the node agents."""

__version__ = "0.1.0"  # not from the package's metadata, which a node lacks if Ray has brought it the source
