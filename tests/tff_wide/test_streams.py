import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tff_wide import streams

NUMBERS = st.integers(0, 2**32 - 1) | st.integers(2**32, 2**130)


@given(NUMBERS, st.sampled_from(streams.Stream), st.lists(NUMBERS, max_size=2))
def test_a_stream_is_numpys_for_its_seed_and_position(seed, stream, position):
    expected = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))
    ours = streams.generator(seed, stream, *position)
    assert ours.bit_generator.state == expected.bit_generator.state
