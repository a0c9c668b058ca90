// The exposure controls. Each is shown only if it affects a visible output.

import { createDifferenceKey, createMotionKey } from "./color_keys.js";
import { ui, updateChildren } from "./dom.js";
import { EXPOSURE_FIELDS, getExposure, isValidSetting, resetExposure } from "./exposure.js";
import { NumberField } from "./number_field.js";
import { formatUnits } from "./outputs.js";
import { findOutput, getDifference, getVisibleOutputs } from "./selection.js";
import { setState, state, subscribe } from "./state.js";
import { setError } from "./tasks.js";

function createField(name) {
  const input = ui.exposure.querySelector(`[name="${name}"]`);
  function getError(value) {
    const { minimum, maximum } = state.displaySettings.exposure_limits;
    return isValidSetting(value) ? "" : `${input.ariaLabel} must be from ${minimum} to ${maximum}, not ${value}.`;
  }
  return new NumberField(input, (value) => setState({ [name]: value }), getError);
}

function formatMotionUnits(flows) {
  const strides = new Set(flows.map(({ stride }) => stride));
  return strides.size === 1 ? `pixels per ${flows[0].stride} read-outs` : "pixels per image";
}

function updateDifferenceControls() {
  const difference = getDifference();
  ui.differenceControls.hidden = !difference;
  if (!difference) return;
  const isFlow = difference.kind === "flow";
  updateChildren(ui.differenceKey, isFlow, isFlow ? createMotionKey : createDifferenceKey);
  ui.differenceUnits.textContent = isFlow ? formatMotionUnits([difference]) : formatUnits(difference);
}

function updateControls(fields) {
  if (!state.displaySettings) return;
  const outputs = getVisibleOutputs();
  const backgrounds = outputs.flatMap((output) => output.backgrounds.slice(0, 1)).map(findOutput);
  const drawnOutputs = state.overlay ? [...outputs, ...backgrounds] : outputs;
  const flows = outputs.filter(({ kind }) => kind === "flow");
  ui.brightnessControls.hidden = !drawnOutputs.some(({ kind }) => kind === "image" || kind === "intervals");
  ui.whiteBalanceControls.hidden = !drawnOutputs.some(({ kind, components }) => kind === "image" && components.length);
  ui.flowControls.hidden = !flows.length;
  ui.flowUnits.textContent = formatMotionUnits(flows);
  updateChildren(ui.flowKey, null, createMotionKey);
  updateDifferenceControls();
  ui.autoExposure.hidden = ui.brightnessControls.hidden && ui.flowControls.hidden && ui.differenceControls.hidden;
  ui.overlayControl.hidden = !backgrounds.length;
  ui.overlay.checked = state.overlay;
  for (const [name, value] of Object.entries(getExposure())) fields[name].setValue(value);
}

export function connectExposureControls() {
  const fields = Object.fromEntries(EXPOSURE_FIELDS.map((name) => [name, createField(name)]));
  ui.autoExposure.onclick = () => {
    setError(NumberField, "");
    resetExposure();
  };
  ui.overlay.onchange = () => setState({ overlay: ui.overlay.checked });
  subscribe(() => updateControls(fields));
}
