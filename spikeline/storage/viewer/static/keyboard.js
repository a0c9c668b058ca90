// The keyboard shortcuts. They yield to a number that is being edited, and to a control that Tab has focused.

import { isEdited } from "./number_field.js";
import { stepBy, togglePlayback } from "./playback.js";
import { setState } from "./state.js";

const ACTIONS_BY_KEY = {
  " ": togglePlayback,
  ArrowLeft: () => stepBy(-1),
  ArrowRight: () => stepBy(1),
  Escape: () => setState({ pixel: null }),
};

let isTabNavigation = false;

function isHandledByTarget({ key, target }) {
  if (key === " ") return isTabNavigation && target.matches("button, select, [type=checkbox]");
  return isEdited(target) || (isTabNavigation && target.matches("select, [role=slider]"));
}

function handleKey(event) {
  isTabNavigation ||= event.key === "Tab";
  const action = ACTIONS_BY_KEY[event.key];
  if (!action || event.altKey || event.ctrlKey || event.metaKey || isHandledByTarget(event)) return;
  event.preventDefault();
  event.stopPropagation();
  if (!isTabNavigation) event.target.blur(); // some browsers activate a focused button when Space is released
  action();
}

export function connectKeyboard() {
  addEventListener("pointerdown", () => (isTabNavigation = false), { capture: true });
  addEventListener("keydown", handleKey, { capture: true });
}
