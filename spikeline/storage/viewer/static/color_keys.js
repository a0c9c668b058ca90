// The keys that explain the colors of flows and differences. The server computes their colors.

import { createElement } from "./dom.js";
import { state } from "./state.js";

const DIRECTIONS = ["right", "down and right", "down", "down and left", "left", "up and left", "up", "up and right"];

// Return a swatch for each direction of motion, with an arrow that points that way.
export const createMotionKey = () =>
  state.displaySettings.motion_colors.map((color, index) => {
    const arrow = createElement("span", {}, "→");
    const swatch = createElement("span", { className: "swatch", title: DIRECTIONS[index] }, arrow);
    arrow.style.rotate = `${index / DIRECTIONS.length}turn`;
    swatch.style.backgroundColor = `rgb(${color})`;
    return swatch;
  });

// Return a gradient from the most negative difference to the most positive, between its signs.
export function createDifferenceKey() {
  const gradient = createElement("span", { className: "gradient" });
  const stops = state.displaySettings.difference_colors.map((color) => `rgb(${color})`);
  gradient.style.backgroundImage = `linear-gradient(to right, ${stops})`;
  return ["−", gradient, "+"];
}
