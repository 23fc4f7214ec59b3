"""ONNX Runtime, on one thread and with its telemetry off."""

import os
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from kod_proposals.core.paths import MODELS_DIRECTORY
from kod_proposals.errors import InputError

FORMAT_KEY = "kod_proposals"  # In a network's ONNX metadata.
BASE_NETWORK_FORMAT = "1"  # Takes only the image.
FUSION_NETWORK_FORMAT = "2"  # Also takes DINOv2's tokens.
GPU_PROVIDERS = ("CUDAExecutionProvider", "MIGraphXExecutionProvider", "ROCMExecutionProvider", "DmlExecutionProvider")


def import_onnx_runtime() -> ModuleType:
    """Import `onnxruntime`, which would otherwise send usage reports to its maker."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def open_network(path: Path) -> Any:
    """Return the `InferenceSession` of a network from `kod train`. Callers share it, and any thread may run it."""
    status = path.stat()
    session = _start_session(path, (status.st_mtime_ns, status.st_size), use_gpu=False)
    network_format = get_metadata(session).get(FORMAT_KEY)
    if network_format not in (BASE_NETWORK_FORMAT, FUSION_NETWORK_FORMAT):
        raise InputError(
            f"{path} is not a network of format {BASE_NETWORK_FORMAT} or {FUSION_NETWORK_FORMAT} from `kod train`; "
            f"it states format {network_format}"
        )
    return session


def open_dino() -> Any:
    """Return the session of DINOv2, the only network that is large enough to gain from a GPU."""
    return _start_session(MODELS_DIRECTORY / "dino.onnx", None, use_gpu=True)


def is_fusion_network(session: Any) -> bool:
    """Return whether the network needs DINOv2's tokens."""
    return get_metadata(session)[FORMAT_KEY] == FUSION_NETWORK_FORMAT


def get_metadata(session: Any) -> dict[str, str]:
    """Return the custom metadata of a session's model."""
    return session.get_modelmeta().custom_metadata_map


@lru_cache(8)
def _start_session(path: Path, _file_version: object, use_gpu: bool) -> Any:
    runtime = import_onnx_runtime()
    content = path.read_bytes()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    gpu_providers = [name for name in runtime.get_available_providers() if use_gpu and name in GPU_PROVIDERS]
    try:
        return runtime.InferenceSession(content, options, providers=[*gpu_providers, "CPUExecutionProvider"])
    except Exception as error:  # The runtime's errors share no narrower base class.
        raise InputError(f"{path} is not an ONNX model that this runtime can load") from error
