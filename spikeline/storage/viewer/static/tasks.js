// Asynchronous tasks: coalescing of calls, retries, the error banner and the busy indicator.

import { ui } from "./dom.js";

const BUSY_DELAY_MS = 500;
const errorsBySource = new Map();
const failedTasks = new Set();

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Show `message` in the banner, in place of the last one of `source`. An empty `message` removes it.
export function setError(source, message) {
  if (message) errorsBySource.set(source, message);
  else errorsBySource.delete(source);
  ui.error.textContent = [...new Set(errorsBySource.values())].join("\n");
  ui.error.hidden = !errorsBySource.size;
}

// Return a function that runs `action`, never concurrently, and shows its error until a later run succeeds.
// Calls during a run share one more run, so no queue builds up. The returned promise never rejects.
export function createTask(action) {
  let lastRun = Promise.resolve();
  let pendingRun = null;
  async function runAction() {
    pendingRun = null;
    failedTasks.delete(task);
    try {
      await action();
      setError(task, "");
    } catch (error) {
      failedTasks.add(task);
      setError(task, error.message);
    }
  }
  const task = () => (pendingRun ??= lastRun = lastRun.then(runAction));
  return task;
}

export function retryFailedTasks() {
  for (const task of failedTasks) task();
}

// Await `action()`. If it is slow, mark `element` as busy meanwhile, because its content is out of date.
export async function runWithBusyIndicator(element, action) {
  const timer = setTimeout(() => (element.ariaBusy = "true"), BUSY_DELAY_MS);
  try {
    await action();
  } finally {
    clearTimeout(timer);
    element.ariaBusy = "false";
  }
}
