import pytest

from separa.report.cards import write_page


def test_write_page_rejects_non_html_suffix(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.html; got 'a\.pdf'"):
        write_page(tmp_path / "a.pdf", "", None, metrics=[], summary=[], notes=[], sections={})
    assert not list(tmp_path.iterdir())
