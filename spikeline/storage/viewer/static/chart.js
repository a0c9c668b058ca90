// A chart of one pixel's values over time. The current item is at its center.

import { COLORS, createElement, resetCanvas } from "./dom.js";
import { formatNumber } from "./numbers.js";
import { formatUnits } from "./outputs.js";

const LINE_COLORS = ["#6cb8ff", "#8be08b"];
const RGB_LINE_COLORS = ["#ff7b72", "#8be08b", "#6cb8ff"];
const MARGIN = { right: 8, top: 10, bottom: 18 }; // CSS pixels; the left margin fits the labels
const LABEL_SPACING = 5;

const getLineColor = (output, index) => (output.components.length === 3 ? RGB_LINE_COLORS : LINE_COLORS)[index];

const getCenterReadout = (trace) => (trace.firstReadout + trace.lastReadout) / 2;

// Return the legend: the name and the current value of each component in the color of its line, and the unit.
function createLegend(output, trace) {
  if (trace.error) return ["cannot be read"];
  const point = trace.points.find(({ readout }) => readout === getCenterReadout(trace));
  const entries = (output.components.length ? output.components : [""]).map((name, index) => {
    const text = `${name} ${point ? formatNumber(point.values[index]) : ""}`.trim();
    const entry = createElement("span", { className: "legend" }, text);
    entry.style.color = getLineColor(output, index);
    return entry;
  });
  const units = output.kind === "flow" ? "pixels to the previous image" : formatUnits(output);
  const suffix = createElement("span", { className: "units" }, point ? units : "not written");
  return [...entries.flatMap((entry) => [entry, " "]), suffix];
}

// `trace` has `firstReadout`, `lastReadout` and `points`, or `error`.
export function createChart(output, [x, y], trace) {
  const canvas = createElement("canvas");
  const caption = createElement("figcaption", {}, `${output.name} at (${x}, ${y}): `, ...createLegend(output, trace));
  return { output, trace, canvas, figure: createElement("figure", {}, caption, canvas) };
}

export function drawChart({ output, trace, canvas }) {
  if (trace.error) return;
  const { firstReadout, lastReadout, points } = trace;
  const context = resetCanvas(canvas);
  Object.assign(context, { fillStyle: COLORS.dim, font: "11px system-ui", textBaseline: "middle", textAlign: "right" });
  const values = points.flatMap((point) => point.values).filter((value) => value !== null);
  const limits = [Math.min(0, ...values), Math.max(0, ...values)];
  const labelWidths = limits.map((value) => context.measureText(formatNumber(value)).width);
  const left = Math.ceil(Math.max(...labelWidths)) + 2 * LABEL_SPACING;
  const [right, bottom] = [canvas.clientWidth - MARGIN.right, canvas.clientHeight - MARGIN.bottom];
  const scaleX = (right - left) / (lastReadout - firstReadout || 1);
  const toX = (readout) => (left + right) / 2 + (readout - getCenterReadout(trace)) * scaleX;
  const toY = (value) => bottom - ((value - limits[0]) / (limits[1] - limits[0] || 1)) * (bottom - MARGIN.top);
  for (const value of limits) context.fillText(formatNumber(value), left - LABEL_SPACING, toY(value));
  context.fillStyle = COLORS.line;
  context.fillRect(left, toY(0) - 0.5, right - left, 1);
  drawLines(context, output, points, toX, toY);
  drawTimeAxis(context, trace, left, right, bottom);
}

// Draw the cursor at the center with its read-out, and the distance to both ends if there is room.
function drawTimeAxis(context, trace, left, right, bottom) {
  const [centerX, y, centerLabel] = [(left + right) / 2, bottom + 11, `read-out ${getCenterReadout(trace)}`];
  const radius = trace.lastReadout - getCenterReadout(trace);
  if (context.measureText(`−${radius}  ${centerLabel}  +${radius}`).width < right - left) {
    Object.assign(context, { fillStyle: COLORS.dim, textAlign: "left" }).fillText(`−${radius}`, left, y);
    Object.assign(context, { textAlign: "right" }).fillText(`+${radius}`, right, y);
  }
  Object.assign(context, { fillStyle: COLORS.accent, textAlign: "center" }).fillText(centerLabel, centerX, y);
  context.fillRect(centerX - 0.5, 0, 1, bottom);
}

function drawLines(context, output, points, toX, toY) {
  for (let component = 0; component < (output.components.length || 1); component++) {
    Object.assign(context, { strokeStyle: getLineColor(output, component), lineWidth: 1.5, lineCap: "round" });
    context.beginPath();
    points.forEach(({ readout, values: { [component]: value } }, index) => {
      if (value === null || (output.kind === "spikes" && !value)) return;
      const followsGap = points[index - 1]?.readout !== readout - output.stride;
      if (output.kind === "spikes") context.moveTo(toX(readout), toY(0));
      else if (followsGap) context.moveTo(toX(readout), toY(value));
      context.lineTo(toX(readout), toY(value));
    });
    context.stroke();
  }
}
