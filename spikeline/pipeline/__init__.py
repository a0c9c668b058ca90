"""From a graph file to a plan, and from the plan to workers."""
