"""The controller, which decides which group runs where and coordinates rebuilds.

Decisions are functions of the `fleet`: `planner` picks the next actions, with `ledger`, `placement` and
`memory_planner` beneath it. `controller`, `reconciler` and `nodes` carry the actions out, and reach Ray only through
`runtime`. Calls that wait for a model do so in `waiters`.
"""
