// The mapping from scene coordinates, which are pixels of the sensor, to a canvas. All panes share it.

import { clamp } from "./numbers.js";
import { getVisibleOutputs, isShownAsRows } from "./selection.js";
import { setState, state } from "./state.js";

const MAX_ZOOM = 128;

const roundForUrl = (value) => Number(value.toFixed(3));
const getZoom = (zoom = state.zoom) => clamp(zoom, 1, MAX_ZOOM);

// Return the smallest rectangle that contains all visible frames.
export function getScene() {
  const regions = getVisibleOutputs().flatMap((output) => (isShownAsRows(output) ? [] : output.scene_region));
  if (!regions.length) return { left: 0, top: 0, width: 1, height: 1 };
  const left = Math.min(...regions.map((region) => region.left));
  const top = Math.min(...regions.map((region) => region.top));
  const right = Math.max(...regions.map((region) => region.left + region.width));
  const bottom = Math.max(...regions.map((region) => region.top + region.height));
  return { left, top, width: right - left, height: bottom - top };
}

function clampCenter(center, zoom) {
  const { left, top, width, height } = getScene();
  const [marginX, marginY] = [width / zoom / 2, height / zoom / 2];
  const [x, y] = center ?? [left + width / 2, top + height / 2];
  return [clamp(x, left + marginX, left + width - marginX), clamp(y, top + marginY, top + height - marginY)];
}

function getScale(canvas, zoom) {
  const scene = getScene();
  return Math.min(canvas.clientWidth / scene.width, canvas.clientHeight / scene.height) * zoom;
}

// Return `scale` in CSS pixels per scene pixel, and conversions of a rectangle to `canvas` and of a point from it.
export function getTransform(canvas) {
  const [scale, [centerX, centerY]] = [getScale(canvas, getZoom()), clampCenter(state.center, getZoom())];
  const [originX, originY] = [canvas.clientWidth / 2 - centerX * scale, canvas.clientHeight / 2 - centerY * scale];
  return {
    scale,
    toCanvas: ({ left, top, width, height }) => [
      originX + left * scale,
      originY + top * scale,
      width * scale,
      height * scale,
    ],
    toScene: (x, y) => [(x - originX) / scale, (y - originY) / scale],
  };
}

function setViewport(zoom, center) {
  setState({ zoom: roundForUrl(zoom), center: zoom > 1 ? clampCenter(center, zoom).map(roundForUrl) : null });
}

export const zoomBy = (factor) => setViewport(getZoom(getZoom() * factor), state.center);

// Zoom by `zoomFactor`, and pan so that the scene's `point` is at (`x`, `y`) of `canvas`.
export function moveScenePoint(canvas, point, x, y, zoomFactor = 1) {
  const zoom = getZoom(getZoom() * zoomFactor);
  const scale = getScale(canvas, zoom);
  const offset = [x - canvas.clientWidth / 2, y - canvas.clientHeight / 2];
  setViewport(zoom, [point[0] - offset[0] / scale, point[1] - offset[1] / scale]);
}
