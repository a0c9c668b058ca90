from hypothesis import given
from hypothesis import strategies as st

from spikeline.core.range_set import RangeSet

RANGE_LISTS = st.lists(st.builds(range, st.integers(0, 40), st.integers(0, 40)), max_size=5)


@given(RANGE_LISTS, RANGE_LISTS, st.integers(1, 9))
def test_operations_match_builtin_sets(first_ranges, second_ranges, chunk_size):
    a, b = RangeSet.from_ranges(first_ranges), RangeSet.from_ranges(second_ranges)
    left, right = set().union(*first_ranges), set().union(*second_ranges)
    assert (list(a | b), list(a - b), list(a & b)) == (sorted(left | right), sorted(left - right), sorted(left & right))
    assert list(reversed(a.get_chunk_indices(chunk_size))) == sorted(
        {index // chunk_size for index in left}, reverse=True
    )
