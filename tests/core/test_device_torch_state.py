"""Results do not depend on the calling program's torch settings."""

import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import binexp
from binexp.core.device import use_torch_defaults


@contextmanager
def use_setting(setter, value, default):
    setter(value)
    try:
        yield
    finally:
        setter(default)


SETTING_CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "device_context": lambda: torch.device("meta"),
    "default_device": lambda: use_setting(torch.set_default_device, "meta", None),
    "default_dtype": lambda: use_setting(torch.set_default_dtype, torch.float64, torch.float32),
    "precision": lambda: use_setting(torch.set_float32_matmul_precision, "medium", "highest"),
}


def get_torch_state():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.empty(0).device,
        torch.get_default_device(),
        torch.get_default_dtype(),
        torch.backends.cuda.matmul.fp32_precision == "tf32",
        torch.backends.mkldnn.matmul.fp32_precision == "bf16",
    )


@pytest.mark.parametrize("setting", SETTING_CONTEXTS)
def test_torch_defaults_override_and_restore_setting(setting):
    default_state = get_torch_state()
    with SETTING_CONTEXTS[setting]():
        caller_state = get_torch_state()

        with use_torch_defaults():
            assert get_torch_state() == default_state

        assert get_torch_state() == caller_state != default_state


def test_torch_defaults_hold_until_last_thread_exits():
    entered_event = threading.Event()
    exit_event = threading.Event()

    @use_torch_defaults()
    def hold_defaults():
        entered_event.set()
        exit_event.wait()

    with SETTING_CONTEXTS["default_dtype"]():
        with use_torch_defaults():
            thread = threading.Thread(target=hold_defaults)
            thread.start()
            entered_event.wait()
        dtype_while_held = torch.get_default_dtype()
        exit_event.set()
        thread.join()

        assert dtype_while_held == torch.float32
        assert torch.get_default_dtype() == torch.float64


def test_api_results_ignore_callers_settings(click_frame):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 8))
    y = rng.integers(2, size=len(x))

    def compute_results(directory):
        Path(directory).mkdir()
        ledger = Path(directory, "ledger.sqlite")
        runs = binexp.run(click_frame, target="click", options={"encoder.epochs": 2}, ledger=ledger)
        manifest = binexp.export(runs.id[1], Path(directory, "model"), ledger=ledger)
        estimators = [
            binexp.BinaryCoder("itq", 8),
            binexp.BinaryCoder("ste", 8, options={"epochs": 1}),
        ]
        codes = [estimator.fit_transform(x, y) for estimator in estimators]
        return runs.test_bss.tolist(), manifest["sha256"], codes

    expected = compute_results("defaults")

    with ExitStack() as stack:
        for setting in SETTING_CONTEXTS.values():
            stack.enter_context(setting())
        actual = compute_results("changed")

    np.testing.assert_equal(actual, expected)
