"""A release of the chart, with the pods that KubeRay would start and the calls that it would make to them."""

import subprocess
from base64 import b64decode
from contextlib import suppress
from itertools import count

import httpx

from tests.deploy.pods import kuberay
from tests.deploy.pods.kubelet import Pod
from tests.deploy.pods.network import NODE_ADDRESS
from tests.support.client import Client, wait_for
from tests.support.ray_cluster import TOKEN

REDIS_PASSWORD = "redis-password"
FAULT_TOLERANCE = {"enabled": True, "redisAddress": "redis:6379", "passwordSecret": "redis"}
START_SECONDS = 900


class Installation:
    def __init__(self, release, image, network, folder):
        self.pods = []  # including those that were lost
        self.workers = []
        self._release = release
        self._image = image
        self._network = network
        self._folder = folder
        self._numbers = count()
        self._secrets = {kuberay.CLUSTER: {"auth_token": TOKEN}, "redis": {"password": REDIS_PASSWORD}}
        for secret in release.all("Secret"):
            data = {key: b64decode(value).decode() for key, value in secret["data"].items()}
            self._secrets[secret["metadata"]["name"]] = data
        network.publish("redis", NODE_ADDRESS)
        options = ["--bind", NODE_ADDRESS, "--requirepass", REDIS_PASSWORD, "--save", "", "--logfile", "redis.log"]
        self._redis = subprocess.Popen(["redis-server", *options], cwd=folder)

    def install(self):
        self.start_head()
        for _ in range(self._release.workers["cpu"]["replicas"]):
            self.start_worker()
        self.wait_until_running()

    def uninstall(self):
        for pod in self.pods:
            pod.delete()
        self._redis.terminate()
        self._redis.wait()

    def start_head(self):
        name = f"head-{next(self._numbers)}"
        self.head = self._pod(name, kuberay.head_pod(self._release.cluster, name)).start()
        self._network.publish(kuberay.HEAD_HOST, self.head.address)

    def start_worker(self):
        name = f"worker-{next(self._numbers)}"
        spec = kuberay.worker_pod(self._release.cluster, self._release.workers["cpu"], name)
        self.workers.append(self._pod(name, spec).start())

    def lose(self, pod):
        pod.delete()
        self.workers = [worker for worker in self.workers if worker is not pod]

    def wait_until_running(self):
        """Submit the Serve config to a ready head that has no application, as KubeRay does, and wait for it."""

        def is_running():
            assert not self.faults()
            with suppress(httpx.HTTPError):
                if self.head.is_ready:
                    applications = self.ask_ray("GET", "/api/serve/applications/").json()["applications"]
                    if not applications:
                        self.ask_ray("PUT", "/api/serve/applications/", json=self._release.serve)
                    status = applications.get("muntin", {}).get("status")
                    assert status != "DEPLOY_FAILED", applications["muntin"]["message"]
                    return status == "RUNNING" and self.endpoints()

        wait_for(is_running, seconds=START_SECONDS, pause=2)

    def ask_ray(self, method, path, **options):
        url = f"http://{self.head.address}:8265{path}"
        headers = {"authorization": f"Bearer {TOKEN}"}
        return httpx.request(method, url, headers=headers, timeout=30, trust_env=False, **options).raise_for_status()

    def endpoints(self):
        """The pods behind the Service that clients call."""
        pods = self.workers if self._release.args.get("gateways", 1) > 1 else [self.head]
        return [pod for pod in pods if pod.is_ready]

    def client(self, key, pod=None):
        pod = pod or wait_for(self.endpoints)[0]
        return Client(8000, host=pod.address, authorization=f"Bearer {key}")

    def helm_test(self):
        """Run the chart's test pod, and return its exit code and its log."""
        spec = self._release.one("Pod")["spec"]
        (container,) = spec["containers"]
        service = next(httpx.URL(entry["value"]).host for entry in container["env"] if entry["name"] == "MUNTIN_URL")
        self._network.publish(service, wait_for(self.endpoints)[-1].address)
        pod = self._pod(f"test-{next(self._numbers)}", spec)
        return pod.run_to_end(container), pod.log(container["name"])

    def faults(self):
        """What would have made a kubelet restart a container."""
        return {pod.name: pod.faults for pod in self.pods if pod.faults}

    def _pod(self, name, spec):
        pod = Pod(name, spec, image=self._image, network=self._network, secrets=self._secrets, folder=self._folder)
        self.pods.append(pod)
        return pod
