// Keeps the view in the URL's fragment, so that a reload or a shared URL restores it.

import { DEFAULT_VIEW, NEWEST, setState, state, subscribe } from "./state.js";
import { createTask, sleep } from "./tasks.js";

const WRITE_INTERVAL_MS = 350; // browsers limit the rate of calls to `history.replaceState`

const parseText = ([text]) => text;

function parseNumber([text]) {
  return text && Number.isFinite(Number(text)) ? Number(text) : null;
}

function parsePoint(texts) {
  const point = texts.map((text) => parseNumber([text]));
  return point.length === 2 && !point.includes(null) ? point : null;
}

// Each parser takes all values of its key, and returns null if they are invalid. Other keys hold a number.
const PARSERS = {
  recording: parseText,
  layout: ([text]) => (["side", "wipe", "difference"].includes(text) ? text : null),
  hidden: (texts) => texts,
  left: parseText,
  right: parseText,
  readout: (texts) => (texts[0] === NEWEST ? NEWEST : parseNumber(texts)),
  overlay: ([text]) => text !== "false",
  center: parsePoint,
  pixel: parsePoint,
};

function readUrl() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const parseValue = (key) => (PARSERS[key] ?? parseNumber)(parameters.getAll(key)) ?? DEFAULT_VIEW[key];
  setState(Object.fromEntries(Object.keys(DEFAULT_VIEW).map((key) => [key, parseValue(key)])));
}

const writeUrl = createTask(async () => {
  const changedKeys = Object.keys(DEFAULT_VIEW).filter((key) => state[key] !== DEFAULT_VIEW[key]);
  const entries = changedKeys.flatMap((key) => [state[key]].flat().map((value) => [key, value]));
  const fragment = String(new URLSearchParams(entries));
  if (fragment === location.hash.slice(1)) return;
  history.replaceState(null, "", `#${fragment}`);
  await sleep(WRITE_INTERVAL_MS);
});

export function connectUrl() {
  readUrl();
  addEventListener("hashchange", readUrl);
  subscribe(writeUrl);
}
