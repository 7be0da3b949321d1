"""From a kernel to a graph that is ready to be differentiated."""
