"""Time Spike-Zoo 0.2.3.7 in its own environment, and print seconds per read-out as JSON: peer.py CLIP.dat

The networks have random weights and get clips that are already in memory; only `tfp` and `tfi` include loading.
"""

import importlib
import importlib.util
import json
import sys
import time
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F

PACKAGE_DIRECTORY = Path(importlib.util.find_spec("spikezoo").origin).parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def import_peer_module(name):
    """Import a Spike-Zoo module. Some of its networks import sibling modules as top-level ones."""
    sys.path.insert(0, str(PACKAGE_DIRECTORY.joinpath(*name.split(".")[:2])))
    return importlib.import_module(f"spikezoo.{name}")


def measure_best_seconds(function, budget_seconds=4.0):
    """Return the shortest time of as many calls of `function` as fit in `budget_seconds`."""
    times = []
    while sum(times) < budget_seconds and len(times) < 20:
        start_time = time.perf_counter()
        function()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start_time)
    return min(times)


@torch.inference_mode()
def main(file):
    # Bypass the packages' __init__ modules, which import every metric and data set.
    for name in ("spikezoo", "spikezoo.utils"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(PACKAGE_DIRECTORY.joinpath(*name.split(".")[1:]))]
    if DEVICE == "cpu":
        torch.Tensor.cuda = lambda self, *_, **__: self  # STIR calls it whatever the device
    load_dat = importlib.import_module("spikezoo.utils.spike_utils").load_vidar_dat
    spikes = load_dat(file, 250, 400, out_format="tensor")[None].to(DEVICE)

    def run_classic_model(model):
        model.device = DEVICE
        loaded = load_dat(file, 250, 400, out_format="tensor")[None].to(DEVICE)
        return [model(loaded[:, start : start + 41]) for start in range(0, loaded.shape[1] - 40, 20)]

    seconds = {}
    for name, model in (
        ("tfp", import_peer_module("archs.tfp.nets").TFPModel()),
        ("tfi", import_peer_module("archs.tfi.nets").TFIModel()),
    ):
        seconds[name] = measure_best_seconds(lambda model=model: run_classic_model(model), 2) / spikes.shape[1]

    def pad_clip(height):
        return F.pad(spikes[:, :41], (0, 0, 0, height - 250))

    intervals = dict.fromkeys(("dsft11", "dsft12", "dsft21", "dsft22"), pad_clip(252) * 3 + 1)
    networks = {
        "base CNN": (import_peer_module("archs.base.nets").BaseNet(), pad_clip(250)),
        "STIR": (import_peer_module("archs.stir.models.networks_STIR").STIR(spike_dim=41), pad_clip(256)),
        "Spk2ImgNet": (import_peer_module("archs.spk2imgnet.nets").SpikeNet(), pad_clip(252)),
        "BSF": (
            import_peer_module("archs.bsf.models.bsf.bsf").BSF(spike_dim=41),
            {"dsft_dict": intervals, "spikes": pad_clip(252)},
        ),
        "WGSE": (import_peer_module("archs.wgse.dwtnets").Dwt1dResnetX_TCN(), pad_clip(250)),
    }
    for name, (network, network_input) in networks.items():
        network.to(DEVICE).eval()
        seconds[name] = (
            measure_best_seconds(lambda network=network, network_input=network_input: network(network_input)) / 20
        )
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1])
