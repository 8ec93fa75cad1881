"""The chart as Helm renders it, and the example configs. No cluster is involved."""

import json
import re
import shlex
import tomllib
from hashlib import sha256
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from cluster import serve_file
from cluster.config import AdapterConfig, ClusterConfig, ConfigError, ModelConfig, parse
from cluster.hisparse_config import HiSparseConfig
from cluster.keys_file import NamedKey, parse_keys
from cluster.speculative_config import SpeculativeConfig
from tests.support.chart import CHART, Release, helm, needs_helm, with_keys
from tests.support.ray_cluster import ROOT
from workers.model.lora import MAX_ADAPTERS

SCHEMA = json.loads((CHART / "values.schema.json").read_text())

GPU = {"workers": {"cpu": {"enabled": False}, "gpu": {"enabled": True, "gpus": 2}}}
GATEWAY = "muntin-gateway"
KEYS = {"MUNTIN_API_KEYS", "MUNTIN_ADMIN_KEY"}
ALICE = {"name": "alice", "key": "alice-key"}
EVERYTHING = {
    "args": {
        "cpu_device_memory": 4 << 30,
        "models": [
            {"model": "a/b", "name": "no", "pinned": True, "tensor_parallel_size": 2, "num_tokens": 1 << 24},
            {"model": "a/b", "name": 'x: "{{ y }}" # é', "model_revision": "1e3", "device": "cpu", "pinned": True},
            {
                "model": "c/d",
                "task": "embed",
                "device": "cpu",
                "kv_cache_dtype": "auto",
                "speculative_config": {"method": False},
                "host_cache": "off",
                "adapters": [{"name": "yes: é", "model": "/models/legal", "model_revision": "1e3"}],
            },
        ],
    },
    "image": {"pullSecrets": ["pull"]},
    "head": {"nodeSelector": {"pool": "steady"}},
    "workers": {
        "cpu": {"replicas": 3},
        "gpu": {"enabled": True, "gpus": 2, "replicas": 0, "imageTag": "0.1.0-cuda", "runtimeClassName": "nvidia"},
        "large": {"cpus": 16, "memory": "64Gi", "annotations": {"team": "a"}},
    },
    "autoscaling": {"enabled": True},
    "upgrade": {"strategy": "None", "drainSeconds": 0},
    "secrets": {"apiKeys": ["first-key", "second-key"], "adminKey": "admin-key", "hubToken": "hub-token"},
    "modelCache": {"create": True, "storageClassName": "nfs"},
    "gcsFaultTolerance": {"enabled": True, "redisAddress": "redis:6379", "passwordSecret": "redis"},
    "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
    "ingress": {"enabled": True, "host": "llm.example.com", "className": "traefik", "tlsSecret": "tls"},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "volumes": [{"name": "own", "persistentVolumeClaim": {"claimName": "own"}}],
    "volumeMounts": [{"name": "own", "mountPath": "/models"}],
    "serviceAccountName": "muntin",
}


def container(group):
    return group["template"]["spec"]["containers"][0]


def variables(group):
    return {
        entry["name"]: entry.get("value") or entry["valueFrom"]["secretKeyRef"] for entry in container(group)["env"]
    }


def offered(group):
    """Return the custom resources that `ray start` gets. KubeRay pastes its parameters into a shell command."""
    (word,) = shlex.split(group["rayStartParams"].get("resources", "{}"))
    return json.loads(word)


def with_gateways(count, **values):
    """Return values for a head and three workers, in two groups."""
    workers = {"cpu": {"replicas": 2}, "large": {"cpus": 16, "memory": "64Gi"}}
    published = {key: EVERYTHING[key] for key in ("secrets", "ingress", "podMonitor")}
    return {"args": {"gateways": count}, "workers": workers} | published | values


def budgets(release):
    return {item["metadata"]["name"]: item["spec"]["minAvailable"] for item in release.all("PodDisruptionBudget")}


def with_model(**keys):
    return {"args": {"models": [{"model": "a/b"} | keys]}}


@pytest.fixture(scope="module")
def default():
    return Release({})


@pytest.fixture(scope="module")
def everything():
    return Release(EVERYTHING)


@pytest.mark.parametrize("name", ["serve.yaml", "gpu.yaml", "multi-node.yaml", "retrieval.yaml"])
def test_an_example_config_suits_muntin_serve_and_the_chart(name):
    file = serve_file.read(ROOT / "deploy" / name)
    assert ServeDeploySchema.model_validate(file.document).applications[0].args == file.application["args"]
    assert schema_accepts(file.application["args"])
    assert file.document["proxy_location"] == "Disabled"


def schema_accepts(args):
    return jsonschema.Draft7Validator(SCHEMA["properties"]["args"] | {"definitions": SCHEMA["definitions"]}).is_valid(
        args
    )


def muntin_accepts(args):
    try:
        return bool(parse(args))
    except ConfigError:
        return False


def test_the_schema_has_exactly_the_keys_of_the_configuration():
    for section, config in (
        (SCHEMA["properties"]["args"], ClusterConfig),
        (SCHEMA["definitions"]["model"], ModelConfig),
        (SCHEMA["definitions"]["adapter"], AdapterConfig),
        (SCHEMA["definitions"]["speculation"], SpeculativeConfig),
        (SCHEMA["definitions"]["hisparse"], HiSparseConfig),
    ):
        assert section["properties"].keys() == config.model_fields.keys()
        assert section["required"] == [key for key, field in config.model_fields.items() if field.is_required()]
        assert section["additionalProperties"] is False


@pytest.mark.parametrize("key", [*ClusterConfig.model_fields, *ModelConfig.model_fields])
def test_the_schema_and_the_configuration_agree_on_values(key):
    """But for spellings that only the configuration forgives, such as a quoted number, or 1 for true."""
    fields = ClusterConfig.model_fields | ModelConfig.model_fields
    values = [None, True, False, -1, 0.5, 1.5, 2, 1024, 1025, 1 << 20, 2**31 - 1, 2**31, [], {}, "", " ", "a\nb"]
    values += ["word", "4Gi", "4 GB", "1.5GiB", "0Gi", "4Ki", "x" * 1025]
    values += ["*", "https://a.example, http://b.example:81"] if key == "allowed_origins" else []
    values += [] if fields[key].annotation is bool else [0, 1]
    for field in fields.values():
        values += [choice for choice in getattr(field.annotation, "__args__", ()) if isinstance(choice, str)]
    if key == "adapters":  # The chart takes them only as a list, and not as the text of a flag.
        entries = [{"model": "c/d", field: value} for field in AdapterConfig.model_fields for value in values]
        values = [value for value in values if not isinstance(value, str)] + [[entry] for entry in entries]
        values += [[{"model": f"c/{index}"} for index in range(count)] for count in (MAX_ADAPTERS, MAX_ADAPTERS + 1)]
    if key == "speculative_config":  # The rules that join two keys are in the templates.
        values += ["off", "ngram", "mtp", 31, 32]
        entries = [
            {"method": "mtp", "model": "c/d", field: value}
            for field in SpeculativeConfig.model_fields
            for value in values
        ]
        values += [entry for entry in entries if entry["method"] != "ngram"]
    if key == "hisparse_config":
        values += ["on", "off", {"top_k": 512}]
        values += [{"device_buffer_size": value} for value in values]
    for value in values:
        args = (
            with_model(**{key: value})["args"]
            if key in ModelConfig.model_fields
            else with_model()["args"] | {key: value}
        )
        assert schema_accepts(args) == muntin_accepts(args), value


def test_the_chart_names_the_versions_that_the_image_installs():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    ray = yaml.safe_load((CHART / "values.yaml").read_text())["image"]["rayVersion"]
    assert f"ray=={ray}" in (ROOT / "constraints.txt").read_text().split()


@needs_helm
@pytest.mark.parametrize(
    "values",
    [{}, GPU, EVERYTHING, with_gateways(2), with_keys(ALICE)],
    ids=["default", "gpu", "everything", "gateways", "keys"],
)
def test_lint_passes(values):
    status, output, errors = helm("lint", "--strict", values=values)
    assert status == 0, output + errors


@needs_helm
def test_the_default_models_are_those_of_the_local_config_and_are_waited_for(default):
    local = serve_file.read(ROOT / "deploy/serve.yaml")
    assert default.args == local.application["args"] | {"wait_for_pinned": True}
    assert ServeDeploySchema.model_validate(default.serve).applications[0].import_path in serve_file.IMPORT_PATHS
    assert default.spec["rayClusterDeletionDelaySeconds"] > parse(default.args).drain_timeout


@needs_helm
def test_large_numbers_and_odd_names_arrive_unchanged_and_auto_means_gpu(everything):
    first, second, third = EVERYTHING["args"]["models"]
    assert everything.args == EVERYTHING["args"] | {
        "wait_for_pinned": True,
        "models": [first | {"device": "gpu"}, second, third],
    }
    assert "e+" not in everything.spec["serveConfigV2"]
    assert everything.one("Pod")["spec"]["containers"][0]["command"][3:] == [first["name"], second["name"]]


@needs_helm
def test_with_gcs_fault_tolerance_every_pod_soon_gives_up_on_a_silent_head(everything):
    names = ("RAY_grpc_client_keepalive_time_ms", "RAY_grpc_client_keepalive_timeout_ms")
    (milliseconds,) = {tuple(int(variables(group)[name]) for name in names) for group in everything.groups}
    assert sum(milliseconds) < 30_000  # Serve then replaces the gateways that a new head cannot reach.


@needs_helm
def test_every_form_of_hisparse_config_arrives_with_its_meaning():
    forms = ["{}", "on", "true", '"on"', "{device_buffer_size: 1048576}", "off", '"off"', "null"]
    entries = [f"{{model: a/b{index}, hisparse_config: {form}}}" for index, form in enumerate(forms)]
    release = Release(f"args: {{models: [{', '.join(entries)}]}}".encode())
    expected = [*[HiSparseConfig()] * 4, HiSparseConfig(device_buffer_size=1 << 20), None, None, None]
    assert [model.hisparse_config for model in parse(release.args).models] == expected


@needs_helm
@pytest.mark.parametrize(
    ("most", "autoscaling", "device"), [(2, True, "gpu"), (0, True, "auto"), (2, False, "auto")], ids=str
)
def test_auto_means_gpu_if_a_gpu_group_can_scale_from_zero(most, autoscaling, device):
    workers = {"gpu": {"enabled": True, "replicas": 0, "maxReplicas": most}}
    release = Release({"workers": workers, "autoscaling": {"enabled": autoscaling}})
    assert {model.device for model in parse(release.args).models} == {device}
    group = release.workers["gpu"]
    assert (group["replicas"], group["minReplicas"], group["rayStartParams"]["num-gpus"]) == (0, 0, "1")


@needs_helm
def test_a_values_file_saved_on_windows_reads_the_same():
    saved = "\ufeffargs:\r\n  cpu_device_memory: 4 GB\r\n  models:\r\n    - model: ~/tiny\r\n      replicas:\r\n"
    expected = {"cpu_device_memory": 4 * 10**9, "models": [{"model": "~/tiny"}], "wait_for_pinned": True}
    assert parse(Release(saved.encode()).args) == parse(expected)


@needs_helm
def test_only_workers_offer_devices(everything):
    def offer(group):
        start, limits = group["rayStartParams"], container(group)["resources"]["limits"]
        return start["num-cpus"], start["num-gpus"], limits.get("nvidia.com/gpu")

    assert offer(everything.head) == ("0", "0", None)
    offers = {name: offer(group) for name, group in everything.workers.items()}
    assert offers == {"cpu": ("4", "0", None), "gpu": ("4", "2", "2"), "large": ("16", "0", None)}


@needs_helm
def test_groups_can_grow_only_with_autoscaling(default, everything):
    def ranges(release):
        return {name: (group["minReplicas"], group["maxReplicas"]) for name, group in release.workers.items()}

    assert ranges(default) == {"cpu": (1, 1)}
    assert ranges(everything) == {"cpu": (3, 4), "gpu": (0, 4), "large": (1, 1)}
    assert everything.cluster["enableInTreeAutoscaling"] and "enableInTreeAutoscaling" not in default.cluster


@needs_helm
def test_traffic_and_probes_look_for_a_lone_gateway_only_on_the_head(everything):
    port = everything.serve["http_options"]["port"]
    assert everything.serve["proxy_location"] == "Disabled"
    assert {"name": "serve", "containerPort": port} in container(everything.head)["ports"]
    for path in everything.one("Ingress")["spec"]["rules"][0]["http"]["paths"]:
        assert path["backend"]["service"] == {"name": "demo-muntin-head-svc", "port": {"number": port}}
    assert everything.one("PodMonitor")["spec"]["selector"]["matchLabels"]["ray.io/node-type"] == "head"
    for group in everything.groups:
        assert all(container(group)[f"{kind}Probe"]["httpGet"]["port"] != port for kind in ("readiness", "liveness"))


@needs_helm
@pytest.mark.parametrize("count", [2, 4])
def test_several_gateways_are_reached_through_the_service_of_ready_workers(count):
    release = Release(with_gateways(count))
    port = release.serve["http_options"]["port"]
    assert "serveService" not in release.spec  # so it has KubeRay's own name
    for path in release.one("Ingress")["spec"]["rules"][0]["http"]["paths"]:
        assert path["backend"]["service"] == {"name": "demo-muntin-serve-svc", "port": {"number": port}}
    assert release.one("Pod")["spec"]["containers"][0]["env"][0]["value"] == f"http://demo-muntin-serve-svc:{port}"
    assert all({"name": "serve", "containerPort": port} in container(group)["ports"] for group in release.groups)
    for group in release.workers.values():
        assert container(group)["readinessProbe"]["httpGet"] == {"path": "/-/healthz", "port": port}
    assert container(release.head)["readinessProbe"]["httpGet"]["port"] != port
    for group in release.groups:  # A pod without a gateway must not be restarted.
        assert all(container(group)[f"{kind}Probe"]["httpGet"]["port"] != port for kind in ("startup", "liveness"))


@needs_helm
@pytest.mark.parametrize(("count", "places"), [(1, [1, 0, 0]), (2, [0, 1, 1]), (3, [0, 1, 1]), (4, [1, 1, 1])], ids=str)
def test_the_keys_go_to_the_head_and_to_each_pod_that_has_room_for_a_gateway(count, places):
    release = Release(with_gateways(count))
    assert [offered(group).get(GATEWAY, 0) for group in release.groups] == places
    keys = [variables(group).keys() & KEYS for group in release.groups]
    assert keys == [KEYS, *(KEYS if has else set() for has in places[1:])]
    overrides = ServeDeploySchema.model_validate(release.serve).applications[0].deployments
    needs = {each.name: each.ray_actor_options.resources for each in overrides}
    assert needs == ({"gateway": {GATEWAY: 1}} if count > 1 else {})


@needs_helm
def test_prometheus_scrapes_several_gateways_once_through_their_service():
    monitor = Release(with_gateways(2)).one("PodMonitor")["spec"]
    assert monitor["selector"]["matchLabels"]["ray.io/node-type"] == "head"
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert endpoint["relabelings"] == [
        {"action": "replace", "targetLabel": "__address__", "replacement": "demo-muntin-serve-svc.default.svc:8000"},
        {"action": "labeldrop", "regex": "pod"},
    ]


@needs_helm
def test_every_pod_is_unprivileged_quiet_and_has_its_volumes(everything):
    for group in everything.groups:
        pod = group["template"]["spec"]
        assert pod["securityContext"]["runAsNonRoot"]
        assert not container(group)["securityContext"]["allowPrivilegeEscalation"]
        assert pod["automountServiceAccountToken"] == (group is everything.head)  # for the autoscaler
        assert variables(group)["RAY_worker_niceness"] == variables(group)["RAY_USAGE_STATS_ENABLED"] == "0"
        assert variables(group)["RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS"] == "1"
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container(group)["volumeMounts"]}
        assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
        assert "emptyDir" in mounted[variables(group)["MUNTIN_WEIGHT_CACHE_DIR"]]
        claim = mounted[variables(group)["XDG_CACHE_HOME"]]["persistentVolumeClaim"]["claimName"]
        assert claim == everything.one("PersistentVolumeClaim")["metadata"]["name"]


@needs_helm
def test_keys_are_only_in_the_secret_and_only_the_head_gets_them(everything):
    keys = {"MUNTIN_API_KEYS": "first-key,second-key", "MUNTIN_ADMIN_KEY": "admin-key", "HF_TOKEN": "hub-token"}
    assert everything.secrets() == keys
    assert not re.search("first-key|admin-key|hub-token", everything.text)
    assert {variables(everything.head)[key]["name"] for key in keys} == {everything.one("Secret")["metadata"]["name"]}
    assert all(variables(group).keys() & keys == {"HF_TOKEN"} for group in everything.workers.values())


@needs_helm
def test_a_published_head_does_not_start_unless_an_existing_secret_has_api_keys():
    release = Release({"secrets": {"existingSecret": "mine"}, "ingress": EVERYTHING["ingress"]})
    assert not release.all("Secret")
    assert variables(release.head)["MUNTIN_API_KEYS"] == {"name": "mine", "key": "MUNTIN_API_KEYS", "optional": False}


@needs_helm
def test_each_install_generates_its_own_admin_key(default):
    keys = {release.secrets()["MUNTIN_ADMIN_KEY"] for release in (default, Release({}))}
    assert len(keys) == 2 and all(len(key) >= 32 for key in keys)


@needs_helm
def test_new_models_keep_the_pods_but_new_keys_or_counts_replace_them(default):
    def pods(release):
        return [group["template"] for group in release.groups]

    assert Release(with_model()).cluster == default.cluster
    assert pods(Release({"secrets": {"apiKeys": ["new"]}})) != pods(default)
    assert pods(Release({"workers": {"cpu": {"replicas": 2}}})) != pods(default)


@needs_helm
def test_named_keys_reach_muntin_unchanged_and_a_change_of_them_alters_only_their_secret():
    odd = {"name": "no: é", "key": ["0123", "null", "*a'#"], "models": ["1e3"], "max_requests": 2_000_000}
    fixed = {"secrets": {"adminKey": "admin"}}
    some, none = Release(with_keys(ALICE, odd) | fixed), Release(with_keys() | fixed)
    digests = tuple(sha256(key.encode()).digest() for key in odd["key"])
    assert parse_keys(some.keys_file(), Path())[1] == NamedKey("no: é", digests, frozenset(["1e3"]), 2_000_000)
    assert "alice-key" not in some.text
    assert parse_keys(none.keys_file(), Path()) == ()  # Revoking the last key does not open the server.
    changed = [one["metadata"]["name"] for one, other in zip(some.objects, none.objects, strict=True) if one != other]
    assert changed == ["demo-muntin-keys-file"]


@needs_helm
@pytest.mark.parametrize(("count", "mounted"), [(1, [True, False, False]), (2, [True, True, True])], ids=str)
def test_the_keys_file_is_mounted_so_that_it_updates_wherever_it_is_read(count, mounted):
    release = Release(with_gateways(count, secrets={}) | with_keys(existingSecret="mine"))
    path = Path(release.args["keys_file"])
    mount = {"name": "keys-file", "mountPath": str(path.parent), "readOnly": True}
    volume = {"name": "keys-file", "secret": {"secretName": "mine", "items": [{"key": "keys.yaml", "path": path.name}]}}
    pods = [*(group["template"]["spec"] for group in release.groups), release.one("Pod")["spec"]]
    assert [mount in pod["containers"][0]["volumeMounts"] for pod in pods] == [*mounted, True]
    assert [volume in pod["volumes"] for pod in pods] == [*mounted, True]
    assert release.secrets().keys() == {"MUNTIN_ADMIN_KEY"}
    assert release.all("Ingress") and variables(release.head)["MUNTIN_API_KEYS"]["optional"]


@needs_helm
def test_rays_own_ports_are_private(default):
    assert default.cluster["authOptions"] == {"mode": "token"}
    policy = default.one("NetworkPolicy")["spec"]
    ours = policy["podSelector"]["matchLabels"].items()
    assert all(ours <= group["template"]["metadata"]["labels"].items() for group in default.groups)
    assert not ours <= default.one("Pod")["metadata"]["labels"].items()
    assert [rule["ports"] for rule in policy["ingress"] if not rule.get("from")] == [[{"port": 8000}]]
    unlimited = [rule["from"] for rule in policy["ingress"] if not rule.get("ports")]
    assert unlimited == [[{"podSelector": policy["podSelector"]}]]


@needs_helm
def test_a_drain_spares_the_head_and_takes_one_worker_at_a_time(everything):
    assert budgets(everything) == {"demo-muntin-head": 1, "demo-muntin-workers-cpu": 2}


@needs_helm
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (with_gateways(2), {"demo-muntin-gateways": 1}),
        (with_gateways(4), {"demo-muntin-workers-cpu": 1}),
        (with_gateways(4, autoscaling={"enabled": True}), {"demo-muntin-gateways": 2}),
        ({"args": {"gateways": 2}}, {}),
    ],
    ids=["some workers have one", "every pod has one", "added workers have none", "one worker"],
)
def test_a_budget_counts_only_on_workers_that_a_gateway_makes_ready(values, expected):
    assert budgets(Release(values)) == {"demo-muntin-head": 1} | expected


@needs_helm
@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("modles", {"args": {"modles": []}}),
        ("models", {"args": {"models": []}}),
        ("pined", with_model(pined=True)),
        ("replicas", with_model(replicas="2")),
        ("memory_ratio", with_model(memory_ratio=1.5)),
        ("name", with_model(name="two\nlines")),
        ("cpu_device_memory", {"args": {"cpu_device_memory": "lots"}}),
        ("`name`", {"args": {"models": [{"model": "a/b"}, {"model": "c/d", "name": "a/b"}]}}),
        ("swa_num_tokens", with_model(swa_num_tokens=64, swa_full_tokens_ratio=0.5)),
        ("max_replicas is 2; it must be at least replicas", with_model(replicas=3, max_replicas=2)),
        ("num_state_slots is 8", with_model(num_state_slots=8, max_running_requests=8)),
        ("remove num_state_slots", with_model(task="embed", num_state_slots=64)),
        ("remove moe_cache_size", with_model(task="embed", moe_cache_size=64)),
        ("remove hisparse_config", with_model(task="embed", hisparse_config={})),
        ("task", with_model(task="classify")),
        ("remove speculative_config", with_model(task="embed", speculative_config={"num_speculative_tokens": 3})),
        ("needs a model", with_model(speculative_config={"method": "draft_model"})),
        ("drafts without a model", with_model(speculative_config={"method": "ngram", "model": "c/d"})),
        ("there is no model", with_model(speculative_config={"model_revision": "v2"})),
        ("remove num_tokens", with_model(task="embed", host_cache="off", num_tokens=64)),
        ("remove kv_cache_dtype", with_model(task="rerank", kv_cache_dtype="fp8")),
        ("path", with_model(adapters=[{"name": "sql", "path": "/sql"}])),
        ("models[0].adapters[1]", with_model(adapters=[{"model": "c/d"}, {"model": "e/f", "name": "c/d"}])),
        (
            "models[0].adapters[0]",
            {"args": {"models": [{"model": "a/b", "adapters": [{"model": "c/d"}]}, {"model": "c/d"}]}},
        ),
        ("models[0].device", with_model(device="gpu")),
        ("models[0].device", with_model(device="cpu") | GPU),
        ("models[0].tensor_parallel_size", with_model(tensor_parallel_size=2)),
        ("models[0].tensor_parallel_size", with_model(tensor_parallel_size=4) | GPU),
        ("gateways", {"args": {"gateways": 0}}),
        ("args.gateways", with_gateways(5)),
        ("args.gateways", with_gateways(5, autoscaling={"enabled": True})),
        ("ingres", {"ingres": {"enabled": True}}),
        ("workers:", {"workers": {"cpu": {"replicas": 0}}}),
        ("memory", {"workers": {"cpu": {"memory": "4 GB"}}}),
        ("cpus", {"workers": {"mine": {"memory": "4Gi"}}}),
        ("workers.cpu.maxReplicas", {"workers": {"cpu": {"replicas": 5}}, "autoscaling": {"enabled": True}}),
        ("strategy", {"upgrade": {"strategy": "Recreate"}}),
        ("apiKeys", {"secrets": {"apiKeys": ["one,two"]}}),
        ("secrets.existingSecret", {"secrets": {"existingSecret": "mine", "adminKey": "key"}}),
        ("keysFile.enabled", {"keysFile": {"keys": [ALICE]}}),
        ("keysFile.existingSecret", with_keys(ALICE, existingSecret="mine")),
        ("args.keys_file", with_keys(ALICE) | {"args": {"keys_file": "/keys.yaml"}}),
        ("keysFile.keys[1]", with_keys(ALICE, ALICE | {"key": "other"})),
        ("key", with_keys(ALICE | {"key": "old,new"})),
        ("key", with_keys(ALICE | {"key": "${KEY}"})),
        ("keysFile.keys[1]", with_keys(ALICE, {"name": "bob", "key_sha256": [sha256(b"alice-key").hexdigest()]})),
        ("key_sha256", with_keys({"name": "alice"})),
        ("max_requests", with_keys(ALICE | {"max_requests": 0})),
        ("idle_timeout", with_model(idle_timeout="15m")),
        ("modelCache.create", {"modelCache": {"create": True, "existingClaim": "mine"}}),
        ("redisAddress", {"gcsFaultTolerance": {"enabled": True}}),
        ("operator", {"networkPolicy": {"operator": []}}),
        ("ingress.host", {"ingress": {"enabled": True}}),
        ("secrets.apiKeys", {"ingress": EVERYTHING["ingress"]}),
        ("fullnameOverride", {"fullnameOverride": "x" * 48}),
    ],
)
def test_a_wrong_value_is_refused_by_its_key(key, values):
    status, _, errors = helm("template", "demo", values=values)
    assert status != 0 and key in errors, errors
