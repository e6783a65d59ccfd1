import pytest
import torch

from keyedbatch._buffer import arrays, disk, folder, store


@pytest.fixture
def cramped(monkeypatch):
    """Arrays so small, and so few spare slots, that a few rows make them grow, wrap and move."""
    monkeypatch.setattr(store, "SMALLEST_BYTES", 64)
    monkeypatch.setattr(disk, "SMALLEST_BYTES", 64)
    monkeypatch.setattr(store, "spare_slots", lambda capacity, layout: 2)


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(folder, "flush_to_disk", lambda descriptor: None)


@pytest.fixture(params=["memory", "disk", "device"])
def place(request, tmp_path_factory, monkeypatch):
    """A function for the options that put a buffer there. Without a GPU, the code for devices runs on the CPU."""
    if request.param == "disk":
        return lambda: {"path": tmp_path_factory.mktemp("buffer") / "rows"}
    if request.param == "device":

        def new_array(spec, size, device):
            if spec.on_host:
                return arrays.new_array(spec, size, device)
            with torch.inference_mode(False):
                return arrays.Array(spec, torch.zeros((size, spec.width), dtype=torch.uint8, device=device))

        monkeypatch.setattr(store, "new_array", new_array)
    return dict
