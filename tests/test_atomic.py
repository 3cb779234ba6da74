from concurrent.futures import ThreadPoolExecutor

import pytest

from tdoanet.atomic import replacing


def test_a_failed_write_leaves_the_older_file_and_nothing_else(tmp_path):
    (path := tmp_path / "model.ckpt").write_text("older")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:  # noqa: PT012
        partial.write_text("ha")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]


def test_a_link_and_the_permissions_of_its_file_are_kept(tmp_path):
    (path := tmp_path / "real.csv").write_text("older")
    path.chmod(0o600)
    (link := tmp_path / "link.csv").symlink_to(path)
    with replacing(link) as partial:
        partial.write_text("newer")
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (True, "newer", 0o600)


def test_writers_at_the_same_time_do_not_mix(tmp_path):
    def write(letter):
        with replacing(tmp_path / "new" / "out.txt") as partial, partial.open("w", buffering=1) as file:
            file.writelines([f"{letter}\n"] * 200)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, "abcd"))
    [file] = (tmp_path / "new").iterdir()
    assert len(set(lines := file.read_text().split())) == 1
    assert len(lines) == 200
