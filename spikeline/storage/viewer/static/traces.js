// Loads the values of the selected pixel around the current read-out, and shows a chart for each visible output.

import { BULK_TIMEOUT_MS, fetchApi } from "./api.js";
import { createChart, drawChart } from "./chart.js";
import { ui } from "./dom.js";
import { clamp } from "./numbers.js";
import { findPixel, getItemIndex, getReadout, intersectRanges, isTable } from "./outputs.js";
import { getCurrentReadout, getVisibleOutputs } from "./selection.js";
import { setState, state, subscribeToKey } from "./state.js";
import { createTask, runWithBusyIndicator } from "./tasks.js";

let blocksByKey = new Map(); // the responses that the last charts used; playback reuses most of them
let charts = [];

const getTracedOutputs = () =>
  getVisibleOutputs().filter((output) => state.pixel && !isTable(output) && findPixel(output, state.pixel));

// Return the trace of `pixel` for one block of items on each side of `readout`. `usedBlocks` collects the responses.
async function loadTrace(output, pixel, readout, usedBlocks) {
  const [x, y] = findPixel(output, pixel);
  const [itemIndex, blockLength] = [getItemIndex(output, readout), output.trace_length];
  const radius = clamp(output.item_count - 1, 0, blockLength);
  const [firstReadout, lastReadout] = [getReadout(output, itemIndex - radius), getReadout(output, itemIndex + radius)];
  const firstItem = Math.floor(Math.max(0, itemIndex - radius) / blockLength) * blockLength;
  const points = [];
  for (let item = firstItem; item <= Math.min(itemIndex + radius, output.item_count - 1); item += blockLength) {
    const blockRange = [getReadout(output, item), getReadout(output, item + blockLength)];
    const key = JSON.stringify([output.id, x, y, item, intersectRanges(output.committed_readouts, [blockRange])]);
    const query = { ...output.query, x, y, start_item: item };
    const block = blocksByKey.get(key) ?? (await fetchApi("trace", query, BULK_TIMEOUT_MS));
    usedBlocks.set(key, block);
    points.push(...block.readouts.map((readout, index) => ({ readout, values: [block.values[index]].flat() })));
  }
  const isInWindow = (point) => firstReadout <= point.readout && point.readout <= lastReadout;
  return { firstReadout, lastReadout, points: points.filter(isInWindow) };
}

// The requests are sequential, so that they leave the browser's few connections to the frames.
async function replaceCharts() {
  const [outputs, pixel, readout] = [getTracedOutputs(), state.pixel, getCurrentReadout()];
  const [usedBlocks, loadedCharts] = [new Map(), []];
  for (const output of outputs) {
    const trace = await loadTrace(output, pixel, readout, usedBlocks).catch((error) => ({ error }));
    loadedCharts.push(createChart(output, pixel, trace));
  }
  [blocksByKey, charts] = [usedBlocks, loadedCharts];
  ui.charts.replaceChildren(...charts.map(({ figure }) => figure));
  charts.forEach(drawChart);
  const failedChart = charts.find(({ trace }) => trace.error);
  if (failedChart) throw failedChart.trace.error;
}

const loadCharts = createTask(() => runWithBusyIndicator(ui.charts, replaceCharts));

export function connectTraces() {
  const getKey = () => state.pixel && [state.pixel, getCurrentReadout(), getTracedOutputs()];
  subscribeToKey(getKey, () => {
    ui.traces.hidden = !getTracedOutputs().length;
    loadCharts();
  });
  new ResizeObserver(() => charts.forEach(drawChart)).observe(ui.charts);
  ui.closeTraces.onclick = () => setState({ pixel: null });
}
