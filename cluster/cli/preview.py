"""`muntin check`: works out what a configuration would get on one node, with the controller's planner but no Ray."""

import logging
from functools import partial

from huggingface_hub.utils.tqdm import disable_progress_bars
from pydantic import TypeAdapter, ValidationError

from cluster.config import ClusterConfig, ConfigError, Size
from cluster.control import forecast, reports
from cluster.control.fleet import Fleet
from cluster.control.ledger import Ledger
from cluster.control.model_record import ModelRecord
from cluster.hub import resolve
from cluster.hub_client import unless_stalled
from cluster.keys_file import read_keys
from cluster.node.devices import DeviceSettings, discover, node_memory
from cluster.node.nvml import count_gpus
from cluster.serving.text_files import check_text_files
from cluster.state import Device, NodeReport
from kvcache.dtype import DType
from workers import cpu_info
from workers.model.description import ModelError
from workers.spec import DeviceKind

NODE = "here"


def cache_reports(config: ClusterConfig, gpus: int | None, gpu_memory: str | None) -> list[reports.Json]:
    """Return each model's cache report, with its `dtype`, its `device_bytes`, and the `error` that it would meet."""
    logging.getLogger("muntin").disabled = True
    disable_progress_bars()
    if config.keys_path:
        read_keys(config.keys_path)
    fleet = Fleet(config)
    devices = _devices(config, gpus, gpu_memory)
    fleet.update_node(NodeReport(node=NODE, serial=0, devices=devices, memory=node_memory()), now=0)
    file_faults = {model.name: _resolve_and_check(fleet, model) for model in fleet.models.values()}
    forecast.place_pins(fleet)
    return [_report(fleet, model, file_faults[model.name]) for model in fleet.models.values()]


def _report(fleet: Fleet, model: ModelRecord, file_fault: str | None) -> reports.Json:
    memory_plan = Ledger(fleet, model).expected_plan() if model.source else None
    error: str | None = None
    if model.failure:
        error = model.failure.cause
    elif not memory_plan:
        error = Ledger(fleet, model).obstacle()
    return reports.cache_report(fleet, model) | {
        "dtype": memory_plan.dtype if memory_plan else None,
        "device_bytes": memory_plan.bytes if memory_plan else None,
        "error": error or file_fault,
    }


def _resolve_and_check(fleet: Fleet, model: ModelRecord) -> str | None:
    """Describe the model, and return the fault that a load or a chat would find in its files.

    A model with such a fault is still sized, if its `config.json` allows.
    """
    location = model.config.location
    timeout = fleet.config.load_timeout
    describe = partial(resolve, location, model.config.model_revision, model.config.tokenizer_location)
    try:
        source = unless_stalled(location, timeout, describe)
        model.source = source  # It stays if the check of the weights fails.
        model.source = unless_stalled(location, timeout, source.check_weights)
        return check_text_files(source)
    except ModelError as error:
        if model.source is None:
            fleet.fail(model, str(error), now=0)
        return str(error)


def _devices(config: ClusterConfig, gpus: int | None, gpu_memory: str | None) -> tuple[Device, ...]:
    """Return this machine's devices, or with `gpus` that many imaginary GPUs in place of its own."""
    settings = DeviceSettings(cpu_devices=config.cpu_devices, cpu_device_memory=config.cpu_device_memory)
    cpus = len(cpu_info.usable_cores())
    if gpus is None:
        if gpu_memory:
            raise ConfigError("--gpu-memory goes with --gpus")
        return discover({"CPU": cpus, "GPU": count_gpus()}, settings).devices
    try:
        memory = TypeAdapter(Size).validate_python(gpu_memory or "80GiB")
    except ValidationError:
        raise ConfigError(f"--gpu-memory is {gpu_memory!r}; it must be a size such as 80GiB") from None
    devices = tuple(
        Device(kind=DeviceKind.GPU, index=index, memory=memory, fastest_dtype=DType.BFLOAT16) for index in range(gpus)
    )
    if config.cpu_devices or not gpus:
        devices += discover({"CPU": cpus}, settings).devices
    return devices
