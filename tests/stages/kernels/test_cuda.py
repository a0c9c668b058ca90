"""The CUDA path: first the checks that need no GPU, then those that need one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import spikeline
from spikeline.core.events import ProgressEvent
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.self_test import describe_failures, simulate_spikes
from spikeline.stages.runtime import cuda_graphs
from tests.support import network_stages
from tests.support.emulated_gpu import capture_on_cpu
from tests.support.network_stages import (
    NETWORK_STAGES,
    RECONSTRUCTION_OUTPUTS,
    assert_outputs_close,
    compute_psnr,
    make_moving_scene,
    run_network_stages,
)
from tests.support.recordings import read_output

triton = pytest.importorskip("triton")


def test_kernels_match_reference_in_the_interpreter():
    """Runs in a subprocess, because Triton reads TRITON_INTERPRET when it is imported."""
    script = "from tests.stages.kernels.cuda_checks import check_all_kernels; check_all_kernels('cpu')"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[3], check=True)


def test_kernels_compile_for_hopper(tmp_path, monkeypatch):
    """The interpreter accepts much code that the compiler rejects."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from tests.stages.kernels import cuda_checks

    def compile_without_launch(kernel, *arguments, enable_fp_fusion, **_):
        assert enable_fp_fusion  # its default differs between Triton versions
        types, constants = {}, {}
        for parameter, value in zip(kernel.params, arguments, strict=True):
            is_constant = parameter.is_constexpr or value is None
            types[parameter.name] = "constexpr" if is_constant else mangle_type(value)
            constants |= {parameter.name: value} if is_constant else {}
        source, options = triton.compiler.ASTSource(kernel, types, constants), {"enable_fp_fusion": enable_fp_fusion}
        assert triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["cubin"]
        compiled_names.add(kernel.__name__)

    compiled_names = set()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.JITFunction, "run", compile_without_launch)
    monkeypatch.setattr(cuda_checks, "assert_close", lambda *_, **__: None)
    cuda_checks.check_all_kernels("cpu")
    assert len(compiled_names) == 9


@pytest.mark.parametrize("name", NETWORK_STAGES)
def test_tensors_stay_on_the_device_in_the_selected_precision(name, monkeypatch):
    """Meta tensors have no values, but like CUDA tensors they cannot be combined with CPU tensors."""

    def check_and_quantize(readouts, values, kind):
        assert values.is_meta
        assert values.dtype == torch.float32
        return Frames(readouts, values.to(getattr(torch, kind.dtype)), kind)

    monkeypatch.setattr(Frames, "quantise", check_and_quantize)
    monkeypatch.setattr(torch.Tensor, "nonzero", lambda mask: mask.new_zeros(3, 2, dtype=torch.int64))  # needs values
    stage, (spikes, _), readouts = NETWORK_STAGES[name](), make_moving_scene(61, 10, 20), range(20, 41, 20)
    assert stage.setup("meta") == {"precision": "float16"}
    edges = {"spikes": spikes, "intervals": Intervals(spikes.readouts, spikes)}
    for port, kind in stage.inputs.items():
        shape = (2, 10, 20, 2) if kind.components else (2, 10, 20)
        edges.setdefault(port, Frames(readouts, np.zeros(shape, kind.dtype), kind))
    inputs, state = {port: edges[port] for port in stage.inputs}, {}
    for _ in range(2):
        assert stage.run(readouts, **inputs, **({"state": state} if stage.stateful else {})).codes.is_meta
        assert all(value.dtype == torch.float32 for value in state.values())
        state = {key: np.zeros(value.shape, np.float32) for key, value in state.items()}


@pytest.mark.parametrize("backward", [False, True])
def test_graph_replay_matches_eager_calls(backward, monkeypatch):
    """Like a CUDA graph, `capture_on_cpu` reads and writes only the tensors that it was captured with."""
    captures = []

    def capture(function):
        captures.append(function)
        return capture_on_cpu(function)

    def get_loaded_stage(name, *_):
        if name not in stages:
            stages[name] = NETWORK_STAGES[name](
                precision="float32", **({} if name == "initial" else {"backward": backward})
            )
            stages[name].setup("cpu")
        return stages[name]

    stages, (spikes, _) = {}, make_moving_scene(141, 18, 30)
    monkeypatch.setattr(network_stages, "get_loaded_stage", get_loaded_stage)
    expected = run_network_stages(spikes, RECONSTRUCTION_OUTPUTS, images_per_chunk=4)
    monkeypatch.setattr(cuda_graphs, "capture_cuda_graph", capture)
    for name in ("flow", "image"):
        stages[name]._cuda_graph_step.enabled = True
    assert_outputs_close(run_network_stages(spikes, RECONSTRUCTION_OUTPUTS, images_per_chunk=4), expected)
    assert len(captures) == 2
    assert [stage.get_graph_failure() for stage in stages.values()] == [None] * 3


TF32_SCRIPT = """
import torch
from spikeline.stages.runtime.inference_runner import _deterministic_cudnn

def get_settings():
    backends = torch.backends
    return backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision, backends.cudnn.deterministic

for statement in (
    "pass",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.cudnn.allow_tf32 = True; torch.set_float32_matmul_precision('high')",
):
    exec(statement)
    before = get_settings()
    with _deterministic_cudnn():
        assert "tf32" not in get_settings() and torch.backends.cudnn.deterministic, statement
    assert get_settings() == before, statement
"""


def test_tf32_is_disabled_during_inference_and_restored():
    """Runs in a subprocess, because the settings are global."""
    subprocess.run([sys.executable, "-c", TF32_SCRIPT], cwd=Path(__file__).parents[3], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", NETWORK_STAGES)
def test_self_test_disables_no_kernel_on_a_gpu(name, precision):
    stage = NETWORK_STAGES[name](precision=precision)
    assert stage.setup("cuda")["disabled_kernels"] == [], describe_failures({name: stage})


FAULT_SCRIPT = """
import sys, torch, spikeline
from spikeline.stages.learned.flow import Flow

{}
spikeline.run("reconstruct", sys.argv[1], sys.argv[2], device="cuda", executor="local")
"""
INVALID_CAPTURE = "step = Flow.step; Flow.step = lambda self, *x: (x[0].sum().item(), step(self, *x))[1]"
LIMIT_GPU_MEMORY = """
total = torch.cuda.mem_get_info()[1]
torch.cuda.set_per_process_memory_fraction(min(1.0, 3.3e9 / total))
torch.cuda.mem_get_info = lambda: (3.3e9, 4e9)
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("statements", "compiler", "size", "notice"),
    [
        ("", "/bin/false", (45, 70), "using plain torch"),
        (INVALID_CAPTURE, None, (45, 70), "the CUDA graph of flow"),
        (LIMIT_GPU_MEMORY, None, (1000, 1000), ""),
    ],
    ids=["no compiler", "failed capture", "4 GB"],
)
def test_gpu_output_is_unchanged_after_a_real_fault(statements, compiler, size, notice, tmp_path):
    np.save(recording := tmp_path / "clip.npy", simulate_spikes(201, *size).numpy())
    environment = os.environ | ({"CC": compiler, "TRITON_CACHE_DIR": str(tmp_path / "cache")} if compiler else {})
    command = [sys.executable, "-c", FAULT_SCRIPT.format(statements), recording, tmp_path / "faulty"]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert notice in result.stderr
    spikeline.run("reconstruct", recording, tmp_path / "normal", device="cuda", executor="local")
    assert compute_psnr(read_output(tmp_path / "faulty", "image"), read_output(tmp_path / "normal", "image")) > 55


@pytest.mark.gpu
def test_kernels_match_reference_on_a_gpu():
    from tests.stages.kernels.cuda_checks import check_all_kernels

    check_all_kernels("cuda")


@pytest.mark.gpu
def test_gpu_matches_cpu_and_is_deterministic():
    spikes, _ = make_moving_scene(393, 45, 70)
    expected = run_network_stages(spikes)
    assert_outputs_close(run_network_stages(spikes, images_per_chunk=5, device="cuda"), expected)
    float16_outputs, repeated_outputs = (run_network_stages(spikes, precision="auto", device="cuda") for _ in range(2))
    assert compute_psnr(float16_outputs["image"], expected["image"]) > 55
    assert np.abs(float16_outputs["saliency"] - expected["saliency"]).mean() < 0.05
    for name in RECONSTRUCTION_OUTPUTS:
        assert np.array_equal(float16_outputs[name], repeated_outputs[name]), name


@pytest.mark.gpu
@pytest.mark.parametrize("graph", ["full", "reconstruct-two-way"])
def test_concurrent_gpu_networks_match_cpu_and_resume_bit_exactly(graph, tmp_path):
    def compute_images(name, **options):
        spikeline.run(graph, recording, tmp_path / name, size="70x45", chunk=60, executor="local", **options)
        return read_output(tmp_path / name, "image")

    def interrupt(event):
        if isinstance(event, ProgressEvent) and event.done > event.total / 3:
            raise KeyboardInterrupt

    np.save(recording := tmp_path / "clip.npy", make_moving_scene(901, 45, 70)[0].numpy())
    with pytest.raises(KeyboardInterrupt):
        compute_images("resumed", device="cuda", listener=interrupt)
    uninterrupted = compute_images("whole", device="cuda")
    assert np.array_equal(compute_images("resumed", device="cuda"), uninterrupted)
    assert compute_psnr(uninterrupted, compute_images("cpu", device="cpu", precision="float32")) > 55
