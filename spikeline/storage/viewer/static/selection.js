// Derives from the state which outputs and which read-out are shown.

import { getItemReadout, getReadout, intersectRanges, isCommitted, isTable } from "./outputs.js";
import { NEWEST, state } from "./state.js";

export const getOutputs = () => state.outputs ?? [];

export const findOutput = (name) => getOutputs().find((output) => output.name === name);

export const getFrameOutputs = () => getOutputs().filter((output) => !isTable(output));

// The layouts other than "side" need two outputs with frames.
export const getLayout = () => (getFrameOutputs().length > 1 ? state.layout : "side");

// Return the left and the right output. By default, they are of one kind, and preferably images.
export function getOutputPair() {
  const outputs = getFrameOutputs();
  const findFirst = (...predicates) => predicates.map((predicate) => outputs.find(predicate)).find(Boolean);
  const left = findFirst(
    ({ name }) => name === state.left,
    ({ kind }) => kind === "image",
    () => true,
  );
  const right = findFirst(
    ({ name }) => name === state.right,
    (output) => output !== left && output.kind === left.kind,
    (output) => output !== left,
  );
  return [left, right];
}

export const getDifferenceId = () => JSON.stringify(getOutputPair().map(({ id }) => id));

// Return the description of the visible difference, once it is loaded.
export const getDifference = () =>
  getLayout() === "difference" && state.difference?.id === getDifferenceId() ? state.difference : null;

export function getVisibleOutputs() {
  if (getLayout() === "side") return getOutputs().filter(({ name }) => !state.hidden.includes(name));
  return [...getOutputPair(), getDifference()].filter(Boolean);
}

// Tracks are drawn over an image if there is one. Other tables are always shown as rows.
export const isShownAsRows = (output) => isTable(output) && !(state.overlay && output.backgrounds.length);

// Return the image that `output` is drawn over at `readout`, if any.
export function findBackground(output, readout) {
  const candidates = state.overlay ? output.backgrounds.map(findOutput) : [];
  // An image of another stride or start could show an earlier time.
  const isSimultaneous = (image) => getItemReadout(image, readout) === getItemReadout(output, readout);
  return candidates.find((image) => isCommitted(image, readout) && isSimultaneous(image));
}

// The timeline is the visible output with the largest stride. It is undefined if no output is visible.
export const getTimeline = () => getVisibleOutputs().toSorted((a, b) => b.stride - a.stride)[0];

// Return the read-out ranges that the visible outputs have all committed. An output is ignored if it would leave none.
export const getSharedRanges = () =>
  getVisibleOutputs().reduce((ranges, output) => {
    const sharedRanges = ranges.length ? intersectRanges(ranges, output.committed_readouts) : output.committed_readouts;
    return sharedRanges.length ? sharedRanges : ranges;
  }, []);

export const getNewestReadout = () => getItemReadout(getTimeline(), (getSharedRanges().at(-1)?.[1] ?? 0) - 1);

// Return the read-out of the current frame of the timeline, or null if no output is visible.
export function getCurrentReadout() {
  const timeline = getTimeline();
  if (!timeline) return null;
  if (state.readout === NEWEST) return getNewestReadout();
  if (state.readout !== null) return getItemReadout(timeline, state.readout);
  // By default, the first frame that all outputs have. The first item of a flow is empty.
  const firstReadouts = getVisibleOutputs().map((output) => getReadout(output, output.kind === "flow" ? 1 : 0));
  return getItemReadout(timeline, Math.max(...firstReadouts) + timeline.stride - 1);
}
