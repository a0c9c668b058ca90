"""The task-independent trainer. A task, in `spikeline.learning.NAME.task`, provides networks, losses and scores."""
