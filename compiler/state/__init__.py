"""The state that sequences keep between steps: a module for each kind, its arrays, and the batch that addresses it."""
