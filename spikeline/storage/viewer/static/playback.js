// Stepping and playback.

import { loadFrames } from "./frames.js";
import { getReadout, isUnfinished } from "./outputs.js";
import { getCurrentReadout, getNewestReadout, getSharedRanges, getTimeline, getVisibleOutputs } from "./selection.js";
import { setState, state } from "./state.js";
import { createTask, sleep } from "./tasks.js";

const FRAME_INTERVAL_MS = 40;

export const getStep = () => Math.max(1, Math.round(state.step));

const getSteppedReadout = (stepCount) => getCurrentReadout() + stepCount * getStep() * getTimeline().stride;

export function stepBy(stepCount) {
  if (getTimeline()) setState({ readout: Math.max(0, getSteppedReadout(stepCount)) });
}

// Playback loops at the end, and waits before a frame that a run has not committed yet.
function advanceFrame() {
  const timeline = getTimeline();
  const steppedReadout = getSteppedReadout(1);
  const isLooping = steppedReadout >= getReadout(timeline, timeline.item_count) && !timeline.is_growing;
  const readout = isLooping ? getFirstReadout() : steppedReadout;
  const isAvailable = getSharedRanges().some(([start, stop]) => start <= readout && readout < stop);
  if (isLooping || isAvailable || !getVisibleOutputs().some(isUnfinished)) setState({ readout });
}

// Return the read-out of the first frame of the timeline in the shared ranges.
function getFirstReadout() {
  const timeline = getTimeline();
  const start = getSharedRanges()[0]?.[0] ?? 0;
  return getReadout(timeline, Math.max(0, Math.ceil((start - timeline.first_readout) / timeline.stride)));
}

const play = createTask(async () => {
  while (state.isPlaying) {
    await Promise.all([loadFrames(), sleep(FRAME_INTERVAL_MS)]);
    if (state.isPlaying && getTimeline()) advanceFrame();
  }
});

export function togglePlayback() {
  const isRestarting = !state.isPlaying && getTimeline() && getCurrentReadout() === getNewestReadout();
  const readout = isRestarting ? getFirstReadout() : (getCurrentReadout() ?? state.readout);
  setState({ isPlaying: !state.isPlaying, readout });
  play();
}
