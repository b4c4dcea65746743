"""Profiles in the spec's own terms: from an XLA trace to a report by spec path."""
