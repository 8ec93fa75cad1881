"""The Helm chart, rendered by Helm."""

import json
import shutil
import subprocess
from base64 import b64decode

import pytest
import yaml

from tests.support.ray_cluster import ROOT

CHART = ROOT / "helm/muntin"

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH; `. .ci/tools` installs it")


def helm(*arguments, values):
    """`values` are a dict, or a file's bytes."""
    file = values if isinstance(values, bytes) else json.dumps(values).encode()
    done = subprocess.run(["helm", *arguments, CHART, "--values=-"], input=file, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


class Release:
    def __init__(self, values):
        status, self.text, errors = helm("template", "demo", values=values)
        assert status == 0, errors
        self.objects = [document for document in yaml.safe_load_all(self.text) if document]
        self.spec = self.one("RayService")["spec"]
        self.serve = yaml.safe_load(self.spec["serveConfigV2"])
        self.args = self.serve["applications"][0]["args"]
        self.cluster = self.spec["rayClusterConfig"]
        self.workers = {group["groupName"]: group for group in self.cluster["workerGroupSpecs"]}
        self.head = self.cluster["headGroupSpec"]
        self.groups = [self.head, *self.workers.values()]

    def all(self, kind):
        return [document for document in self.objects if document["kind"] == kind]

    def one(self, kind):
        (document,) = self.all(kind)
        return document

    def keys_file(self):
        (data,) = (secret["data"] for secret in self.all("Secret") if "keys.yaml" in secret["data"])
        return b64decode(data["keys.yaml"])

    def secrets(self):
        return {key: b64decode(value).decode() for key, value in self.one("Secret")["data"].items()}


def with_keys(*keys, **values):
    return {"keysFile": {"enabled": True, "keys": keys} | values}
