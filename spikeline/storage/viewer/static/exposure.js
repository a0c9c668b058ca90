// The exposure: the values that the user has typed, and the server's estimates for the others.

import { BULK_TIMEOUT_MS, fetchApi } from "./api.js";
import { getDifference, getOutputs } from "./selection.js";
import { setState, state } from "./state.js";
import { createTask } from "./tasks.js";

export const EXPOSURE_FIELDS = ["gain", "gamma", "red_gain", "blue_gain", "max_flow", "max_difference"];

let estimatedIds = "[]";
let lastEstimate = null;

export function isValidSetting(value) {
  const { minimum, maximum } = state.displaySettings.exposure_limits;
  return minimum <= value && value <= maximum;
}

export function getExposure() {
  const getValue = (name) => (isValidSetting(state[name]) ? state[name] : (state.estimatedExposure[name] ?? 1));
  return Object.fromEntries(EXPOSURE_FIELDS.map((name) => [name, getValue(name)]));
}

const estimateExposure = createTask(async () => {
  if (!getOutputs().length) return;
  const query = getDifference()?.query ?? { recording: state.recording };
  setState({ estimatedExposure: await fetchApi("exposure", query, BULK_TIMEOUT_MS) });
});

// The exposure is estimated when an output first has frames, and is constant afterwards.
export function waitForExposure() {
  const outputs = [...getOutputs(), getDifference()].filter((output) => output?.committed_count);
  const ids = JSON.stringify(outputs.map(({ id }) => id));
  if (ids !== estimatedIds) lastEstimate = estimateExposure();
  estimatedIds = ids;
  return lastEstimate;
}

export function resetExposure() {
  lastEstimate = estimateExposure();
  setState(Object.fromEntries(EXPOSURE_FIELDS.filter((name) => name !== "gamma").map((name) => [name, null])));
}
