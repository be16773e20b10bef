import os
import re
import traceback
import tracemalloc
from pathlib import Path

import av
import pytest

from harness import corpus
from tests.support import run_cleanly
from yolo_dali import LoadImages, LoadStreams
from yolo_dali.live.address import parse_sources
from yolo_dali.sources.finding import find_sources


@pytest.fixture
def tree(tmp_path):
    for name in ("b.mp4", "a.JPG", "B.png", ".hidden.jpg", "notes.doc", "jpg", "w.webm", "cam[1]/c.jpg", "sub/x/d.mkv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def names(source, root):
    found = find_sources(source)
    return [[os.path.relpath(path, root) for path, kind in found if kind == wanted] for wanted in ("image", "video")]


def test_a_folder_gives_images_then_videos_by_code_point(tree):
    assert names(tree, tree) == [["B.png", "a.JPG"], ["b.mp4"]]


def test_patterns(tree):
    assert names(f"{tree}/**/*.mkv", tree) == [[], ["sub/x/d.mkv"]]
    assert names(f"{tree}/[aB]*", tree) == [["B.png", "a.JPG"], []]


def test_brackets_in_a_folder_name(tree):
    assert names(tree / "cam[1]", tree) == names(f"{tree}/cam[1]/*.jpg", tree) == [["cam[1]/c.jpg"], []]


def test_a_video_that_yolov5_passes_over_is_read_only_when_it_is_named(tree, caplog):
    assert names(tree / "w.webm", tree) == names(f"{tree}/*.webm", tree) == [[], ["w.webm"]]
    assert names([tree, tree / "w.webm"], tree)[1] == ["b.mp4", "w.webm"]
    assert not caplog.records
    assert names(f"{tree}/*", tree)[1] == names(tree, tree)[1] == ["b.mp4"]
    assert caplog.text.count("w.webm: not one of YOLOv5's suffixes; to read such files") == 2


def test_a_folder_is_no_pattern_for_its_own_suffix(tmp_path):
    (tmp_path / "x.flv").mkdir()
    for name in ("a.flv", "b.mp4"):
        (tmp_path / "x.flv" / name).touch()
    assert names(tmp_path / "x.flv", tmp_path) == [[], ["x.flv/b.mp4"]]


def test_named_files_go_by_content_and_follow_those_that_yolov5_reads(tree, caplog):
    corpus.image(tree / "made.jpg").rename(tree / "0.jfif")
    corpus.image(tree / "made.png").rename(tree / os.fsdecode(b"1\xff"))
    corpus.video(tree / "made.mkv").rename(tree / "2.recording")
    corpus.video(tree / "made.gif", codec="gif", pix_fmt="rgb8").rename(tree / "3.animation")
    listed = [tree / name for name in ("0.jfif", os.fsdecode(b"1\xff"), "2.recording", "3.animation", "a.JPG", "b.mp4")]
    assert names(listed, tree) == [["a.JPG", "0.jfif", os.fsdecode(b"1\xff")], ["b.mp4", "2.recording", "3.animation"]]
    assert names(f"{tree}/*.jfif", tree) == [["0.jfif"], []]
    assert not caplog.records


def test_other_files_beside_the_media_get_one_warning_and_no_number(tree, caplog):
    (tree / "labels.txt").write_text("0 0.481719 0.634028 0.690625 0.713278\n" * 200)
    (tree / "README").write_text("Filmed in May.\n")
    (tree / "model.bin").write_bytes(bytes(range(250)) * 16)
    with av.open(str(tree / "song.mp3"), "w") as song:
        song.add_stream("mp3", 8000)
        cover = corpus.cover_art(song)
        song.start_encoding()
        song.mux(cover())
    others = [tree / name for name in ("labels.txt", "README", "model.bin", "song.mp3", "notes.doc")]
    assert names([*others, tree / "a.JPG", tree / "b.mp4"], tree) == [["a.JPG"], ["b.mp4"]]
    (warning,) = caplog.messages
    assert warning.endswith(f"README, {tree}/labels.txt, {tree}/model.bin and 2 more: neither an image nor a video")
    with pytest.raises(AssertionError, match="No images or videos found"):
        find_sources(tree / "README")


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
        find_sources(tree / "list.txt")


def test_a_list_under_an_ascii_locale(tree):
    (tree / "é.jpg").touch()
    (tree / "list.txt").write_bytes("é.jpg\n".encode())
    code = "import os, yolo_dali.sources.finding as s; print(os.fsencode(s.find_sources('list.txt')[0][0])[-6:])"
    assert run_cleanly(code, cwd=tree, LC_ALL="C", PYTHONUTF8="0") == f"{'é.jpg'.encode()}\n"


def test_errors_have_yolov5s_types(tree):
    with pytest.raises(FileNotFoundError, match=r"gone\.mp4 does not exist"):
        find_sources(tree / "gone.mp4")
    with pytest.raises(AssertionError, match="No images or videos found"):
        find_sources(tree / "sub")
    with pytest.raises(TypeError, match="got 0"):
        find_sources(0)


@pytest.mark.parametrize("collect", [iter, set])
def test_a_walk_gives_each_file_once(tree, collect):
    (tree / "sub/link.jpg").symlink_to(tree.parent / f"{tree.name}.jpg")
    (tree.parent / f"{tree.name}.jpg").touch()
    found = [os.path.relpath(path, tree) for path in LoadImages(collect(tree.rglob("*"))).files]
    images = [".hidden.jpg", "B.png", "a.JPG", "cam[1]/c.jpg", f"../{tree.name}.jpg"]
    assert found == [*images, "b.mp4", "sub/x/d.mkv", "w.webm"]


def test_other_iterables(tree):
    assert LoadImages(tree.rglob("*.mkv")).files == [str(tree / "sub/x/d.mkv")]
    assert LoadImages(tree.glob("cam*")).files == [str(tree / "cam[1]/c.jpg")]
    assert [address.shown for address in parse_sources(tree.glob("*.mp4"))] == [str(tree / "b.mp4")]
    with pytest.raises(AssertionError, match=r"No images or videos found in \[\]"):
        LoadImages(tree.rglob("*.avi"))


def test_a_folder_of_folders_points_to_a_pattern_that_works(tree):
    with pytest.raises(AssertionError) as raised:
        find_sources(tree / "sub")
    (pattern,) = re.findall(r"give '(.*\*\*)'", str(raised.value))
    assert names(pattern, tree) == [[], ["sub/x/d.mkv"]]


def test_other_photos_in_a_folder_are_not_lost_in_silence(tmp_path, caplog):
    for name in ("a.jpg", "b.HEIC", "c.avif", "d.jfif", "e.xmp"):
        (tmp_path / name).touch()
    assert names(tmp_path, tmp_path) == [["a.jpg"], []]
    assert [line.replace(f"{tmp_path}/", "") for line in caplog.messages] == [
        "Passing over b.HEIC: a kind of photo that YOLOv5 does not read; convert it to JPEG or PNG",
        "Passing over c.avif, d.jfif: not one of YOLOv5's suffixes; "
        "to read such files, name them or give a pattern with their suffix",
    ]


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://admin:SECRET@127.0.0.1/cam", "http://admin:SECRET*@127.0.0.1/cam", "http://127.0.0.1/a.txt?pwd=SECRET",
        "http://admin:SECRET@127.0.0.1/list.txt", "admin:SECRET@127.0.0.1/cam", "rtmp://127.0.0.1/live/SECRET",
        "gate rtmp://127.0.0.1/live/SECRET",
    ],
)  # fmt: skip
def test_load_images_sends_urls_elsewhere_without_their_secrets(tree, url, caplog):
    (tree / "list.txt").write_text(f"{tree}/a.JPG\n{url}\n")
    for source in (url, Path(url), [tree / "a.JPG", url], iter([url]), [b"", url], tree / "list.txt"):
        with pytest.raises(FileNotFoundError, match=r"127\.0\.0\.1.*cameras go in a \.streams list") as raised:
            LoadImages(source)
        assert "SECRET" not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize("loader", [LoadImages, LoadStreams])
@pytest.mark.parametrize("start", [b"\0", b"\xfe", b"x", b"time,speed\n"], ids=["zeros", "binary", "a line", "table"])
def test_a_huge_file_that_is_no_list_is_not_read(tmp_path, loader, start):
    (path := tmp_path / "huge.txt").write_bytes(start * 2**17)
    os.truncate(path, 2**28)
    tracemalloc.start()
    try:
        with pytest.raises((ValueError, FileNotFoundError), match=r"huge\.txt|time,speed does not exist"):
            loader(path, device="cpu")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
