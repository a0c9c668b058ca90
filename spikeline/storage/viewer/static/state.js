// The state of the page. Controls change it with `setState`, and each component updates itself from it.

export const NEWEST = "newest";

// What the user has chosen, and the URL holds. A value of null selects the default.
export const DEFAULT_VIEW = {
  recording: null,
  layout: "side",
  hidden: [], // the names of the outputs that the side-by-side layout omits
  left: null, // the names of the two outputs of the other layouts
  right: null,
  readout: null, // a number, or NEWEST
  step: 1, // frames
  gain: null,
  gamma: null,
  red_gain: null,
  blue_gain: null,
  max_flow: null,
  max_difference: null,
  overlay: true,
  zoom: 1,
  center: null, // [x, y] of the panes' center, in scene coordinates
  pixel: null, // [x, y] of the charts' pixel, in scene coordinates
  wipe: 0.5, // the divider's position, as a fraction of the pane's width
};

export const state = {
  ...DEFAULT_VIEW,
  isPlaying: false,
  displaySettings: null, // the response of the endpoint `display-settings`
  recordings: [],
  outputs: null, // the descriptions of the outputs of `recording`, once they are loaded
  difference: null, // the description of the difference that was loaded last
  estimatedExposure: {},
  frames: new Map(), // the loaded content of the visible outputs, by their id
};

const listeners = [];

// Call `listener` after each change of the state.
export const subscribe = (listener) => listeners.push(listener);

// Call `listener` after each change of the state that changes the JSON value `getKey()`.
export function subscribeToKey(getKey, listener) {
  let lastKey;
  subscribe(() => {
    const key = JSON.stringify(getKey());
    if (key === lastKey) return;
    lastKey = key;
    listener();
  });
}

export function setState(changes) {
  const isOtherRecording = "recording" in changes && changes.recording !== state.recording;
  Object.assign(state, isOtherRecording && { outputs: null }, changes);
  for (const listener of listeners) listener();
}
