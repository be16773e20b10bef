import os

import pytest

from yolo_dali.sources import find_files


@pytest.fixture
def tree(tmp_path):
    for name in ("b.mp4", "a.JPG", "B.png", ".hidden.jpg", "notes.doc", "jpg", "w.webm", "cam[1]/c.jpg", "sub/x/d.mkv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def names(source, root):
    return [[os.path.relpath(path, root) for path in kind] for kind in find_files(source)]


def test_a_folder_gives_images_then_videos_by_code_point(tree):
    assert names(tree, tree) == [["B.png", "a.JPG"], ["b.mp4"]]


def test_patterns(tree):
    assert names(f"{tree}/**/*.mkv", tree) == [[], ["sub/x/d.mkv"]]
    assert names(f"{tree}/[aB]*", tree) == [["B.png", "a.JPG"], []]


def test_brackets_in_a_folder_name(tree):
    assert names(tree / "cam[1]", tree) == names(f"{tree}/cam[1]/*.jpg", tree) == [["cam[1]/c.jpg"], []]


def test_webm_only_when_it_is_named(tree):
    assert names(tree / "w.webm", tree) == names(f"{tree}/*.webm", tree) == [[], ["w.webm"]]
    assert names(f"{tree}/*", tree)[1] == ["b.mp4"]


def test_lists_are_sorted_and_keep_duplicates(tree):
    assert names((tree / "a.JPG", str(tree / "B.png"), tree / "a.JPG"), tree) == [["B.png", "a.JPG", "a.JPG"], []]


def test_a_link_is_resolved_only_when_it_is_named(tree):
    (tree / "sub/link.jpg").symlink_to(tree / "a.JPG")
    assert names(tree / "sub/link.jpg", tree)[0] == ["a.JPG"]
    assert names(tree / "sub", tree)[0] == ["sub/link.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        "é f.jpg\nb.mp4",
        "\ufeffé f.jpg\r\nb.mp4\r\n",
        "\n  é f.jpg \t\n\n \nb.mp4 \n\n",
        "é f.jpg\rb.mp4\r",
        '"é f.jpg"\n"b.mp4"',
    ],
    ids=["clean", "windows", "spaces", "old mac", "copied as path"],
)
def test_a_list_file_as_people_save_it(tree, monkeypatch, text):
    monkeypatch.chdir(tree)
    (tree / "é f.jpg").touch()
    (tree / "list.TXT").write_bytes(text.encode())
    assert names("list.TXT", tree) == [["é f.jpg"], ["b.mp4"]]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_list_in_another_encoding(tree, encoding):
    (tree / "list.txt").write_bytes("é.jpg\n".encode(encoding))
    with pytest.raises(ValueError, match=r"list\.txt is not UTF-8"):
        find_files(tree / "list.txt")


def test_errors_have_yolov5s_types(tree):
    with pytest.raises(FileNotFoundError, match=r"gone\.mp4 does not exist"):
        find_files(tree / "gone.mp4")
    with pytest.raises(AssertionError, match="No images or videos found"):
        find_files(tree / "sub")
    with pytest.raises(TypeError, match="got 0"):
        find_files(0)
