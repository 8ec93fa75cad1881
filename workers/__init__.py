"""The inference engine, and the Ray actor that hosts it.

The modules at this level are the contracts that other packages import. `docs/architecture.md` maps the folders.
"""
