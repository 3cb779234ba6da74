import numpy as np
import pytest
import soundfile

from tdoanet.io import read_recordings

RATE = 8000
PULSES = "PPS_NUMBER,AUDIOMOTH_TIME,SAMPLES,TOTAL_SAMPLES,TIMER_COUNT,BUFFERS_FILLED,BUFFERS_WRITTEN,STATUS"


def audiomoth(folder, sound, ppm, phase, skipped=(), sparks=(), overflow=99):
    """Eight seconds. The timer wraps every 6,000 ticks, and a sample is ready 3,584 ticks after that."""
    folder.mkdir()
    true_rate, ready = RATE * (1 + ppm * 1e-6), 3584 / 6000
    first = (ready - phase) % 1  # samples from the first pulse until one is ready
    soundfile.write(folder / "20240528_100000.WAV", sound((np.arange(8 * RATE) + first - ready / 2) / true_rate), RATE)
    lines = [PULSES]
    for number, time in enumerate(sorted({*range(8), *sparks} - set(skipped))):
        count, ticks = int(np.ceil(time * true_rate - first)), round((phase + time * true_rate) % 1 * 6000)
        lines.append(f"{number},2024-05-28T10:00:{time:06.3f},0,{count},{ticks},{9 * (time >= overflow)},0")
    (folder / "20240528_100000.CSV").write_text("\r\n".join(lines))


@pytest.mark.parametrize("faults", [{}, {"skipped": [3, 4]}, {"sparks": [2.5, 4.37]}])
def test_gps_pulses_time_an_audiomoth_to_a_fraction_of_a_sample(tmp_path, table, sound, assert_aligned, faults):
    audiomoth(tmp_path / "A", sound, 30, 0.1)
    audiomoth(tmp_path / "B", sound, -40, 0.8, **faults)
    assert_aligned(read_recordings(tmp_path, table("A", "B")), 0.5, 6.9, atol=4e-3)


def test_what_follows_an_audiomoths_overflow_is_left_out(tmp_path, table, sound, caplog):
    audiomoth(tmp_path / "A", sound, 30, 0.1)
    audiomoth(tmp_path / "B", sound, 30, 0.1, overflow=5)
    assert read_recordings(tmp_path, table("A", "B")).spans[0][1] == pytest.approx(4, abs=1e-3)
    assert "lost samples after 4 s" in caplog.text


def test_a_synchronised_copy_stands_for_its_original(tmp_path, table, record, assert_aligned):
    for name in "AB":
        record(tmp_path / name / "20240528_100000.WAV", start=0.01)
        record(tmp_path / name / "20240528_100000_SYNC.WAV")
    assert_aligned(read_recordings(tmp_path, table("A", "B")))


def frontier_labs(folder, sound, hour, seconds, lost=0, has_log=False, suffix="wav"):
    """A crystal that is 50 ppm slow, and that loses so many buffers of 1,000 samples after the 16th."""
    folder.mkdir(exist_ok=True)
    time = np.delete(np.arange(seconds * RATE), np.s_[16_000 : 16_000 + 1000 * lost]) / RATE * 1.00005
    minutes, rest = divmod(seconds * 1.00005, 60)
    name = f"S20240501T0{hour}0000.000000-0600_E20240501T0{hour}{minutes:02.0f}{rest:09.6f}-0600.{suffix}"
    soundfile.write(folder / name, sound(time), RATE, "PCM_24")
    if has_log:
        ends = time[999::1000] + 1 / RATE
        lines = (f"2024-05-01T0{hour}:00:{end:09.6f}-06:00 -> {767876400 + end:.6f}\n" for end in ends)
        (folder / "loclog.txt").write_text("".join(lines))


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_buffers_that_the_log_shows_to_be_lost_are_silent(tmp_path, table, sound, assert_aligned, suffix):
    frontier_labs(tmp_path / "A", sound, 5, 6)
    frontier_labs(tmp_path / "B", sound, 5, 6, lost=2, has_log=True, suffix=suffix)
    recordings = read_recordings(tmp_path, table("A", "B"))
    assert_aligned(recordings, 0.5, 1.98, atol=4e-3)
    assert_aligned(recordings, 2.27, 5.9, atol=4e-3)
    assert not recordings.read(2.05, 2.2)[1].any()


def test_a_loss_without_a_log_leaves_what_came_before_it_in_place(tmp_path, table, sound, assert_aligned, caplog):
    frontier_labs(tmp_path / "A", sound, 5, 6)
    frontier_labs(tmp_path / "B", sound, 5, 6, lost=1)
    frontier_labs(tmp_path / "B", sound, 6, 6)
    assert_aligned(read_recordings(tmp_path, table("A", "B")), 0.5, 1.98, atol=4e-3)
    assert "0.125 s shorter" in caplog.text


def test_a_recording_that_vanishes_is_an_error(tmp_path, table, record):
    paths = [record(tmp_path / f"{name}.wav") for name in "AB"]
    recordings = read_recordings(tmp_path, table("A", "B"))
    paths[1].unlink()
    with pytest.raises(OSError, match=r"B\.wav is gone"):
        recordings.read(0, 1)
