// The controls that select the read-out, and the progress of a run.

import { COLORS, ui, updateChildren } from "./dom.js";
import { NumberField } from "./number_field.js";
import { getItemIndex, getReadout, isUnfinished } from "./outputs.js";
import { getStep, togglePlayback } from "./playback.js";
import { getCurrentReadout, getOutputs, getTimeline, getVisibleOutputs } from "./selection.js";
import { NEWEST, setState, state, subscribe } from "./state.js";

// At the end of an unfinished timeline, the view follows the newest frame.
function seekToItem(itemIndex) {
  const isAtEnd = itemIndex === getTimeline().item_count - 1 && getVisibleOutputs().some(isUnfinished);
  setState({ readout: isAtEnd ? NEWEST : getReadout(getTimeline(), itemIndex) });
}

function formatProgress() {
  if (!state.outputs) return "Loading…";
  if (!state.outputs.length) return "Nothing is written yet.";
  if (state.outputs.some((output) => output.is_growing)) return "The recording is growing.";
  const formatCounts = (output) => `${output.name} ${output.committed_count} of ${output.item_count}`;
  const counts = state.outputs.filter(isUnfinished).map(formatCounts);
  return counts.length ? `Unfinished: ${counts.join(", ")}` : "";
}

function drawCommittedRanges(timeline) {
  const outputs = getVisibleOutputs();
  ui.committed.height = outputs.length; // one row per output
  const context = ui.committed.getContext("2d");
  const toX = (readout) =>
    ((readout - timeline.first_readout) / (timeline.item_count * timeline.stride)) * ui.committed.width;
  context.fillStyle = COLORS.accent;
  outputs.forEach((output, row) => {
    for (const [start, stop] of output.committed_readouts) context.fillRect(toX(start), row, toX(stop) - toX(start), 1);
  });
}

function updateControls(readoutField, stepField) {
  const [timeline, readout] = [getTimeline(), getCurrentReadout()];
  updateChildren(ui.play, state.isPlaying, () => [state.isPlaying ? "Pause" : "Play"]);
  ui.status.textContent = formatProgress();
  ui.followControl.hidden = !getOutputs().some(isUnfinished);
  ui.follow.checked = state.readout === NEWEST;
  ui.scrub.disabled = ui.readout.disabled = !timeline;
  stepField.setValue(getStep());
  drawCommittedRanges(timeline);
  if (!timeline) return;
  Object.assign(ui.scrub, { max: timeline.item_count - 1, value: getItemIndex(timeline, readout) });
  Object.assign(ui.readout, { min: timeline.first_readout, step: timeline.stride });
  readoutField.setValue(readout);
  ui.time.value = timeline.rate ? `${(readout / timeline.rate).toFixed(5)} s` : "";
}

export function connectTimeControls() {
  const readoutField = new NumberField(ui.readout, (readout) => setState({ readout }));
  const stepField = new NumberField(ui.step, (step) => setState({ step }));
  ui.play.onclick = togglePlayback;
  ui.scrub.oninput = () => seekToItem(ui.scrub.valueAsNumber);
  ui.follow.onchange = () => setState({ readout: ui.follow.checked ? NEWEST : getCurrentReadout(), isPlaying: false });
  subscribe(() => updateControls(readoutField, stepField));
}
