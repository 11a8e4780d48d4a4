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


@pytest.mark.parametrize("separator", ["\t", "|", "::", " ", ",", ";"])
def test_stray_quotes_swallow_no_rows(read, separator):
    text = joined(separator, [["who", "said"], ["a", '"Well'], ["b", "no"], ["c", 'yes"']])
    with pytest.raises(ValueError, match=r"row 2, column 'said'.*stray quotes.*quote='none'"):
        read(text, "who", separator=separator)
    said = read(text, separator=separator, quote="none")["t"]["said"]
    assert said == ['"Well', "no", 'yes"']
    assert list(read(text, "who", separator=separator, quote='"')) == ["a"]


def test_ditto_marks_in_a_csv_are_refused(read):
    text = 'who,ward,n\na,",1\nb,",2\nc,east,3\n'
    with pytest.raises(ValueError, match=r"row 2, column 'ward'.*stray quotes"):
        read(text)
    assert read(text, quote="none")["t"]["n"] == [1, 2, 3]
    assert read('who,at,n\na,"1, Elm\nRye, Kent, UK",1\n')["t"]["at"] == ["1, Elm\nRye, Kent, UK"]


@pytest.mark.parametrize("seed", range(40))
def test_no_row_is_lost_to_stray_quotes(read, seed):
    rng = random.Random(seed)
    width, separator = rng.randint(1, 4), rng.choice(",;\t")
    choices = [rng.choice([["1", "25", "3.5"], ["fine", "so so"]]) for _ in range(width)]
    rows = [list(map(rng.choice, choices)) for _ in range(12)]
    first, last = sorted(rng.sample(range(12), 2))
    column = rng.randrange(width)
    rows[first][column], rows[last][column] = '"dizzy', 'wound of 2"'
    if last - first > 3:
        rows[first + 1] = rng.choice([[" "], [*rows[first + 1], "more"]])
    with pytest.raises(ValueError, match="stray quotes"):
        read(joined(separator, [list("abcd"[:width]), *rows]), separator=separator)


def test_quoted_lines_that_cannot_be_rows_are_one_cell(read):
    notes = ["Seen today\nwell, rested, home", "fine"]
    assert read(f'n,age,note\n1,50,"{notes[0]}"\n2,60,fine\n')["t"]["note"] == notes
    verses = ["So\nfair, foul", "Come, come", "Out,\nout", "Stay\nhere"]
    assert read("who,said\n" + "".join(f'a,"{v}"\n' for v in verses))["t"]["said"] == verses


@pytest.mark.parametrize(
    "rows",
    [
        ["Ann Lee,1961-03-04,positive", "Bo Ek,1970-01-01,negative"],
        ["Ann Lee,4/3/1961 08:30,x", "Bo Ek,,y"],
        ["Ann Lee,04MAR1961,x"],
        ["Ann Lee,4.3.1961,x", "Bo Ek,1.1.1970,y"],
        ["Ann Lee,MRN0012,x", "Bo Ek,MRN0345,y", "Cy Oh,MRN1000,z"],
        ["Ann Lee,NA,120/80", "Bo Ek,61,135/85", "Cy Oh,45,90/60"],
        [f"Person {letter},{'mf'[at % 2]},flu" for at, letter in enumerate("ABCDEFG")],
    ],
)
def test_a_first_patient_is_no_header(read, rows):
    with pytest.raises(ValueError, match=r"row 1: this should be the header.*columns="):
        read("\n".join(rows))
    assert len(read("\n".join(rows), columns=list("abc"))["t"]["a"]) == len(rows)


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ("ward,2024-01-01,2024-01-02", ["a,1,2", "b,3,4"]),
        ("age,treatment", ["50,treatment", "60,control"] * 3),
        ("sex,smoker", ["m,smoker", "f,never"] * 3),
        ("word,icd10", ["word,icd11", "deed,icd12"]),
    ],
)
def test_names_may_resemble_values(read, names, rows):
    assert list(read("\n".join([names, *rows]))["t"]) == names.split(",")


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
