"""The docs' tables are those that docs/tables.py makes from the records in results/."""

import re

from docs import tables


def test_each_table_is_shown_once_and_is_up_to_date():
    texts = [page.read_text("utf-8") for page in tables.PAGES]
    assert sorted(re.findall(r"<!-- table: (\S+) -->\n\n\|", "".join(texts))) == sorted(tables.TABLES)
    for text in texts:
        assert tables.filled(text) == text, "Run `python docs/tables.py`."
