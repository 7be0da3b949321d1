"""The derivative rules, and the sweep that applies them from the last step to the first."""
