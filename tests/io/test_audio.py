import numpy as np
import pytest
import soundfile

from tdoanet.io import AudioFile, read_audio

RATE = 16_000


def warble(seconds=4):
    time = np.arange(seconds * RATE) / RATE
    return (0.3 * np.sin(2 * np.pi * 400 * time + 40 * np.sin(7 * time)) * np.sin(3 * time)).astype(np.float32)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
def test_any_stretch_equals_that_part_of_the_whole_file(tmp_path, suffix):
    path = tmp_path / f"sound.{suffix}"
    soundfile.write(path, warble(), RATE)
    whole = np.pad(soundfile.read(path, dtype="float32")[0], 3000)
    file = AudioFile(path)
    for start in [-1000, file.frames - 1000, *np.random.default_rng(0).integers(0, file.frames, 20)]:
        np.testing.assert_allclose(file.read(start, start + 2000)[0], whole[start + 3000 : start + 5000], atol=1e-5)


@pytest.mark.parametrize("rate", [8000, 22_050, 48_000])
def test_resampling_moves_nothing_in_time(tmp_path, rate):
    soundfile.write(tmp_path / "tone.wav", np.sin(2 * np.pi * 1234 * np.arange(RATE) / RATE), RATE, "FLOAT")
    signals, returned = read_audio(tmp_path / "tone.wav", rate)
    assert (returned, signals.shape) == (rate, (1, rate))
    expected = np.sin(2 * np.pi * 1234 * np.arange(rate) / rate)
    np.testing.assert_allclose(signals[0, 200:-200], expected[200:-200], atol=2e-4)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg", "rf64", "w64", "aiff"])
def test_a_cut_off_file_is_named_once_and_its_start_is_kept(tmp_path, caplog, suffix):
    path = tmp_path / f"cut.{suffix}"
    soundfile.write(path, warble(20), RATE)
    whole = soundfile.read(path, dtype="float32")[0]
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    file = AudioFile(path)
    np.testing.assert_allclose(file.read(0, len(whole))[0, : 2 * RATE], whole[: 2 * RATE], atol=1e-5)
    assert not file.read(len(whole) - RATE, len(whole)).any()
    assert caplog.text.count(f"cut.{suffix} is cut off") == 1


def test_a_file_that_is_no_audio_is_named(save):
    with pytest.raises(ValueError, match=r"Cannot read the recording .*notes\.wav"):
        AudioFile(save("not a sound", "notes.wav"))


def test_files_from_field_recorders_and_editors_open(data, caplog):
    paths = sorted((data / "formats").iterdir())
    assert paths
    for path in paths:
        np.testing.assert_array_equal(read_audio(path)[0].T, soundfile.read(path, dtype="float32", always_2d=True)[0])
    assert not caplog.text


@pytest.mark.parametrize("rate", [RATE, 44_100])
def test_an_mp3_without_a_header_is_read_to_its_end(tmp_path, caplog, capfd, rate):
    sound = np.append(np.random.default_rng(0).normal(0, 0.2, RATE), 0.01 * warble(40))
    soundfile.write(path := tmp_path / "bare.mp3", sound, rate)
    whole, content = soundfile.read(path, dtype="float32")[0], path.read_bytes()
    path.write_bytes(content[content.index(content[:2], 100) :])  # from the second frame on
    assert soundfile.info(path).frames < len(whole) / 2
    delay = 1105  # samples, by the encoder and decoder, which only the header tells to drop
    np.testing.assert_allclose(read_audio(path)[0][0, delay : delay + len(whole)], whole, atol=1e-5)
    assert not caplog.text + capfd.readouterr().err


def test_samples_beyond_what_the_header_tells_of_are_named(tmp_path, caplog):
    soundfile.write(path := tmp_path / "unfinished.wav", warble(), RATE)
    path.write_bytes(path.read_bytes()[:40] + (2 * RATE).to_bytes(4, "little") + path.read_bytes()[44:])
    AudioFile(path)
    assert "unfinished.wav holds 96,000 bytes beyond the 1.00 s" in caplog.text


@pytest.mark.parametrize(
    ("name", "comment"), [("20240501_053000T.WAV", ""), ("renamed.wav", "Amplitude threshold was 512.")]
)
def test_a_triggered_audiomoth_s_silences_are_put_back(tmp_path, name, comment):
    def write(samples):
        with soundfile.SoundFile(tmp_path / name, "w", RATE, 1, "PCM_16") as file:
            if comment:
                file.comment = comment
            file.write(np.concatenate(samples).astype(np.int16))
        return tmp_path / name

    def marker(blocks):
        return np.pad([1 if blocks >> bit & 1 else -1 for bit in range(32)], (0, 224))

    lead = -(write([[]]).stat().st_size // 2) % 256  # the blocks lie at multiples of 512 bytes in the file
    sounds = [np.random.default_rng(size).integers(-999, 999, size) for size in (lead, 512, 300)]
    path = write([sounds[0], marker(5), sounds[1], marker(64), marker(130), sounds[2]])
    expected = np.concatenate([sounds[0], np.zeros(5 * 256), sounds[1], np.zeros(194 * 256), sounds[2]]) / 2**15
    np.testing.assert_array_equal(read_audio(path)[0][0], expected)
    np.testing.assert_array_equal(AudioFile(path).read(1400, 2400)[0], expected[1400:2400])
