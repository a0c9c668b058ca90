"""Converts the weights of the reference outputs to the keys and channel order of spikeline's modules."""

import re

import torch
from safetensors.torch import load_file

from spikeline.stages.networks import weights
from tests.support.network_stages import NETWORK_STAGES

KEY_PREFIX_RENAMES = {
    "initial": {"encode": "encoder.layers", "decode": "decoder"}
    | {f"align.estimate.{n}": f"alignment.estimate.{n - 2}" for n in range(2, 6)},
    "flow": {f"encoder.{n}": f"encoder.layers.{max(0, n - 1)}" for n in range(8)}
    | {"gates": "gru.gates", "candidate": "gru.candidate"}
    | {
        f"{old}.{2 * n}": f"{new}.{n}"
        for old, new in {"motion": "motion_encoder", "head": "step", "blend": "upsampler.weigh"}.items()
        for n in range(2)
    },
    "transfer": {f"flow_head.weigh.{n}": f"flow_head.weigh.{n - 1}" for n in (2, 3)},
}
# The parameters of the layers whose inputs, or whose outputs, are in `space_to_depth` layout.
PACKED_INPUT_PATTERN = r"(encoder.layers.(0|\d.first)|alignment.from_\w+|fuse.0|stem).weight"
PACKED_OUTPUT_PATTERN = r"(encoder.layers.(0|\d.second)|alignment.estimate.3|fuse.7).(weight|bias)"


def convert_reference_weights(source_directory, output_directory):
    """Write NETWORK.safetensors for each stage to `output_directory`, and return that directory."""
    ssmt = load_file(source_directory / "ssmt.safetensors")
    tensors = {name: _rename_ssmt_keys(ssmt, name) for name in KEY_PREFIX_RENAMES}
    tensors["saliency"] = dict(_convert_saliency_tensors(load_file(source_directory / "saliency.safetensors")))
    initial = tensors["initial"]
    initial["alignment.from_middle.bias"] = initial.pop("align.estimate.0.bias")
    parts = zip(("side", "middle", "guides"), initial.pop("align.estimate.0.weight").split(64, 1), strict=True)
    initial |= {f"alignment.from_{name}.weight": part for name, part in parts}
    subclip_weights = initial["decoder.0.weight"].split(64, 1)
    initial["decoder.0.weight"] = torch.cat([_reorder_channels(weight, 1) for weight in subclip_weights], 1)
    for stage_class in NETWORK_STAGES.values():
        settings = stage_class.architecture()
        state_dict, network = tensors[settings.network], stage_class().build(settings)
        for key in () if settings.network == "flow" else state_dict:
            for axis, pattern in enumerate((PACKED_OUTPUT_PATTERN, PACKED_INPUT_PATTERN)):
                state_dict[key] = (
                    _reorder_channels(state_dict[key], axis) if re.fullmatch(pattern, key) else state_dict[key]
                )
        network.load_state_dict(state_dict)
        weights.save_weights(network, settings, output_directory / f"{settings.network}.safetensors")
    return output_directory


def _rename_ssmt_keys(tensors, network):
    def rename_key(key):
        old = next((old for old in KEY_PREFIX_RENAMES[network] if key.startswith(f"{old}.")), None)
        return key.replace(old, KEY_PREFIX_RENAMES[network][old], 1) if old else key

    prefix = f"{network}."
    return {rename_key(key.removeprefix(prefix)): value for key, value in tensors.items() if key.startswith(prefix)}


def _convert_saliency_tensors(tensors):
    for key, value in tensors.items():
        if not key.startswith("side") and (match := re.fullmatch(r"(.*)\.([01])\.(\w+)", key)):
            key = f"{match[1]}{'.norm' * int(match[2])}.{match[3]}"
        yield key.replace("refine.", "refinements."), value[:, :, None, None] if key.endswith("gate.weight") else value


def _reorder_channels(tensor, axis):
    """Reorder the channels along `axis` from the order of `pixel_unshuffle` to that of `space_to_depth`."""
    return tensor.index_select(axis, torch.arange(tensor.shape[axis]).view(-1, 4).T.flatten())
