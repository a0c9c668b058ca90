# Images, and a table of the objects that move against the background, with their identities, boxes and speeds.
extends: reconstruct-fast
stages:
  flow:     {type: fine_flow, inputs: {intervals: intervals}}
  segments: {type: moving_segments, inputs: {flow: flow, image: image}}
  tracks:   {type: track, inputs: {segments: segments, image: image}}
save: [image, tracks]
