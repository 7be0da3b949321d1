import pytest

from tilecore import memo


def test_a_memo_warns_once_and_forgets_its_oldest_entries():
    squares = memo.Memo("there are {count} squares")
    with pytest.warns(memo.RecompileWarning, match=f"there are {memo.WARN_AT} squares") as caught:
        for n in range(memo.LIMIT + 10):
            assert squares.add(n, n * n) == n * n
    assert len(caught) == 1 and list(squares) == list(range(10, memo.LIMIT + 10))
    assert squares.add(20, "late") == 400
