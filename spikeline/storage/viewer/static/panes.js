// The grid of panes. A pane shows a table, one frame, or the two frames of a wipe, below their captions.

import { createDivider, updateDivider } from "./divider.js";
import { createElement, ui } from "./dom.js";
import { drawFrames } from "./frame_drawing.js";
import { formatNumber } from "./numbers.js";
import { addPointerHandlers } from "./pointer.js";
import { getLayout, getVisibleOutputs, isShownAsRows } from "./selection.js";
import { state, subscribeToKey } from "./state.js";
import { getScene, zoomBy } from "./viewport.js";

const CAPTION_HEIGHT = 30; // CSS pixels, with the gap between rows

let updateFunctions = []; // of the captions and the bodies of all panes

// The caption names the read-out of the frame that is shown, which lags behind the controls while one is loading.
function createCaption(output) {
  const readout = createElement("span", { className: "readout" });
  const saveLink = createElement("a", { className: "save", title: "Save this frame as PNG, at its own size" }, "Save");
  updateFunctions.push(() => {
    const frame = state.frames.get(output.id);
    readout.textContent = frame?.readout === undefined ? "" : `read-out ${frame.readout}`;
    saveLink.hidden = !frame?.url;
    const fileName = `${output.query.recording}_${output.name}_${frame?.readout}.png`;
    if (frame?.url) Object.assign(saveLink, { href: frame.url, download: fileName });
  });
  const name = createElement("span", { className: "name", title: output.name }, output.name);
  return createElement("span", {}, name, readout, saveLink);
}

function createTableBody(output) {
  const table = createElement("table");
  const createRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  updateFunctions.push(() => {
    const { rows = [], message } = state.frames.get(output.id) ?? {};
    const texts = message ? [[message]] : rows.map((row) => row.map(formatNumber));
    table.replaceChildren(createRow("th", output.components), ...texts.map((row) => createRow("td", row)));
  });
  return createElement("div", { className: "rows" }, table);
}

function createFrameBody(outputs) {
  const canvas = createElement("canvas");
  const dividers = outputs.length > 1 ? [createDivider()] : [];
  addPointerHandlers(canvas);
  updateFunctions.push(() => {
    drawFrames(canvas, outputs);
    dividers.forEach(updateDivider);
  });
  return createElement("div", { className: "frame" }, canvas, ...dividers);
}

function createPane(outputs) {
  const body = isShownAsRows(outputs[0]) ? createTableBody(outputs[0]) : createFrameBody(outputs);
  return createElement("figure", {}, createElement("figcaption", {}, ...outputs.map(createCaption)), body);
}

function updatePanes() {
  for (const update of updateFunctions) update();
}

// Use the number of columns that shows the scene at the largest scale.
function arrangePanes() {
  const [scene, paneCount] = [getScene(), ui.panes.childElementCount];
  const scales = Array.from({ length: paneCount }, (_, index) => {
    const height = ui.panes.clientHeight / Math.ceil(paneCount / (index + 1)) - CAPTION_HEIGHT;
    return Math.min(ui.panes.clientWidth / (index + 1) / scene.width, height / scene.height);
  });
  ui.panes.style.setProperty("--column-count", scales.indexOf(Math.max(...scales)) + 1);
  updatePanes();
}

function replacePanes() {
  const outputs = getVisibleOutputs();
  updateFunctions = [];
  ui.panes.replaceChildren(...(getLayout() === "wipe" ? [outputs] : outputs.map((output) => [output])).map(createPane));
  arrangePanes();
}

export function connectPanes() {
  const getLayoutKey = () => [getLayout(), getVisibleOutputs().map((output) => [output.id, isShownAsRows(output)])];
  const getFrameKeys = () => [...state.frames].map(([id, { key, message }]) => [id, key, message]);
  subscribeToKey(getLayoutKey, replacePanes);
  subscribeToKey(() => [getFrameKeys(), state.zoom, state.center, state.pixel, state.wipe], updatePanes);
  new ResizeObserver(arrangePanes).observe(ui.panes);
  ui.zoomIn.onclick = () => zoomBy(2);
  ui.zoomOut.onclick = () => zoomBy(0.5);
  ui.zoomFit.onclick = () => zoomBy(0);
}
