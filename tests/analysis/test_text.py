from aggbench.analysis.text import Table, plain


def test_cells_are_aligned_as_a_terminal_shows_them_and_never_parsed():
    rows = [["模型", "007", "1e3"], ["e\u0301", "[red]", "0.10"], [" short"], ["a\nb", "", "nan"]]
    assert plain(Table("Title", ["name", "id", "time"], rows, left=2)).splitlines() == [
        "Title",
        "name    id     time",
        "------  -----  ----",
        "模型    007     1e3",
        "e\u0301       [red]  0.10",
        " short",
        r"a\nb            nan",
    ]


def test_a_first_cell_that_does_not_fit_gets_its_own_line():
    fits, too_long = "a" * 94, "b" * 95
    lines = plain(Table("", ["name", "time"], [[fits, "1"], [too_long, "2"]])).splitlines()
    assert lines[2:] == [f"{fits}     1", too_long, "2".rjust(100)]


def test_a_table_may_have_no_rows():
    assert plain(Table("", ["name"], [])) == "name\n----"
