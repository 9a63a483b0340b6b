"""The GPU code paths, on a strict fake device and, if one is available, on a CUDA device."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from binexp.binarizers import BINARIZERS
from binexp.neighbors.euclidean import find_nearest_rows
from binexp.nn.layers import make_generator
from binexp.options import COMPACT_EMBEDDERS
from binexp.sweep.resources import ComputeConfig, ExecutionOptions

CPU = torch.device("cpu")
FAKE_DEVICE = torch.device("meta")
RUN_COMMAND = "run --data log.csv --target click --probe buy --set encoder.epochs=2 --set epochs=2"
DEVICE_METHOD_NAMES = [name for name, method in BINARIZERS.items() if method.uses_device]
# The minimum ratio of a run's BSS to its BSS on the CPU. A CUDA generator draws different random
# numbers, so the two differ as runs with different seeds do.
MIN_BSS_RATIO = 0.7


class FakeDeviceGenerator(torch.Generator):
    """A CPU generator that records whether it was created for `FAKE_DEVICE`."""

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self.is_on_fake_device = torch.device(device) == FAKE_DEVICE
        return self

    def __init__(self, device="cpu"):
        pass


def is_on_fake_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_fake_device", False)


def find_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def mark_on_fake_device(result):
    """Mark the storage of every tensor in `result`, and return `result`."""
    for tensor in find_tensors(tuple(result) if isinstance(result, tuple) else result):
        tensor.untyped_storage().is_on_fake_device = True
    return result


def convert_tensor(tensor, destination):
    """Emulate `tensor.to(destination)`, where `destination` is a dtype, a device or a tensor."""
    is_source_on_device = is_on_fake_device(tensor)
    if isinstance(destination, torch.dtype):
        dtype = destination
        is_result_on_device = is_source_on_device
    elif isinstance(destination, torch.Tensor):
        dtype = destination.dtype
        is_result_on_device = is_on_fake_device(destination)
    else:
        dtype = tensor.dtype
        is_result_on_device = destination == FAKE_DEVICE
    result = tensor.to(dtype, copy=is_result_on_device != is_source_on_device)
    return mark_on_fake_device(result) if is_result_on_device else result


def assert_valid_device_call(name, args, tensors):
    """Reject what CUDA would, for a call of function `name` with a tensor on the fake device."""
    assert name not in ("numpy", "__array__"), "only a CPU tensor converts to a numpy array"
    if name in ("copy_", "__set__"):
        return
    if name in ("__getitem__", "__setitem__") and is_on_fake_device(args[0]):
        tensors = find_tensors(args[2:])  # The indices may be on the CPU.
    cpu_operands = [tensor for tensor in tensors if tensor.dim() and not is_on_fake_device(tensor)]
    assert not cpu_operands, f"{name} has operands on different devices"


class FakeDeviceMode(TorchFunctionMode):
    """Computes on the CPU, but tracks the tensors on `FAKE_DEVICE` and applies the CUDA rules."""

    matmul_count = 0  # of the matrix products on the fake device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__name__
        if name == "__get__":  # a property of a tensor
            name = function.__self__.__name__
        tensors = find_tensors((args, kwargs))
        is_on_device = any(map(is_on_fake_device, tensors))
        if tensors and name == "device":
            return FAKE_DEVICE if is_on_device else CPU
        if tensors and name == "is_cpu":
            return not is_on_device
        if name == "to":
            return convert_tensor(*args, **kwargs)
        if name == "cpu":
            return convert_tensor(args[0], CPU)
        if is_on_device:
            assert_valid_device_call(name, args, tensors)
        if kwargs.get("device") is not None:
            is_on_device = torch.device(kwargs["device"]) == FAKE_DEVICE
            kwargs["device"] = "cpu"
        if generator := kwargs.get("generator"):
            is_generator_on_device = getattr(generator, "is_on_fake_device", False)
            assert is_generator_on_device == is_on_device, f"{name} got another device's generator"
        if is_on_device and name in ("matmul", "addmm"):
            self.matmul_count += 1
        result = function(*args, **kwargs)
        return mark_on_fake_device(result) if is_on_device and name != "copy_" else result


@pytest.fixture(params=["fake", "cuda"])
def run_on_device(request, run_cli, monkeypatch):
    """Return a function that runs a CLI command on the fake device or on CUDA."""

    def run_on_fake_device(command):
        config = ComputeConfig(1, FAKE_DEVICE.type)
        with monkeypatch.context() as patch, FakeDeviceMode() as mode:
            patch.setattr(torch, "Generator", FakeDeviceGenerator)
            patch.setattr(
                ExecutionOptions, ExecutionOptions.get_compute_config.__name__, lambda *_: config
            )
            run_cli(f"{command} --jobs 1")
        assert mode.matmul_count > 50

    if request.param == "fake":
        return run_on_fake_device
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return lambda command: run_cli(f"{command} --device cuda")


@pytest.fixture
def run_on_cpu_and_device(run_cli, list_runs, run_on_device):
    """Return a function that runs a sweep twice, and returns its (CPU run, device run) pairs."""

    def run_twice(command):
        run_cli(f"{command} --device cpu --jobs 1")
        cpu_runs = list_runs()
        run_on_device(f"{command} --force")
        return list(zip(cpu_runs, list_runs()[len(cpu_runs) :], strict=True))

    return run_twice


@pytest.mark.usefixtures("click_frame")
def test_device_scores_match_cpu_scores(run_on_cpu_and_device):
    run_pairs = run_on_cpu_and_device(
        "run --data log.csv --target click --probe buy --hashes 64 --retrieval "
        "--method float,offset,pq"
    )

    assert len(run_pairs) == 4
    for cpu_run, device_run in run_pairs:
        for field in ("test_bss", "test_bss.buy", "recall_10_at_100", "map"):
            assert device_run[field] == pytest.approx(cpu_run[field], abs=0.06)


@pytest.mark.parametrize(
    "flags",
    [
        f"--embedder {','.join(COMPACT_EMBEDDERS)} --budget 1 --set dhe.side=user:price",
        "--pretrain scarf --set scarf.epochs=1 --set encoder.preset=none,scarf",
        "--objective prototypes --also-target site,day --set encoder.output_width=8",
        "--hidden 0,8 --teacher labels,dense --set encoder.dropout=0.1",
        "--holdout 0.4 --method float,lsh --set bias=true,false",
        "--method distil --set distil.learn=neighbours --set distil.epochs=1 --set distil.hidden=8",
        "--method ste --set ste.joint=true --set ste.epochs=1",
        f"--method {','.join(DEVICE_METHOD_NAMES)} --hashes 16 --set dh.supervised=true,false "
        "--set bdnn.supervised=true,false "
        + " ".join(f"--set {name}.epochs=1" for name in DEVICE_METHOD_NAMES),
    ],
    ids=["embedders", "scarf", "prototypes", "heads", "holdout", "neighbors", "joint", "methods"],
)
def test_device_stages_reach_cpu_skill(click_frame, run_on_cpu_and_device, flags):
    users = [f"u{index}" for index in range(len(click_frame))]
    click_frame.assign(user=users).to_csv("log.csv", index=False)
    min_count = 1 if "embedder" in flags else 3

    run_pairs = run_on_cpu_and_device(f"{RUN_COMMAND} --set encoder.min_count={min_count} {flags}")

    assert run_pairs
    for cpu_run, device_run in run_pairs:
        assert device_run["status"] == "done"
        assert device_run["train_bss"] > 0.05
        assert device_run["train_bss"] > MIN_BSS_RATIO * cpu_run["train_bss"]


def test_device_runs_hidden_layers_and_user_baseline(list_runs, run_on_device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3_000, 4)).astype(np.float32)
    probabilities = 1 / (1 + np.exp(-4 * x[:, 0] * x[:, 1]))
    y = (rng.random((2, len(x))) < probabilities).astype(int)
    np.save("x.npy", x)
    pd.DataFrame({"y": y[0], "probe": y[1], "p": probabilities}).to_parquet("labels.parquet")

    run_on_device("run --data x.npy --labels labels.parquet --target y --probe probe --baseline p")

    _, control_run, code_run = list_runs()
    assert control_run["kept"] > 0.95
    assert control_run["kept.probe"] == pytest.approx(1, abs=1e-3)
    assert code_run["kept"] > 0.7


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_exact_search_ignores_callers_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    vectors = torch.randn(21_000, 128, generator=make_generator("test", 0)).cuda()
    database, queries = vectors.split(20_000)
    expected = torch.cdist(queries.double(), database.double()).topk(10, largest=False).indices

    with ComputeConfig(1, "cuda").activate():
        actual = find_nearest_rows(queries, database, 10)

    assert (actual != expected).sum() <= 4  # float32 may swap two near ties.


@pytest.mark.parametrize(("row_count", "expected"), [(1_000, "cpu"), (1_000_000, "cuda")])
def test_default_device_is_cuda_except_for_small_tables(monkeypatch, row_count, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    dataset_info = {"rows": {"train": row_count}, "columns": [{}] * 10}

    assert ExecutionOptions().get_compute_config(dataset_info).device == expected


def test_run_rejects_missing_device(run_cli):
    assert "finds no device cuda:99" in run_cli("run --device cuda:99", status=2).stderr
