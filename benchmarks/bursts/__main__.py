import argparse
from concurrent.futures import ProcessPoolExecutor

from benchmarks.bursts.run import Outcome, Scenario, simulate
from tests.support import virtual_time

POLICIES = ("elastic", "fixed", "foresight")
MEASURES = ("recomputed_tokens", "waiting_seconds", "first_token_seconds")


def _run(scenario: Scenario) -> dict[str, Outcome]:
    return {policy: virtual_time.run(simulate(scenario, policy)) for policy in POLICIES}


def _report(label: str, runs: list[dict[str, Outcome]]) -> None:
    requests, resizes = (sum(getattr(run["elastic"], name) for run in runs) for name in ("requests", "resizes"))
    print(f"{label}: {requests:,} requests, {resizes:,} resizes")
    for measure in MEASURES:
        elastic, fixed, foresight = (sum(getattr(run[policy], measure) for run in runs) for policy in POLICIES)
        ratios = f"{elastic / fixed:.2f} of fixed shares' {fixed:,.0f}, {elastic / foresight:.2f} of foresight's"
        print(f"  {measure} {elastic:,.0f}: {ratios} {foresight:,.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulate 50 models on 16 devices under bursty demand.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103, 104])
    parser.add_argument("--load", type=float, default=1.0, help="multiplies the users of a burst")
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        runs = list(pool.map(_run, [Scenario(seed, load=options.load) for seed in options.seeds]))
    for seed, run in zip(options.seeds, runs, strict=True):
        _report(f"seed {seed}", [run])
    _report("all seeds", runs)


if __name__ == "__main__":
    main()
