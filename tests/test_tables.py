import csv
import io

from sfda_lightning.spreadsheets import csv_text, from_cell
from sfda_lightning.tables import markdown_table


def test_a_markdown_table_shows_its_cells_as_they_are():
    assert markdown_table([["name", "score"], ["007", "1.50"], ["a|\r\n*b*", 2]]).splitlines() == [
        "| name      |   score |",
        "|:----------|--------:|",
        "| 007       |    1.50 |",
        r"| a\| \*b\* |       2 |",
    ]


def test_csv_escapes_text_but_not_numbers():
    [cells] = csv.reader(io.StringIO(csv_text([["-1", -1, None, " =a\r", "\udce9"]]), newline=""))
    assert cells == ["'-1", "-1", "", "' =a\r", r"\udce9"]
    assert [from_cell(cell) for cell in cells[3:]] == [" =a\r", "\udce9"]
