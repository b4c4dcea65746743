"""Splits a test's cases between the README's quick run and the rest."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def quick_only(cases, quick):
    """All the cases, of which those outside `quick` are slow."""
    assert set(quick) <= set(cases)
    return [case if case in quick else slow(case) for case in cases]
