"""What the Grafana board makes of the metrics. A live test checks that Prometheus knows each of them."""

import json
from pathlib import Path

BOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana.json").read_text())


def test_the_stacked_parts_of_a_request_are_means_over_the_same_requests():
    """An embedder's requests have no decode, so that part's own count would leave them out."""
    (panel,) = (panel for panel in BOARD["panels"] if panel["title"] == "Where the time goes")
    (divisor,) = {target["expr"].partition(" / ")[2] for target in panel["targets"]}
    assert "muntin_request_duration_seconds_count" in divisor
