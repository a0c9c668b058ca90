// Draws a pane's canvas: its frames, the boxes of tracks, and the marker of the selected pixel.

import { getWipePosition } from "./divider.js";
import { COLORS, resetCanvas } from "./dom.js";
import { clamp } from "./numbers.js";
import { convertToScene, findPixel } from "./outputs.js";
import { state } from "./state.js";
import { getTransform } from "./viewport.js";

const MIN_MARKER_SIZE = 9; // CSS pixels, like the following
const LABEL_HEIGHT = 17;
const LABEL_PADDING = 4;

// `outputs` is one output, or the left and the right output of a wipe.
export function drawFrames(canvas, outputs) {
  const [context, transform] = [resetCanvas(canvas), getTransform(canvas)];
  const { clientWidth: width, clientHeight: height } = canvas;
  const edges = outputs.length > 1 ? [0, getWipePosition() * width, width] : [0, width];
  outputs.forEach((output, side) => {
    const { bitmap, boxes, message } = state.frames.get(output.id) ?? {};
    const toCanvas = (rectangle) => transform.toCanvas(convertToScene(output, rectangle));
    const [left, right] = edges.slice(side);
    context.save();
    context.beginPath();
    context.rect(left, 0, right - left, height);
    context.clip();
    if (bitmap) {
      const bounds = transform.toCanvas(output.scene_region);
      // Smoothing hides single pixels, but without it a slight enlargement turns spikes into moiré.
      context.imageSmoothingEnabled = (bounds[2] / output.width) * devicePixelRatio < 2;
      context.drawImage(bitmap, ...bounds);
      for (const box of boxes) drawBox(context, toCanvas(box), box, [width, height]);
    } else if (message) {
      Object.assign(context, { fillStyle: COLORS.dim, font: "14px system-ui", textAlign: "center" });
      context.fillText(message, (left + right) / 2, height / 2, right - left);
    }
    const pixel = state.pixel && findPixel(output, state.pixel);
    if (pixel) drawMarker(context, toCanvas({ left: pixel[0], top: pixel[1], width: 1, height: 1 }));
    context.restore();
  });
}

function drawBox(context, [left, top, width, height], { label, color }, [canvasWidth, canvasHeight]) {
  if (left + width < 0 || top + height < 0 || left > canvasWidth || top > canvasHeight) return;
  const style = `rgb(${color})`;
  Object.assign(context, { strokeStyle: style, fillStyle: style, lineWidth: 2 });
  Object.assign(context, { font: "12px system-ui", textBaseline: "middle" });
  context.strokeRect(left, top, width, height);
  const labelWidth = context.measureText(label).width + 2 * LABEL_PADDING;
  const [x, y] = [clamp(left - 1, 0, canvasWidth - labelWidth), Math.max(0, top - LABEL_HEIGHT)];
  context.fillRect(x, y, labelWidth, LABEL_HEIGHT);
  context.fillStyle = "black";
  context.fillText(label, x + LABEL_PADDING, y + LABEL_HEIGHT / 2 + 1);
}

function drawMarker(context, [left, top, width, height]) {
  const size = Math.max(width + 2, height + 2, MIN_MARKER_SIZE);
  const square = [left + (width - size) / 2, top + (height - size) / 2, size, size];
  Object.assign(context, { strokeStyle: "black", lineWidth: 4 }).strokeRect(...square); // for contrast with any color
  Object.assign(context, { strokeStyle: COLORS.marker, lineWidth: 2 }).strokeRect(...square);
}
