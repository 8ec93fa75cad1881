"""`muntin check`: works out what a configuration would get on one node, with the controller's planner but no Ray."""

import logging
from dataclasses import replace
from functools import partial

from huggingface_hub.utils.tqdm import disable_progress_bars
from pydantic import TypeAdapter, ValidationError

from cluster.config import ClusterConfig, ConfigError
from cluster.config_section import Size
from cluster.control import file_checks, forecast, load_reports, reports
from cluster.control.adapter_room import refused_adapters
from cluster.control.fleet import Fleet
from cluster.control.ledger import Ledger
from cluster.control.model_record import ModelRecord
from cluster.keys_file import read_keys
from cluster.memory_plan import MemoryPlan
from cluster.node.devices import DeviceSettings, discover, node_memory
from cluster.node.nvml import count_gpus
from cluster.serving.text_files import check_text_files
from cluster.state import Device, NodeReport, offloadable
from kvcache.dtype import DType
from workers import cpu_info
from workers.model.description import ModelError
from workers.spec import DeviceKind

NODE = "here"


def cache_reports(
    config: ClusterConfig, gpus: int | None, gpu_memory: str | None, host_memory: str | None
) -> list[reports.Json]:
    """Return each model's cache report, with its `dtype`, its totals of memory, its `adapters` and any `error`."""
    logging.getLogger("muntin").disabled = True
    disable_progress_bars()
    if config.keys_path:
        read_keys(config.keys_path)
    fleet = Fleet(config)
    fleet.update_node(_node(config, gpus=gpus, gpu_memory=gpu_memory, host_memory=host_memory), now=0)
    file_faults = {model.name: _resolve_and_check(fleet, model) for model in fleet.models.values()}
    adapter_faults = {model.name: _check_adapters(fleet, model) for model in fleet.models.values()}
    forecast.place_pins(fleet)
    return [_report(fleet, model, file_faults[name], adapter_faults[name]) for name, model in fleet.models.items()]


def _report(fleet: Fleet, model: ModelRecord, file_fault: str | None, adapter_faults: dict[str, str]) -> reports.Json:
    memory_plan = Ledger(fleet, model).expected_plan() if model.source else None
    error: str | None = None
    if model.failure:
        error = model.failure.cause
    elif not memory_plan:
        error = Ledger(fleet, model).obstacle()
    return reports.cache_report(fleet, model) | {
        **load_reports.purpose(model),
        "adapters": _adapter_reports(model, memory_plan, adapter_faults),
        "dtype": memory_plan.dtype if memory_plan else None,
        "device_bytes": memory_plan.bytes if memory_plan else None,
        "offloaded_bytes": model.config.tensor_parallel_size * memory_plan.geometry.host_bytes if memory_plan else None,
        "notes": load_reports.notes(model, memory_plan),
        "error": error or file_fault,
    }


def _adapter_reports(model: ModelRecord, memory_plan: MemoryPlan | None, faults: dict[str, str]) -> list[reports.Json]:
    return [
        {
            "name": name,
            "model": record.config.model,
            "rank": record.checked.rank if record.checked else None,
            "bytes": record.checked.bytes[memory_plan.dtype] if record.checked and memory_plan else None,
            "error": faults.get(name),
        }
        for name, record in model.adapters.items()
    ]


def _check_adapters(fleet: Fleet, model: ModelRecord) -> dict[str, str]:
    """Put the adapters that could be served in the model's plan, and return the fault of each other, by its name."""
    if not model.source:
        return dict.fromkeys(model.adapters, "it cannot be checked without its model")
    description, timeout = model.source.description, fleet.config.load_timeout
    faults = {}
    for name, record in model.adapters.items():
        try:
            record.checked = file_checks.check_adapter(record.config, model.config, description, timeout)
        except ModelError as error:
            faults[name] = str(error)
    without_room = refused_adapters(fleet, model) if model.planned_adapters else {}
    for name in without_room:
        model.adapters[name].has_room = False
    return faults | without_room


def _resolve_and_check(fleet: Fleet, model: ModelRecord) -> str | None:
    """Describe the model, and return the fault that a load or a chat would find in its files.

    A model with such a fault is still sized, if its `config.json` allows.
    """
    bounded = partial(file_checks.unless_files_stall, model.config, fleet.config.load_timeout)
    try:
        source = bounded(partial(file_checks.resolve, model.config))
        model.source = source  # It stays if the check of the weights fails.
        model.source = bounded(source.check_weights)
        return check_text_files(source, model.config.max_model_len)
    except ModelError as error:
        if model.source is None:
            fleet.fail(model, str(error), now=0)
        return str(error)


def _node(config: ClusterConfig, gpus: int | None, gpu_memory: str | None, host_memory: str | None) -> NodeReport:
    """Describe this machine, or with `gpus` one that has that many imaginary GPUs in place of its own."""
    if gpu_memory and gpus is None:
        raise ConfigError("--gpu-memory goes with --gpus")
    if host_memory and not gpus:
        raise ConfigError("--host-memory goes with --gpus 1 or more")
    devices = _devices(config, gpus, gpu_memory)
    if not host_memory:
        return NodeReport(node=NODE, serial=0, devices=devices, memory=node_memory())
    memory = _read_size("--host-memory", host_memory)
    devices = tuple(replace(device, host_memory=offloadable(memory), host_sharers=len(devices)) for device in devices)
    return NodeReport(node=NODE, serial=0, devices=devices, memory=memory)


def _devices(config: ClusterConfig, gpus: int | None, gpu_memory: str | None) -> tuple[Device, ...]:
    settings = DeviceSettings(cpu_devices=config.cpu_devices, cpu_device_memory=config.cpu_device_memory)
    cpus = len(cpu_info.usable_cores())
    if gpus is None:
        return discover({"CPU": cpus, "GPU": count_gpus()}, settings).devices
    memory = _read_size("--gpu-memory", gpu_memory or "80GiB")
    devices = tuple(
        Device(kind=DeviceKind.GPU, index=index, memory=memory, fastest_dtype=DType.BFLOAT16) for index in range(gpus)
    )
    if config.cpu_devices or not gpus:
        devices += discover({"CPU": cpus}, settings).devices
    return devices


def _read_size(flag: str, text: str) -> int:
    try:
        return int(TypeAdapter(Size).validate_python(text))
    except ValidationError:
        raise ConfigError(f"{flag} is {text!r}; it must be a size such as 80GiB") from None
