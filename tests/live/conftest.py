import pytest

from tests.support.ray_cluster import ray_cluster


@pytest.fixture(scope="session")
def ray():
    """One Ray for most tests. It serves one application at a time, so each test first asks for its own."""
    notice_lost_nodes_soon = {"RAY_health_check_period_ms": "1000", "RAY_health_check_initial_delay_ms": "1000"}
    with ray_cluster(**notice_lost_nodes_soon) as cluster:
        yield cluster
