"""From a graph to a step function: kernel choice, emission and shape buckets."""
