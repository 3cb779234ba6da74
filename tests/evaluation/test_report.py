from tdoanet.evaluation.report import print_table, write_csv

ROWS = [{"method": "=1+1.ckpt", "rate": "0.001", "error": -1.2345}, {"method": "  published", "pairs": 3}]


def test_a_table_rounds_its_numbers_and_leaves_text_and_gaps_alone(capsys):
    print_table(ROWS)
    _, _, first, second = (line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines())
    assert [cell.strip() for cell in first] == ["=1+1.ckpt", "0.001", "-1.23", ""]
    assert [cell.strip() for cell in second] == ["published", "", "", "3"]
    assert second[0].startswith("   ")


def test_a_spreadsheet_runs_no_label_as_a_formula(tmp_path):
    write_csv(ROWS, tmp_path / "new" / "rooms.csv")
    assert (tmp_path / "new" / "rooms.csv").read_text().splitlines()[1] == "'=1+1.ckpt,0.001,-1.2345,"
