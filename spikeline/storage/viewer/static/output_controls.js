// The controls that select the recording, the layout and the outputs.

import { createElement, setOptions, ui, updateChildren } from "./dom.js";
import { loadRecordings } from "./polling.js";
import { getFrameOutputs, getLayout, getOutputPair, getOutputs } from "./selection.js";
import { setState, state, subscribe } from "./state.js";

function createCheckbox(name) {
  const onchange = ({ target }) =>
    setState({ hidden: target.checked ? state.hidden.filter((other) => other !== name) : [...state.hidden, name] });
  return createElement("label", {}, createElement("input", { type: "checkbox", value: name, onchange }), name);
}

function updateControls() {
  const names = getOutputs().map(({ name }) => name);
  const frameNames = getFrameOutputs().map(({ name }) => name);
  setOptions(ui.recording, state.recordings, state.recording);
  ui.layout.value = getLayout();
  ui.layoutControl.hidden = frameNames.length < 2;
  ui.outputs.hidden = getLayout() !== "side";
  ui.outputPair.hidden = getLayout() === "side";
  updateChildren(ui.outputs, names, () => names.map(createCheckbox));
  for (const input of ui.outputs.querySelectorAll("input")) input.checked = !state.hidden.includes(input.value);
  const [left, right] = getOutputPair();
  setOptions(ui.left, frameNames, left?.name);
  setOptions(ui.right, frameNames, right?.name);
}

export function connectOutputControls() {
  ui.recording.onfocus = loadRecordings;
  ui.recording.onchange = () => setState({ recording: ui.recording.value, readout: null });
  ui.layout.onchange = () => setState({ layout: ui.layout.value });
  ui.left.onchange = ui.right.onchange = () => setState({ left: ui.left.value, right: ui.right.value });
  subscribe(updateControls);
}
