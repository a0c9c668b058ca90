// Loads the content of the visible outputs at the current read-out.

import { fetchApi, getApiUrl } from "./api.js";
import { ui } from "./dom.js";
import { getExposure, waitForExposure } from "./exposure.js";
import { getItemReadout, isCommitted, isTable } from "./outputs.js";
import { findBackground, getCurrentReadout, getVisibleOutputs, isShownAsRows } from "./selection.js";
import { setState, state, subscribeToKey } from "./state.js";
import { createTask, runWithBusyIndicator } from "./tasks.js";

// Return a JSON value that determines the content of `output` at `readout`.
function describeRequest(output, readout) {
  const background = findBackground(output, readout);
  if (!isCommitted(output, readout)) return { message: `not written at read-out ${readout}` };
  const request = { readout: getItemReadout(output, readout), query: { ...output.query, readout } };
  if (isShownAsRows(output)) return request;
  if (isTable(output) && !background) return { message: `no image at read-out ${readout}` };
  const frameQuery = { ...request.query, ...getExposure(), ...(background && { background: background.name }) };
  return { ...request, frameQuery, backgroundId: background?.id };
}

// Resolve to `message`, or to `rows`, or to `bitmap` with `url` and for tracks `boxes`.
async function fetchContent(output, { message, query, frameQuery }) {
  if (message) return { message };
  if (!frameQuery) return { rows: await fetchApi("table-rows", query) };
  // Boxes are drawn by the page, so that they stay sharp at any zoom. The image at `url` includes them.
  const { background, ...plainQuery } = frameQuery;
  const [response, boxes] = await Promise.all([
    fetchApi("frame", isTable(output) ? { ...plainQuery, output: background } : frameQuery),
    isTable(output) ? fetchApi("track-boxes", query) : [],
  ]);
  return response instanceof ImageBitmap ? { bitmap: response, boxes, url: getApiUrl("frame", frameQuery) } : response;
}

async function loadFrame(output, readout) {
  const request = describeRequest(output, readout);
  const [key, loadedFrame] = [JSON.stringify(request), state.frames.get(output.id)];
  if (loadedFrame?.key === key && !loadedFrame.error) return loadedFrame;
  const content = await fetchContent(output, request).catch((error) => ({ error, message: "cannot be shown" }));
  return { ...content, key, readout: request.readout };
}

async function replaceFrames() {
  await waitForExposure();
  const readout = getCurrentReadout();
  const loadEntry = async (output) => [output.id, await loadFrame(output, readout)];
  const frames = new Map(await Promise.all([...new Set(getVisibleOutputs())].map(loadEntry)));
  const replacedFrames = [...state.frames].filter(([id, frame]) => frames.get(id) !== frame);
  setState({ frames });
  for (const [, frame] of replacedFrames) frame.bitmap?.close();
  ui.panes.dataset.readout = readout;
  const failedFrame = [...frames.values()].find((frame) => frame.error);
  if (failedFrame) throw failedFrame.error;
}

export const loadFrames = createTask(() => runWithBusyIndicator(ui.panes, replaceFrames));

export function connectFrames() {
  const describeOutput = (output) => [output.id, describeRequest(output, getCurrentReadout())];
  subscribeToKey(() => getVisibleOutputs().map(describeOutput), loadFrames);
}
