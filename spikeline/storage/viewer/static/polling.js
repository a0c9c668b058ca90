// Loads the descriptions of the store, and reloads them while the page is open.

import { fetchApi } from "./api.js";
import { ui } from "./dom.js";
import { isUnfinished } from "./outputs.js";
import { getDifferenceId, getLayout, getOutputPair, getOutputs } from "./selection.js";
import { NEWEST, setState, state, subscribeToKey } from "./state.js";
import { createTask, retryFailedTasks, sleep } from "./tasks.js";

const POLL_INTERVAL_MS = 1500;
const GROWING_POLL_INTERVAL_MS = 200;
const KIND_ORDER = ["spikes", "intervals", "image", "flow", "saliency", "table"];

export const loadRecordings = createTask(async () => {
  const [{ store, recordings }, displaySettings] = await Promise.all([
    fetchApi("recordings"),
    state.displaySettings ?? fetchApi("display-settings"),
  ]);
  document.title = ui.store.textContent = store;
  setState({ recordings, displaySettings, recording: state.recording ?? recordings[0] ?? null });
});

const loadOutputs = createTask(async () => {
  if (!state.recordings.includes(state.recording)) await loadRecordings();
  if (!state.displaySettings) return;
  const recording = state.recording;
  const descriptions = recording === null ? [] : await fetchApi("outputs", { recording });
  if (recording !== state.recording) return;
  const outputs = descriptions
    .map((output) => ({
      ...output,
      id: JSON.stringify([recording, output.name, output.fingerprint]),
      query: { recording, output: output.name },
    }))
    .sort((a, b) => KIND_ORDER.indexOf(a.kind) - KIND_ORDER.indexOf(b.kind));
  if (JSON.stringify(outputs) !== JSON.stringify(state.outputs)) {
    setState({ outputs, readout: state.readout ?? (outputs.some(isUnfinished) ? NEWEST : null) });
  }
  retryFailedTasks();
});

const loadDifference = createTask(async () => {
  if (getLayout() !== "difference") return;
  const [[left, right], id] = [getOutputPair(), getDifferenceId()];
  const query = { ...right.query, baseline: left.name };
  setState({ difference: { ...(await fetchApi("difference", query)), id, query } });
});

export async function startPolling() {
  subscribeToKey(() => state.recording, loadOutputs);
  subscribeToKey(() => getLayout() === "difference" && getOutputPair(), loadDifference);
  while (true) {
    await loadOutputs();
    await sleep(getOutputs().some((output) => output.is_growing) ? GROWING_POLL_INTERVAL_MS : POLL_INTERVAL_MS);
  }
}
