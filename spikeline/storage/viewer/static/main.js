// Connects the components to the state, and starts loading the store.

import { connectExposureControls } from "./exposure_controls.js";
import { connectFrames } from "./frames.js";
import { connectKeyboard } from "./keyboard.js";
import { connectOutputControls } from "./output_controls.js";
import { connectPanes } from "./panes.js";
import { startPolling } from "./polling.js";
import { connectTimeControls } from "./time_controls.js";
import { connectTraces } from "./traces.js";
import { connectUrl } from "./url.js";

connectOutputControls();
connectExposureControls();
connectTimeControls();
connectKeyboard();
connectPanes();
connectFrames();
connectTraces();
connectUrl();
startPolling();
