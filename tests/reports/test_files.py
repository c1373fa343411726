import os
import threading

from kernelgauge.cli.common import require_writable
from kernelgauge.reports.store.files import write_atomically


def test_a_symlink_stays_and_its_target_is_written(tmp_path):
    link, target = tmp_path / "link", tmp_path / "elsewhere/target"
    link.symlink_to("elsewhere/target")
    write_atomically(link, "first")
    target.chmod(0o640)
    write_atomically(link, "second")
    assert (link.is_symlink(), target.read_text()) == (True, "second")
    assert target.stat().st_mode & 0o777 == 0o640
    assert list(target.parent.iterdir()) == [target]


def test_a_pipe_is_written_to_through_a_link_too(tmp_path):
    pipe, link, read = tmp_path / "pipe", tmp_path / "link", []
    os.mkfifo(pipe)
    link.symlink_to(pipe)
    require_writable(link)
    reader = threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)
    reader.start()
    write_atomically(link, "text")
    reader.join(30)
    assert (read, pipe.is_fifo(), link.is_symlink()) == (["text"], True, True)


def test_a_file_that_is_open_as_a_descriptor_keeps_what_it_has(tmp_path):
    """That is how standard output looks when it is redirected."""
    with (tmp_path / "log").open("a", buffering=1) as log:
        (tmp_path / "link").symlink_to(f"/proc/self/fd/{log.fileno()}")
        log.write("before\n")
        write_atomically(tmp_path / "link", "text\n")
        log.write("after\n")
    assert (tmp_path / "log").read_text() == "before\ntext\nafter\n"
