"""Copies between the host and the model's device. Unlike ordinary ones, they do not make the host wait for the GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def upload(array: np.ndarray, device: Any) -> Any:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Any) -> Callable[[], list[Any]]:
    """Returns a function that waits for the values, but not for work that is queued later."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy, arrived = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def wait() -> list[Any]:
        arrived.synchronize()
        return copy.tolist()

    return wait
