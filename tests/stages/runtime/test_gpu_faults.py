"""Injects each GPU fault into an emulated GPU, and checks that the run produces the CPU's images."""

from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from spikeline import SpikelineError
from spikeline.api import diagnostics
from spikeline.core.events import NoticeEvent
from spikeline.errors import ResourceError
from spikeline.pipeline.execution.worker_pool import WorkerPool
from spikeline.pipeline.planning.placement import NodeResources, WorkerSpec
from spikeline.stages.kernels import dispatch, verification
from spikeline.stages.learned.initial import Initial
from spikeline.stages.learned.transfer import Transfer
from spikeline.stages.networks import weights
from spikeline.stages.networks.settings import ClipSettings
from spikeline.stages.runtime import device as runtime_device
from spikeline.stages.runtime import gpu_devices
from spikeline.stages.runtime.conv_fusion import FusedConv
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.commit_record import read_record
from tests.support.emulated_gpu import EmulatedGpu, capture_on_cpu
from tests.support.network_stages import compute_psnr
from tests.support.recordings import make_spikes, read_output, run_pipeline, write_dat

OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 20.00 MiB."
# Stores record these names in the parameter `disabled_kernels`. A renamed kernel would be enabled again on resume.
KERNEL_NAMES = {
    "compute_intervals",
    "average_along_trajectories",
    "concat_space_to_depth",
    "warp_image",
    "warp_channels",
    "look_up_correlations",
    "compute_moments",
    "solve_lucas_kanade",
    "generate_spikes",
}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return write_dat(tmp_path_factory.mktemp("recording") / "clip.dat", make_spikes(141))


@pytest.fixture(scope="module")
def expected_images(recording):
    run_pipeline("reconstruct", recording, recording.with_name("cpu.zarr"), device="cpu", precision="float32")
    return read_output(recording.with_name("cpu.zarr"), "image")


@pytest.fixture
def gpu(monkeypatch, expected_images):
    emulated = EmulatedGpu(monkeypatch)
    yield emulated
    emulated.restart_process()


@pytest.fixture
def run_and_check(recording, expected_images, tmp_path):
    """Return a function that runs a graph, checks its images, and returns the GPU notices and the commit record."""

    def run_graph(graph="reconstruct", store=tmp_path / "out.zarr", **options):
        events = []
        run_pipeline(graph, recording, store, precision="float32", chunk=60, listener=events.append, **options)
        assert compute_psnr(read_output(store, "image"), expected_images) > 70
        notices = [event.text for event in events if isinstance(event, NoticeEvent)]
        gpu_notices = [text for text in notices if "GPU" in text or "plain torch" in text]
        return gpu_notices, read_record(Location.from_path(store / "clip/image"))

    return run_graph


def make_raising_function(error):
    def raise_error(*_):
        raise error

    return raise_error


def test_working_gpu_uses_every_kernel_without_a_notice(gpu, run_and_check, recording):
    """This also pins the stored kernel names."""
    notices, record = run_and_check("full")
    assert (notices, record.device, gpu.launched_kernels) == ([], "cuda", KERNEL_NAMES)
    assert record.resolved_params["image"] == {"precision": "float32", "batch_size": 16, "disabled_kernels": []}
    assert (
        record.fingerprint
        == read_record(Location.from_path(recording.with_name("cpu.zarr") / "clip/image")).fingerprint
    )


def test_subclip_design_uses_its_own_kernels(gpu, recording, tmp_path):
    settings = ClipSettings(width=16, encoder_blocks=1, decoder_blocks=1)
    weights.save_weights(Initial().build(settings), settings, path := tmp_path / "initial.safetensors")
    run_pipeline("reconstruct", recording, tmp_path / "out.zarr", save=["initial"], set={"initial.weights": path})
    assert gpu.launched_kernels - KERNEL_NAMES == {"compute_subclip_features", "warp_packed_features"}


def test_stage_identity_excludes_batch_size_and_disabled_kernels():
    assert Initial(batch_size=1, disabled_kernels=["warp_image"]).identity().keys() == {"weights", "precision"}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"models": [("Tesla V100", (7, 0))]}, r"Tesla V100.*compute capability is 7\.0.*sm_75"),
        ({"driver_version": 12_040}, r"Emulated H100.*supports CUDA 12\.4.*needs CUDA 13\.2"),
        ({"init_status": 803}, "driver failed to initialize, with CUDA error 803"),
        ({"free_bytes": 50e6}, "Emulated H100.*has 50.* MB of memory free, and the run needs about"),
    ],
)
def test_unusable_gpu_is_reported_and_only_auto_falls_back_to_cpu(gpu, run_and_check, fault, cause):
    vars(gpu).update(fault)
    with pytest.raises(SpikelineError, match=f"`device='cuda'`: .*{cause}") as error_info:
        run_and_check(device="cuda")
    notices, record = run_and_check()
    problem = str(error_info.value).removeprefix("`device='cuda'`: ")
    assert notices == [f"{problem}; running on the CPU"]
    assert record.device == "cpu"


@pytest.mark.parametrize(
    "convolve", [make_raising_function(RuntimeError("cuDNN error")), None], ids=["raises", "gives NaN"]
)
def test_run_falls_back_to_cpu_if_plain_torch_fails_on_the_gpu(gpu, run_and_check, monkeypatch, convolve):
    original_convolve = FusedConv.convolve  # the CPU's convolutions override it
    monkeypatch.setattr(
        FusedConv, "convolve", convolve or (lambda *arguments: original_convolve(*arguments) * torch.nan)
    )
    (notice,), record = run_and_check()
    assert ("cuDNN error" if convolve else "NaN") in notice
    assert record.device == "cpu"


def test_startup_failure_with_overwrite_preserves_existing_output(gpu, run_and_check, tmp_path):
    run_and_check(device="cpu")
    before = read_output(tmp_path / "out.zarr", "image")
    gpu.free_bytes = 1e6
    with pytest.raises(SpikelineError, match="not usable"):
        run_and_check(device="cuda", overwrite=True, set={"flow.iterations": 1})
    np.testing.assert_array_equal(read_output(tmp_path / "out.zarr", "image"), before)


@pytest.mark.parametrize(
    ("capabilities", "usable_count"), [([(8, 9), (12, 1)], 2), ([(9, 0), (6, 1)], 1), ([(10, 0), (9, 0)], 0)]
)
def test_only_gpus_that_torch_was_built_for_are_counted(gpu, capabilities, usable_count):
    gpu.models = [("Model", capability) for capability in capabilities]
    assert gpu_devices.count_usable_gpus() == usable_count


def test_training_does_not_select_an_unusable_gpu(gpu, caplog):
    assert runtime_device.resolve_device("auto") == "cuda"
    gpu.models = [("Tesla V100", (7, 0))]
    assert runtime_device.resolve_device("auto") == "cpu"
    assert "Tesla V100" in caplog.text
    with pytest.raises(SpikelineError, match="Tesla V100"):
        runtime_device.resolve_device("cuda")


def test_training_and_runs_report_a_missing_gpu_with_the_same_message(gpu, run_and_check, monkeypatch):
    gpu.models = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ResourceError, match="no CUDA GPU is available") as run_error:
        run_and_check(device="cuda")
    with pytest.raises(ResourceError) as training_error:
        runtime_device.resolve_device("cuda")
    assert str(training_error.value) == str(run_error.value)


@pytest.mark.parametrize(("major", "expected"), [(7, False), (8, True)])
def test_bfloat16_counts_as_native_from_compute_capability_8(gpu, monkeypatch, major, expected):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    assert runtime_device.has_native_bfloat16("cuda") is expected


def test_worker_pool_excludes_worker_with_unusable_gpu():
    outcomes = iter([gpu_devices.UnusableGpuError("the GPU on a is not usable"), None])

    def start_worker(worker_spec):
        startup_future, error = Future(), next(outcomes)
        startup_future.set_exception(error) if error else startup_future.set_result({"host": worker_spec.node.id})
        return SimpleNamespace(startup_future=startup_future, close=lambda: None)

    events = []
    pool = WorkerPool(
        [WorkerSpec("", NodeResources(host, 8, 1, 10**10), 1, 8) for host in "ab"], start_worker, events.append
    )
    pool.start()
    assert [worker.description["host"] for worker in pool.workers] == ["b"]
    assert events == [NoticeEvent("the GPU on a is not usable; not using it")]


def test_without_a_c_compiler_plain_torch_runs_on_the_gpu(gpu, run_and_check):
    gpu.kernel_faults = dict.fromkeys(KERNEL_NAMES, make_raising_function(RuntimeError("Failed to find C compiler.")))
    (notice,), record = run_and_check()
    assert notice.count("Failed to find C compiler") == 1
    assert (record.device, set(record.resolved_params["image"]["disabled_kernels"])) == (
        "cuda",
        KERNEL_NAMES - {"generate_spikes"},
    )


def test_plain_torch_replaces_the_real_kernels_where_triton_cannot_launch(gpu, run_and_check, monkeypatch):
    monkeypatch.setattr(dispatch, "run_verified", verification.run_verified)
    (notice,), record = run_and_check()
    assert "using plain torch" in notice
    assert set(record.resolved_params["image"]["disabled_kernels"]) == KERNEL_NAMES - {"generate_spikes"}


def corrupt_last_element(result):
    corrupted = (result[0] if isinstance(result, tuple) else result).clone()
    corrupted[(-1,) * corrupted.ndim] += 0.5
    return (corrupted, *result[1:]) if isinstance(result, tuple) else corrupted


@pytest.mark.parametrize(
    "faults",
    [
        dict.fromkeys(
            ["compute_intervals", "warp_image", "look_up_correlations", "solve_lucas_kanade"], corrupt_last_element
        ),
        {
            "average_along_trajectories": corrupt_last_element,
            "warp_channels": lambda x: x * 1.01,
            "compute_moments": lambda x: x * torch.nan,
            "generate_spikes": lambda x: x.flip(-1),
        },
    ],
    ids=["one element", "every element"],
)
def test_only_incorrect_kernels_are_disabled(gpu, run_and_check, faults):
    gpu.kernel_faults = faults
    (notice,), record = run_and_check("full" if "generate_spikes" in faults else "reconstruct")
    assert all(name in notice for name in faults)
    assert record.resolved_params["image"]["disabled_kernels"] == sorted(faults)


def capture_without_replay(function):
    """Emulate a graph whose results are correct only for the captured inputs."""
    return lambda: None, function()


@pytest.mark.parametrize(
    "capture",
    [make_raising_function(RuntimeError("operation not permitted when stream is capturing")), capture_without_replay],
)
def test_failing_or_incorrect_cuda_graph_is_disabled(gpu, run_and_check, capture):
    gpu.capture = capture
    (notice,), record = run_and_check()
    assert "the CUDA graph of flow" in notice
    assert "the CUDA graph of image" in notice
    assert record.resolved_params["image"]["disabled_kernels"] == ["cuda_graph"]


def test_cuda_graph_that_fails_after_the_self_test_is_disabled(gpu, run_and_check, caplog):
    def capture(function):
        replay, results = capture_on_cpu(function)
        if results[0].shape[-1] != 56:  # the self-test's padded width
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)
        return replay, results

    gpu.capture = capture
    _, record = run_and_check()
    assert "in place of a CUDA graph" in caplog.text
    assert record.resolved_params["image"]["disabled_kernels"] == ["cuda_graph"]


def test_low_gpu_memory_selects_batch_size_1(gpu, run_and_check):
    gpu.free_bytes = 400e6
    _, record = run_and_check()
    assert record.device == "cuda"
    assert record.resolved_params["image"] == {
        "precision": "float32",
        "batch_size": 1,
        "disabled_kernels": ["cuda_graph"],
    }


@pytest.mark.parametrize("graph", ["full", "reconstruct-two-way"])
def test_default_chunks_of_1000x1000_frames_fit_a_4_gb_gpu(gpu, monkeypatch, tmp_path, graph):
    with (recording := tmp_path / "large.dat").open("wb") as file:
        file.truncate(20_000 * 125_000)  # sparse
    gpu.free_bytes = 3.3e9
    monkeypatch.setattr(Initial, "setup", make_raising_function(SpikelineError("planned")))
    with pytest.raises(SpikelineError, match="planned"):
        run_pipeline(
            graph, recording, tmp_path / "out.zarr", size="1000x1000", insist=True, device="cuda", memory="64GB"
        )


def inject_out_of_memory(monkeypatch, condition):
    """Make `Transfer.run` raise after it has advanced its state through a chunk, if `condition(stage, readouts)`."""
    original_run = Transfer.run

    def run_or_raise(stage, readouts, **inputs):
        result = original_run(stage, readouts, **inputs)
        if condition(stage, readouts):
            raise torch.OutOfMemoryError(OUT_OF_MEMORY)
        return result

    monkeypatch.setattr(Transfer, "run", run_or_raise)


def test_out_of_memory_chunk_is_retried_with_smaller_batches(gpu, run_and_check, monkeypatch):
    failures = []

    def should_fail(stage, readouts):
        failures.append(readouts[0] > 60 and stage.get_gpu_choices()["batch_size"] > 1)
        return failures[-1]

    inject_out_of_memory(monkeypatch, should_fail)
    run_and_check()
    assert sum(failures) == 1


def test_out_of_memory_preserves_commits_and_resume_uses_the_same_kernels(gpu, run_and_check, monkeypatch, tmp_path):
    gpu.kernel_faults = {"warp_image": corrupt_last_element}
    run_and_check(store=tmp_path / "uninterrupted.zarr")
    with monkeypatch.context() as patch:
        inject_out_of_memory(patch, lambda _, readouts: readouts[0] > 60)
        with pytest.raises(SpikelineError, match=r"the GPU ran out of memory.*the same command resumes") as error_info:
            run_and_check()
    assert "Traceback" not in str(error_info.value)
    assert len(read_record(Location.from_path(tmp_path / "out.zarr/clip/image")).committed_items) == 3
    gpu.restart_process()
    gpu.kernel_faults = {"warp_image": lambda x: x * (1 + 2e-4)}  # passes the self-test, and rounds differently
    run_and_check()
    np.testing.assert_array_equal(
        *(read_output(tmp_path / name, "image") for name in ("out.zarr", "uninterrupted.zarr"))
    )


@pytest.mark.parametrize("has_compiler", [True, False])
def test_doctor_reports_each_gpu_the_self_test_and_a_speed(gpu, monkeypatch, has_compiler):
    monkeypatch.setattr(diagnostics, "FRAME_SIZE", (32, 24))
    monkeypatch.setattr(diagnostics, "GPU_WORKLOAD", (2, 6))
    monkeypatch.setattr(runtime_device, "get_fastest_precision", lambda _: "float32")
    gpu.models.append(("Tesla V100", (7, 0)))
    gpu.kernel_faults = (
        {} if has_compiler else {"warp_image": make_raising_function(RuntimeError("Failed to find C compiler."))}
    )
    text = "\n".join(diagnostics.diagnose_installation("auto"))
    assert f"torch {torch.__version__.partition('+')[0]}" in text
    assert "GPU 0 (Emulated H100) is usable" in text
    assert "GPU 1 (Tesla V100) is not usable" in text
    assert ("self-test  passed" if has_compiler else "Failed to find C compiler") in text
    speed_line = text.splitlines()[-1]
    assert float(speed_line.split()[1].replace(",", "")) > 0
    assert speed_line.endswith("on the GPU")
