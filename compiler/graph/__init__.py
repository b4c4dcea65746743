"""The typed graph that a spec becomes, and the passes that rewrite it."""
