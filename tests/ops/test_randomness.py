import zlib

import numpy as np
import pytest

from hotlap.ops.randomness import derive_seed


@pytest.mark.parametrize(("seed", "index"), [(0, 0), (5, 9), (2**32 - 1, 1), (2**32, 1), (1, 2**40)])
def test_seeds_of_any_size_are_those_that_stored_runs_were_drawn_with(seed, index):
    expected = np.random.SeedSequence([seed, zlib.crc32(b"replay"), index]).generate_state(1)[0] >> 1
    assert derive_seed(seed, "replay", index) == expected
