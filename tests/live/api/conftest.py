import anthropic
import openai
import pytest
import yaml

from tests.support.agent import AGENT, write_agent
from tests.support.models import GPT_NEO
from tests.support.ray_cluster import ROOT, free_port
from tests.support.reciter import RECITER, write_reciter


@pytest.fixture(scope="session")
def allowed_origin():
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture(scope="session")
def args(allowed_origin, tmp_path_factory):
    """One deployment for this whole folder: the shipped configuration, and three more models that load on first use."""
    args = yaml.safe_load((ROOT / "deploy/serve.yaml").read_text())["applications"][0]["args"]
    args["models"].append({"name": RECITER, "model": str(write_reciter(tmp_path_factory.mktemp(RECITER)))})
    args["models"].append({"name": "exact", "model": GPT_NEO, "dtype": "float32"})
    args["models"].append({"name": AGENT, "model": str(write_agent(tmp_path_factory.mktemp(AGENT)))})
    args["allowed_origins"] = [allowed_origin]
    return args


@pytest.fixture(scope="session")
def states_at_start(ray, args):
    """The state of each model when it has just been deployed, before any test has used it."""
    return ray.deploy(args, "run").states()


@pytest.fixture(autouse=True)
def deployed(ray, args, states_at_start):
    """Bring the deployment back if a test from another folder has replaced it."""
    ray.deploy(args, "run")


@pytest.fixture(scope="session")
def client(ray):
    return ray.client


@pytest.fixture(scope="session")
def sdk(client):
    with openai.OpenAI(
        base_url=f"{client.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    ) as sdk:
        yield sdk


@pytest.fixture(scope="session")
def claude(client):
    with anthropic.Anthropic(
        base_url=client.url, api_key="none", max_retries=0, _strict_response_validation=True
    ) as sdk:
        yield sdk
