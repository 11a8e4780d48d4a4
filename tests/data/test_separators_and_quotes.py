import random

import pytest
from reading import plain

from covey.data import read_table

pytestmark = pytest.mark.filterwarnings("error")
ROWS = [["unit", "cycle", "drift"], ["1", "1", "-0.25"], ["1", "2", "0.75"], ["2", "1", "0.5"]]
WANT = {"1": {"cycle": [1, 2], "drift": [-0.25, 0.75]}, "2": {"cycle": [1], "drift": [0.5]}}


@pytest.fixture
def read(tmp_path):
    def read(text, client=None, **options):
        (tmp_path / "t.txt").write_text(text, encoding="utf-8")
        return plain(read_table(tmp_path / "t.txt", client, **options))

    return read


def joined(separator, rows=ROWS):
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("separator", [" ", "   ", "::", "||", "~|~", "~", "^", "\x01", " <> "])
def test_a_separator_is_found(read, separator):
    assert read(joined(separator), "unit") == WANT
    assert read(joined(separator))["t"]["drift"] == [-0.25, 0.75, 0.5]
    assert read(joined(separator, ROWS[1:]), "unit", columns=ROWS[0]) == WANT
    with pytest.raises(ValueError, match=r"row 1: this should be the header.*columns="):
        read(joined(separator, ROWS[1:]))


@pytest.mark.parametrize(
    ("written", "given"), [(":", ":"), ("§", "§"), (".*", ".*"), ("\t", "tab"), (" \t ", "space")]
)
def test_a_separator_can_be_named(read, written, given):
    assert read(joined(written), "unit", separator=given) == WANT


def test_aligned_columns_with_quoted_text(read):
    text = ' 18.0   8\t"chevy malibu"  \n  9.5  12\t"buick"\n'
    want = {"mpg": [18, 9.5], "n": [8, 12], "car": ["chevy malibu", "buick"]}
    assert read(text, columns=list(want)) == {"t": want}
    with pytest.raises(ValueError, match="this should be the header"):
        read(text)


@pytest.mark.parametrize("header", ["name", "full name"])
def test_one_column_of_words_stays_whole(read, header):
    assert read(f"{header}\nAnn Lee\nBo Ek\n") == {"t": {header: ["Ann Lee", "Bo Ek"]}}


def test_a_mark_that_starts_every_cell_is_kept(read):
    assert read("1,#fff\n2,#000\n", columns=["n", "c"])["t"]["c"] == ["#fff", "#000"]


def test_a_short_row_between_spaces_is_named(read):
    with pytest.raises(ValueError, match="row 3: the header has 3 columns, but the row has 2"):
        read("a b c\n1 2 3\n4 5\n6 7 8\n")


@pytest.mark.parametrize("separator", ["\t", "|", "::", " "])
def test_stray_quotes_swallow_no_rows(read, separator):
    text = joined(separator, [["who", "said"], ["a", '"Well'], ["b", "no"], ["c", 'yes"']])
    with pytest.raises(ValueError, match=r"row 2, column 'said'.*stray quotes.*quote='none'"):
        read(text, "who", separator=separator)
    said = read(text, separator=separator, quote="none")["t"]["said"]
    assert said == ['"Well', "no", 'yes"']
    assert list(read(text, "who", separator=separator, quote='"')) == ["a"]


def test_ditto_marks_in_a_csv_give_a_warning(read):
    text = 'who,ward,n\na,",1\nb,",2\nc,east,3\n'
    with pytest.warns(UserWarning, match="row 2, column 'ward'.*stray quotes"):
        read(text)
    assert read(text, quote="none")["t"]["n"] == [1, 2, 3]
    assert read('who,at,n\na,"1, Elm\nRye, Kent, UK",1\n')["t"]["at"] == ["1, Elm\nRye, Kent, UK"]


@pytest.mark.parametrize("seed", range(12))
def test_quoted_cells_come_back_as_they_were_written(read, seed):
    rng = random.Random(seed)
    separator, quote = ["::", " ", "~|~", ","][seed % 4], "\"'"[seed % 3 == 0]
    words = ["w" + "".join(rng.choices(" :~|,\n\"'é", k=rng.randrange(7))) + "w" for _ in range(60)]
    cells = [quote + word.replace(quote, 2 * quote) + quote for word in words]
    rows = [["a", "b"], *zip(cells[:30], cells[30:], strict=True)]
    found = read(joined(separator, rows), separator=separator, quote=quote)
    assert found == {"t": {"a": words[:30], "b": words[30:]}}


def test_each_column_has_its_own_decimal_mark(read):
    want = {"a": [1.5, 1234], "b": [2.5, 1.234]}
    assert read("a;b\n1,5;2.5\n1.234;1.234\n") == {"t": want}
    with pytest.raises(ValueError, match=r"column 'c'.*decimal="):
        read("a;b;c\n1,5;2.5;1.234\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"separator": ""}, "what stands between cells"),
        ({"separator": '"'}, "no quote"),
        ({"quote": "''"}, "one mark"),
        ({"sheet": "May"}, "sheet= is for files such as .xlsx"),
    ],
)
def test_an_option_without_sense_is_refused(read, options, message):
    with pytest.raises(ValueError, match=message):
        read(joined(","), **options)
