"""A rank's file: bounded, cleaned up, and open to the agent whoever wrote it."""

import fcntl
import json
import os
import stat
import time

import pytest

from gputui.training.hook.gputui_timings.journal import MOST_BYTES, SWEPT_AFTER_S, Journal


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "timings"


@pytest.fixture
def journal(folder):
    journal = Journal(folder)
    yield journal
    journal.close()


def steps_in(folder):
    (file,) = folder.iterdir()
    return [json.loads(line)["steps"] for line in file.read_text().splitlines()]


@pytest.mark.parametrize("padding", [300, 3000])
def test_the_file_is_bounded_and_keeps_the_newest_lines_whole(folder, journal, padding):
    for step in range(1000):
        journal.append({"steps": step, "job": "x" * padding})
        assert next(folder.iterdir()).stat().st_size <= MOST_BYTES
    kept = steps_in(folder)
    assert len(kept) >= 20
    assert kept == list(range(1000 - len(kept), 1000))


def test_other_users_can_read_it_and_write_beside_it_whatever_the_umask(folder, journal):
    before = os.umask(0o077)
    try:
        journal.append({"steps": 1})
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o1777, 0o644]


def test_it_is_locked_for_as_long_as_it_is_written(folder, journal):
    journal.append({"steps": 1})
    with next(folder.iterdir()).open() as file:
        with pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        journal.close()
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)


def test_a_new_rank_sweeps_only_the_old_files_of_ranks(folder, journal):
    folder.mkdir()
    old, recent, foreign = (
        folder / name for name in (f"rank-1-{0:012}.jsonl", f"rank-2-{0:012}.jsonl", "mine.jsonl")
    )
    for file, age_s in ((old, SWEPT_AFTER_S + 60), (recent, 60), (foreign, SWEPT_AFTER_S + 60)):
        file.touch()
        os.utime(file, (time.time() - age_s,) * 2)
    journal.append({"steps": 1})
    assert [file.exists() for file in (old, recent, foreign)] == [False, True, True]


def test_what_a_cleaner_takes_comes_back(folder, journal):
    journal.append({"steps": 1})
    next(folder.iterdir()).unlink()
    folder.rmdir()
    journal.append({"steps": 2})
    assert steps_in(folder) == [2]


def test_a_descriptor_that_the_job_took_over_is_left_alone(tmp_path, journal):
    journal.append({"steps": 1})
    taken = journal._file
    with (tmp_path / "weights").open("wb") as weights:
        os.dup2(weights.fileno(), taken)
    journal.append({"steps": 2})
    os.write(taken, b"the job's")
    os.close(taken)
    assert (tmp_path / "weights").read_bytes() == b"the job's"
