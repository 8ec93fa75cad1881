"""Makes cache memory and replicas follow demand. `docs/elastic.md` describes the rules.

`history` keeps each model's demand, `sizes` says which sizes its cache may have, and `curve` values them. From those,
`policy` decides on a move, with donors from the `market`, and `scaling` decides on replicas. All of these are pure.
`rooms` reads the ledger for them, `mover` carries a move out, and `keeper` runs the loop.
"""
