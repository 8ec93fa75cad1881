"""Real Ray nodes on loopback, started and ended as an operator's processes."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path

import httpx
import psutil
import yaml

from cluster import local_ray
from tests.support.client import Client, wait_for

ROOT = Path(__file__).parents[2]
STORE_BYTES = 200_000_000
TOKEN = "0123456789abcdef" * 4


def program(name):
    return str(Path(sys.executable).with_name(name))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def serve_config(args, port, proxy_location="Disabled"):
    application = {"name": "muntin", "import_path": "cluster.app:build", "args": args}
    return {
        "http_options": {"host": "127.0.0.1", "port": port},
        "proxy_location": proxy_location,
        "applications": [application],
    }


def family_of(process):
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def is_running(pid):
    """Say whether any thread of a process is left. It shows as a zombie as soon as its main thread has exited."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def kill_family(process):
    members = family_of(process)
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    wait_for(lambda: not any(is_running(member.pid) for member in members))


class RayCluster:
    """A head node, any nodes that were added to it, and the one application that it serves."""

    def __init__(self, folder, env, proxy_location):
        self._proxy_location = proxy_location
        self.folder = folder
        self.nodes = []
        self._deployed = None  # the `args` that are known to be running
        self.port, self._gcs_port, self._dashboard_port = free_port(), free_port(), free_port()
        self.address = f"127.0.0.1:{self._gcs_port}"
        self.client = Client(self.port)
        path = f"{ROOT}:{ROOT / 'tests/support/faults'}"
        self.env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN, "PYTHONPATH": path}
        self.env |= local_ray.THRIFTY | {"RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.2"} | env  # Tests deploy often.
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # each of its hundreds of processes would compile the project
        self.faults = folder / "faults"
        self.faults.mkdir()
        self._gate = folder / "gate"
        self.env |= {"TEST_FAULTS": str(self.faults), "TEST_GATE": str(self._gate)}
        self.env |= local_ray.environment(folder, self.env)
        self._dashboard = httpx.Client(
            base_url=f"http://127.0.0.1:{self._dashboard_port}",
            headers={"authorization": f"Bearer {TOKEN}"},
            timeout=60,
        )

    def start_head(self, *more_flags):
        ports = {"port": self._gcs_port, "dashboard-port": self._dashboard_port, "ray-client-server-port": free_port()}
        options = ports | {"dashboard-agent-listen-port": 0, "min-worker-port": 0, "max-worker-port": 0}
        options |= {"temp-dir": self.folder / "ray", "num-cpus": 2, "num-gpus": 0, "object-store-memory": STORE_BYTES}
        options |= {"include-log-monitor": False}  # it polls every log file; they are still written
        flags = [*(f"--{name}={value}" for name, value in options.items()), *more_flags]
        return self._start_node(program("ray"), "start", "--head", "--block", "--disable-usage-stats", *flags)

    def add_node(self, cpus, gpus=0):
        """Add a node as Ray's own tests do: `ray start` joins only from an address that other machines can reach."""
        script = f"""
import signal
from ray._private import node, parameter
keys = dict(num_cpus={cpus}, num_gpus={gpus}, object_store_memory={STORE_BYTES}, dashboard_agent_listen_port=0)
keys |= dict(include_log_monitor=False)
started = node.Node(parameter.RayParams(gcs_address={self.address!r}, node_ip_address="127.0.0.1", **keys), head=False)
print("Ray runtime started")
signal.pause()
"""
        return self._start_node(program("python"), "-c", script)

    def submit(self, args, command=None, **application_keys):
        """Send `args` through `serve run` or `serve deploy`; by default, as the request that the second makes."""
        self._deployed = None
        file, config = self.folder / "serve.yaml", serve_config(args, self.port, self._proxy_location)
        config["applications"][0] |= application_keys
        file.write_text(yaml.safe_dump(config))
        if command == "run":
            self.run("serve", "run", "--non-blocking", f"--address={self.address}", file)
        elif command == "deploy":
            self.run("serve", "deploy", f"--address={self._dashboard.base_url}", file)
        else:
            self._dashboard.put("/api/serve/applications/", json=config).raise_for_status()

    def deploy(self, args, command=None, healthy=True):
        """Make the cluster serve `args`, and return its client.

        This costs nothing if it already does. So every test asks for its own deployment, and neighbours share it.
        """
        if args != self._deployed:
            self.submit(args, command)
            status = self.settled_application(args)
            assert status["status"] == "RUNNING", status["message"]
            self._deployed = deepcopy(args)
        if healthy:
            wait_for(self.client.is_healthy)
        return self.client

    def deploy_afresh(self, args, command=None):
        """Deploy `args` with models that no test has loaded, used or rebuilt."""
        if args == self._deployed:  # the controller forgets a model once it is left out
            self.deploy(args | {"models": [{"name": "placeholder", "model": args["models"][0]["model"]}]})
            wait_for(lambda: list(self.client.states()) == ["placeholder"])
        return self.deploy(args, command)

    @contextmanager
    def holding_streams(self):
        """Hold every reply after its eighth token until the block ends. `faults/sitecustomize.py` has the gate."""
        self._gate.touch()
        try:
            yield
        finally:
            self._gate.unlink()

    def settled_application(self, args):
        def settled():
            app = self._application()
            if app and app["deployed_app_config"]["args"] == args and app["status"] in ("RUNNING", "DEPLOY_FAILED"):
                return app

        return wait_for(settled, pause=0.25)

    def _application(self):
        return self._dashboard.get("/api/serve/applications/").json()["applications"].get("muntin")

    def delete_application(self):
        self._deployed = None
        config = serve_config({}, self.port, self._proxy_location) | {"applications": []}
        self._dashboard.put("/api/serve/applications/", json=config)

    def actors(self):
        reply = self._dashboard.get("/api/v0/actors", params={"limit": 10_000}).json()
        return [actor for actor in reply["data"]["result"]["result"] if actor["state"] != "DEAD"]

    def replica_pids(self, deployment):
        """Return the processes of the Serve deployment whose name begins with `deployment`."""
        alive = (actor for actor in self.actors() if actor["state"] == "ALIVE")
        return [actor["pid"] for actor in alive if actor["class_name"].startswith(f"ServeReplica:muntin:{deployment}")]

    def listening_gateways(self):
        """Return the processes of the gateways that have started. `replica_pids` also has those that are starting."""
        replicas = self._application()["deployments"]["gateway"]["replicas"]
        return {each["pid"] for each in replicas if each["state"] == "RUNNING"}

    def running_tasks(self):
        running = {"filter_keys": "state", "filter_predicates": "=", "filter_values": "RUNNING", "limit": 10_000}
        reply = self._dashboard.get("/api/v0/tasks", params=running).json()
        return {task["name"]: task for task in reply["data"]["result"]["result"]}

    def exit_type(self, pid):
        """Return how Ray says that a worker ended, or None until it knows."""
        query = {"filter_keys": "pid", "filter_predicates": "=", "filter_values": pid, "detail": True}
        workers = self._dashboard.get("/api/v0/workers", params=query).json()["data"]["result"]["result"]
        worker = max(workers, key=lambda worker: worker["start_time_ms"])  # process ids are reused
        return None if worker["is_alive"] else worker["exit_type"]

    def claims(self):
        reply = self._dashboard.get("/api/v0/placement_groups", params={"limit": 10_000}).json()
        return [group for group in reply["data"]["result"]["result"] if group["state"] != "REMOVED"]

    def run(self, name, *arguments):
        done = subprocess.run(
            [program(name), *arguments], env=self.env, cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def job(self, script):
        """Run a script as another Ray job, and return the last line that it prints."""
        start = f"import ray; ray.init(address={self.address!r}, log_to_driver=False)\n"
        return self.run("python", "-c", start + script).splitlines()[-1]

    def _start_node(self, *command):
        log = self.folder / f"node-{time.monotonic_ns()}.log"
        with log.open("w") as output:
            node = subprocess.Popen(command, env=self.env | {"PYTHONUNBUFFERED": "1"}, stdout=output, stderr=output)
        self.nodes.append(node)
        wait_for(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node


@contextmanager
def ray_cluster(proxy_location="Disabled", start=RayCluster.start_head, **env):
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="mt", dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = RayCluster(Path(folder), env, proxy_location)
        try:
            start(cluster)
            yield cluster
        finally:
            for node in reversed(cluster.nodes):
                kill_family(node)
