"""Choosing devices and sharing the hardware. GPUs are stood in for; tests/gpu uses real ones."""

import os
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from nucfl.errors import InputError, RunError
from nucfl.models.network import Network
from nucfl.models.placing import place_network
from nucfl.runtime import devices, usable_cpus


@pytest.fixture
def machine(monkeypatch):
    """Give it the kinds of device that it has. Those in the set that it returns fail."""
    broken, ones = set(), torch.ones

    def try_on(*shape, device=None, **options):
        if device is not None and torch.device(device).type in broken:
            raise RuntimeError("CUDA error: the driver is too old\nMore words.")
        return ones(*shape, **options)

    def build(*kinds):
        monkeypatch.setattr(torch, "ones", try_on)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: kinds.count("cuda"))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Model T")
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in kinds)
        monkeypatch.setattr(devices, "_opened", set())
        devices.choose_device.cache_clear()
        return broken

    yield build
    devices.choose_device.cache_clear()


@pytest.mark.parametrize(
    "kinds, logged", [(["cuda", "mps"], "cuda (Model T)"), (["mps"], "mps"), ([], "cpu")]
)
def test_auto_prefers_cuda_then_mps_and_says_which(machine, caplog, kinds, logged):
    machine(*kinds)
    with caplog.at_level("INFO", "nucfl"):
        assert logged.startswith(devices.choose_device("auto").type)
    assert f"Device: {logged}." in caplog.text


def test_a_gpu_with_an_unusable_driver_is_passed_over_or_refused(machine, caplog):
    machine("cuda").add("cuda")
    assert devices.choose_device("auto").type == "cpu" and devices.local_gpus("auto") == 0
    assert "driver is too old" in caplog.text
    with pytest.raises(InputError, match=r"cuda:0 does not work .*driver is too old\)"):
        devices.choose_device("cuda:0")
    with pytest.raises(InputError, match="no device 'cuda:1'"):
        devices.choose_device("cuda:1")


def test_a_device_that_stops_working_ends_the_run_instead_of_failing_every_round(
    machine, run, monkeypatch
):
    broken = machine()

    def spoil(*arguments):
        broken.add("cpu")
        raise RuntimeError("device-side assert triggered")

    monkeypatch.setattr("nucfl.client.local_round.train", spoil)
    with pytest.raises(RunError, match="stopped working"):
        run()


def test_cuda_is_deterministic_only_while_a_site_trains(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with devices.deterministic(torch.device("cuda")):
        assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.benchmark and not torch.are_deterministic_algorithms_enabled()


def test_without_channels_last_the_flat_vectors_are_the_same(monkeypatch):
    def step():
        network = Network("cnn", (3, 12, 12), 4, torch.device("cpu"))
        layouts = []
        for layer in network.module.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.register_forward_hook(lambda *call: layouts.append(call[2].is_contiguous()))
        rows = torch.randn(5, 3, 12, 12, generator=torch.Generator().manual_seed(0))
        network.module(rows).square().sum().backward()
        return network, layouts

    usual, usual_layouts = step()
    monkeypatch.setattr("nucfl.models.network.has_channels_last", lambda device: False)
    plain, plain_layouts = step()
    assert all(plain_layouts) and not any(usual_layouts)
    assert torch.equal(plain.weights, usual.weights) and usual.gradient.abs().max() > 0
    torch.testing.assert_close(plain.gradient, usual.gradient, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("sites, cpus, gpus", [(10, 16, 1), (3, 16, 1), (50, 64, 3), (1, 8, 2)])
def test_workers_fit_the_hardware(sites, cpus, gpus):
    workers = devices.plan_workers("auto", sites, cpus, gpus)
    assert workers.count * workers.threads <= cpus and workers.count <= sites
    assert 0 < workers.count * workers.gpu_share <= gpus


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
def test_a_containers_cpu_limit_bounds_the_workers(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("100000 100000")
    moved = {"/sys/fs/cgroup/cpu.max": tmp_path / "cpu.max"}
    real_open, real_exists = open, os.path.exists
    monkeypatch.setattr(os.path, "exists", lambda path: path in moved or real_exists(path))
    monkeypatch.setattr("builtins.open", lambda f, *a, **k: real_open(moved.get(f, f), *a, **k))
    assert usable_cpus() == 1


def test_a_small_run_leaves_the_gpu_alone(machine, run, base, caplog):
    machine("cuda")
    del base["training"]["device"]
    with caplog.at_level("INFO", "nucfl"):
        run({"model.name": "mlp", "data.test_source": base["data"]["sites"].pop()}, engine="auto")
    assert "Device: cpu" in caplog.text and "cuda" not in caplog.text


def test_cudas_convolutions_keep_all_of_float32(machine, monkeypatch):
    machine("cuda")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert devices.choose_device("auto").type == "cuda" and not torch.backends.cudnn.allow_tf32


def test_cuda_trains_with_the_attention_that_repeats():
    kernels = torch.backends.cuda
    with devices.deterministic(torch.device("cuda")):
        assert not (kernels.flash_sdp_enabled() or kernels.mem_efficient_sdp_enabled())
    assert kernels.flash_sdp_enabled()


def test_bfloat16_is_asked_of_the_named_gpu(monkeypatch):
    current = []

    @contextmanager
    def select(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: current == [1])
    ask = devices.has_mixed_precision.__wrapped__
    assert [ask(torch.device("cuda", index)) for index in (0, 1)] == [False, True]


class HoldsAPlainTensor(torch.nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)
        self.offsets = torch.ones(shape)

    def forward(self, rows):
        return super().forward(rows + self.offsets)


def test_a_model_that_cannot_follow_to_the_device_gets_the_cpu_or_is_named(monkeypatch, caplog):
    """Tensors on the meta device refuse to mix with the CPU's, as a GPU's do."""
    monkeypatch.setattr("nucfl.models.placing.choose_device", lambda name: torch.device("meta"))

    def place(name, asked):
        return place_network(partial(Network, name, (4,), 3), name, (4,), asked).device.type

    assert place("toys:small", "auto") == "meta" and not caplog.text
    assert place(f"{__name__}:HoldsAPlainTensor", "auto") == "cpu" and "offsets" in caplog.text
    with pytest.raises(InputError, match="tensor offsets stays on the CPU"):
        place(f"{__name__}:HoldsAPlainTensor", "cuda")
