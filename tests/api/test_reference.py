import runpy
from pathlib import Path

GENERATOR = Path(__file__).parents[2] / "docs/reference/generate.py"


def test_reference_pages_are_up_to_date():
    pages = runpy.run_path(str(GENERATOR))["render_pages"]()
    assert len(pages) == 2
    for path, expected in pages.items():
        assert path.read_text() == expected, f"{path.name} is out of date; run `python docs/reference/generate.py`"
