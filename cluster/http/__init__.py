"""The HTTP gateway: API keys, routes and protocols. Start at `gateway.py`, then follow a request in `inference.py`."""
