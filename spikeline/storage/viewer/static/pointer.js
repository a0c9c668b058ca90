// Pointer input on a pane: the wheel zooms, a drag pans, and a click selects a pixel.

import { findPixel } from "./outputs.js";
import { getVisibleOutputs } from "./selection.js";
import { setState } from "./state.js";
import { getTransform, moveScenePoint } from "./viewport.js";

const DRAG_THRESHOLD = 4; // CSS pixels; a shorter pointer movement is a click
const WHEEL_SCALE = 400; // the wheel delta that zooms by a factor of e

export function addPointerHandlers(canvas) {
  const getScenePoint = (event) => getTransform(canvas).toScene(event.offsetX, event.offsetY);
  let drag = null;
  canvas.onwheel = (event) => {
    event.preventDefault();
    moveScenePoint(canvas, getScenePoint(event), event.offsetX, event.offsetY, Math.exp(-event.deltaY / WHEEL_SCALE));
  };
  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    drag = { point: getScenePoint(event), x: event.offsetX, y: event.offsetY, hasMoved: false };
  };
  canvas.onpointermove = (event) => {
    if (!drag) return;
    drag.hasMoved ||= Math.hypot(event.offsetX - drag.x, event.offsetY - drag.y) > DRAG_THRESHOLD;
    if (drag.hasMoved) moveScenePoint(canvas, drag.point, event.offsetX, event.offsetY);
  };
  canvas.onpointerup = () => {
    if (!drag || drag.hasMoved) return;
    const pixel = drag.point.map(Math.floor);
    setState({ pixel: getVisibleOutputs().some((output) => findPixel(output, pixel)) ? pixel : null });
  };
  canvas.onlostpointercapture = () => (drag = null);
}
