"""Streaming calls between two of Muntin's processes, many at a time over one TCP connection.

The request path uses these instead of Ray calls, each of which costs over a millisecond of CPU. Ray still starts the
processes, and carries the `Endpoint` by which a caller finds and trusts the other side.
"""
