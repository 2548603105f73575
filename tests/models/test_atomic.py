import resource

import pytest
import torch
from safetensors.torch import save_file

from sfda_lightning.files import atomic


def test_a_failure_keeps_the_old_file_and_leaves_nothing(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("write", [torch.save, save_file, lambda _, path: path.write_text("x" * 10**6)])
def test_a_write_that_finds_no_room_names_the_file_and_the_cause(tmp_path, write):
    path, limits = tmp_path / "result", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_text("old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{path}: File too large"), atomic(path) as temporary:
            write({"weight": torch.zeros(10**6)}, temporary)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_new_file_has_ordinary_permissions_in_a_new_folder(tmp_path):
    (tmp_path / "plain").touch()
    with atomic(tmp_path / "new" / "file") as temporary:
        temporary.chmod(0o600)
    assert (tmp_path / "new" / "file").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_replaced_file_keeps_its_permissions_and_its_links(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    with atomic(link) as temporary:
        temporary.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)
