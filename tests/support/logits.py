"""Compares the logits of two libraries."""

import numpy as np


def assert_close(ours, theirs):
    """They agree within 1e-3, and are large enough for that to mean something."""
    assert np.abs(theirs).max() > 0.5
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)
