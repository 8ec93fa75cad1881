"""The controller, which decides which group runs where and coordinates rebuilds.

Decisions are pure functions of the `fleet`: `planner` picks the next action, with `ledger`, `placement` and
`memory_planner` beneath it. `controller`, `reconciler` and `nodes` carry the actions out on Ray.
"""
