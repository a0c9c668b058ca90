// The divider of the wipe layout.

import { createElement } from "./dom.js";
import { clamp } from "./numbers.js";
import { setState, state } from "./state.js";

const STEPS_BY_KEY = { ArrowLeft: -0.02, ArrowRight: 0.02 };

export const getWipePosition = () => clamp(state.wipe, 0, 1);

const setWipePosition = (fraction) => setState({ wipe: Number(clamp(fraction, 0, 1).toFixed(4)) });

// Return a slider that is dragged across its parent element.
export function createDivider() {
  const divider = createElement("div", { className: "divider", role: "slider", ariaLabel: "Wipe", tabIndex: 0 });
  divider.onpointerdown = (event) => divider.setPointerCapture(event.pointerId);
  divider.onpointermove = (event) => {
    const { left, width } = divider.parentElement.getBoundingClientRect();
    if (divider.hasPointerCapture(event.pointerId)) setWipePosition((event.clientX - left) / width);
  };
  divider.onkeydown = ({ key }) => {
    if (key in STEPS_BY_KEY) setWipePosition(getWipePosition() + STEPS_BY_KEY[key]);
  };
  return divider;
}

export function updateDivider(divider) {
  divider.style.left = `${100 * getWipePosition()}%`;
  divider.ariaValueNow = Math.round(100 * getWipePosition());
}
