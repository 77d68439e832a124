import pytest

from ipd.errors import InputError
from ipd.files import check_suffix, replace_atomically, write_atomically


def test_interrupted_write_leaves_only_the_original_file(tmp_path):
    write_atomically(path := tmp_path / "a.png", b"old")
    with pytest.raises(KeyboardInterrupt), replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"incomplete")
        assert temporary_path.suffix == ".png"
        raise KeyboardInterrupt
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("a.png", b"old")]


def test_write_follows_a_symlink(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "target")
    write_atomically(link, b"new")
    assert link.is_symlink() and (tmp_path / "target").read_bytes() == b"new"


def test_only_a_suffix_of_another_format_is_rejected(tmp_path):
    for name in ("model", "model-v1.2", "model.SafeTensors"):
        check_suffix(tmp_path / name, ".safetensors")
    with pytest.raises(InputError, match=r"writes \.safetensors files, not \.onnx"):
        check_suffix(tmp_path / "m.onnx", ".safetensors")
