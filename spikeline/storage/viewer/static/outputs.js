// Functions of the description of an output or a difference. Besides the server's fields, it has `query`, which
// selects it in a request, and `id`, which changes when it is replaced.

import { clamp } from "./numbers.js";

export const isTable = (output) => output.kind === "table";

export const isUnfinished = (output) => output.is_growing || output.committed_count < output.item_count;

export const isCommitted = (output, readout) =>
  output.committed_readouts.some(([start, stop]) => start <= readout && readout < stop);

export const getReadout = (output, itemIndex) => output.first_readout + itemIndex * output.stride;

// Return the index of the item that covers `readout`, clamped to the items of `output`.
export const getItemIndex = (output, readout) =>
  clamp(Math.floor((readout - output.first_readout) / output.stride), 0, output.item_count - 1);

// Return the read-out of the item that covers `readout`.
export const getItemReadout = (output, readout) => getReadout(output, getItemIndex(output, readout));

// Return the ranges [start, stop) that are in both of two sorted lists of ranges.
export const intersectRanges = (ranges, otherRanges) =>
  ranges
    .flatMap(([start, stop]) => otherRanges.map((other) => [Math.max(start, other[0]), Math.min(stop, other[1])]))
    .filter(([start, stop]) => start < stop);

// Return [column, row] of the pixel of `output` that covers the scene's `pixel`, or null if there is none.
export function findPixel(output, pixel) {
  const { left, top, width, height } = output.scene_region;
  const column = Math.floor(((pixel[0] + 0.5 - left) / width) * output.width);
  const row = Math.floor(((pixel[1] + 0.5 - top) / height) * output.height);
  return column >= 0 && column < output.width && row >= 0 && row < output.height ? [column, row] : null;
}

// Convert `rectangle` from the pixels of `output` to scene coordinates.
export function convertToScene(output, rectangle) {
  const region = output.scene_region;
  const [scaleX, scaleY] = [region.width / output.width, region.height / output.height];
  return {
    left: region.left + rectangle.left * scaleX,
    top: region.top + rectangle.top * scaleY,
    width: rectangle.width * scaleX,
    height: rectangle.height * scaleY,
  };
}

export const formatUnits = (output) => (output.units === "1" ? "" : output.units);
