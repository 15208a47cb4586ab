"""Tests of the delimited text parser."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil_drivers.core.errors import InputError
from hil_drivers.io.tables.parser import read_table

FUZZ_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def parse_content(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def parse_content(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        table = read_table(path)
        return table.names, np.transpose(
            [table.parse_column(index) for index in range(len(table.names))]
        )

    return parse_content


@FUZZ_SETTINGS
@given(
    hundredths=st.lists(st.tuples(*[st.integers(-(10**6), 10**6)] * 3), min_size=1, max_size=6),
    delimiter=st.sampled_from([",", ", ", ";", "\t", " ", "   "]),
    mark=st.sampled_from(".,"),
    quote=st.sampled_from(["", '"']),
    preamble=st.sampled_from(["", "\ufeff", "Session 2, left side\n\n", "# a; b\nRate,25\n"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    trailing=st.booleans(),
)
def test_read_table_gives_same_numbers_in_any_dialect(
    parse_content, hundredths, delimiter, mark, quote, preamble, newline, trailing
):
    values = np.array(hundredths) / 100
    quote = '"' if mark in delimiter else quote
    rows = [["a", "b", "c"]] + [[f"{v:.2f}".replace(".", mark) for v in row] for row in values]
    lines = [delimiter.join(quote + cell + quote for cell in row) for row in rows]
    names, parsed = parse_content(
        preamble + "".join(line + delimiter * trailing + newline for line in lines)
    )
    assert names == ["a", "b", "c"]
    assert np.array_equal(parsed, values)


@FUZZ_SETTINGS
@given(st.text('019.,;-e"# \t\nx', max_size=40) | st.binary(max_size=20))
def test_read_table_raises_only_input_error_on_arbitrary_content(parse_content, content):
    with suppress(InputError):
        parse_content(content)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a;b\n1,234;0,5", [[1.234, 0.5]]),
        ("a;b\n1.3E+01;0,5", [[13, 0.5]]),
        ("a,b\n−1e2,+.5", [[-100, 0.5]]),
        ("# a b\n1 2\n# pause\n3 4", [[1, 2], [3, 4]]),
        ("a,b\n# started at noon\n1,2", [[1, 2]]),
        ("a,b\n1,\n,\n3,4\n5,6", [[1, np.nan], [3, 4], [5, 6]]),
    ],
)
def test_read_table_parses_number_formats_comments_and_missing_values(
    parse_content, text, expected
):
    names, parsed = parse_content(text)
    assert names == ["a", "b"]
    np.testing.assert_array_equal(parsed, expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows of numbers"),
        ("a,b\n", "no rows of numbers"),
        (b"\x89PNG\0\0\xff", "neither text nor a workbook"),
        (b"PK\3\4\0\0", "corrupt or encrypted workbook"),
        ("a;b\n1;1,234", "line 2: '1,234' in column b is ambiguous"),
        ("a;b\n0,5;1.234", "line 2: '1.234' in column b is ambiguous"),
        ("1,5\n2,5", "one number or two"),
        ("a,b\n1,oops\n2,3\n4,5", "line 2: 'oops'"),
        ("a,b\n1,2\n\n3,inf", "line 4: 'inf'"),
        ("a,b\n1,1_0", "'1_0'"),
        ("a,b\n1,5,2,5", "line 2 has 4 cell"),
        ("a,b\n1,2\n3,4\n5", "line 4 has 1 cell"),
        ('a,b\n1,2\n3,"4\n5,6\n7,8', "line 3 has an unclosed quote"),
    ],
)
def test_read_table_rejects_invalid_or_ambiguous_content(parse_content, content, message):
    with pytest.raises(InputError, match=message):
        parse_content(content)
