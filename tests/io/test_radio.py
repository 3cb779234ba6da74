import json
import pickle
import struct

import numpy as np
import pytest
import soundfile
from sigmf import sigmffile

from tdoanet.io import read_recordings

RATE, CENTRE = 12_000, 77_500


def field(time, centre=CENTRE):
    """One radio signal, known at every instant, as a receiver tuned to ``centre`` gets it."""
    return 0.2 * sum(np.exp(2j * np.pi * (CENTRE + tone - centre) * time) for tone in (-2503.1, 401.3, 977.7))


def pairs(signal):
    return np.stack([signal.real, signal.imag], -1)


def assert_received(recordings, start=0.5, end=0.9, atol=5e-4, zero=0.0):
    """Each receiver has the planted signal, but for a phase of its own."""
    signals = pickle.loads(pickle.dumps(recordings)).read(start, end)
    time = np.arange(round(start * RATE), round(end * RATE)) / RATE
    expected = field(zero + time, recordings.centre_frequency or CENTRE)
    assert (signals.dtype, signals.shape) == (np.complex64, (len(recordings.names), len(time)))
    phases = np.exp(1j * np.angle(signals @ expected.conj()))
    np.testing.assert_allclose(signals, np.outer(phases, expected), atol=atol)


def write_sigmf(path, signal, captures=({},), rate=RATE, **about):
    (pairs(signal) * 2**15).astype(">i2").tofile(path.with_suffix(".sigmf-data"))
    about = {"core:datatype": "ci16_be", "core:sample_rate": rate, "core:version": "1.2.0"} | about
    captures = [{f"core:{key}": value for key, value in ({"sample_start": 0} | one).items()} for one in captures]
    path.with_suffix(".sigmf-meta").write_text(json.dumps({"global": about, "captures": captures, "annotations": []}))


def write_kiwi(path, start, true_rate, age=1, dropped=(), seconds=2):
    content = b"WAVEfmt " + struct.pack("<I2H2I2H", 16, 1, 2, RATE, 4 * RATE, 4, 16)
    for block in sorted(set(range(seconds * RATE // 512)) - set(dropped)):
        time = start + (512 * block + np.arange(512)) / true_rate
        whole, fraction = divmod(time[0], 1) if block > 1 else (-5000 * block, 0)
        stamp = struct.pack("<BxII", age, (604_799 + int(whole)) % 604_800, round(fraction * 1e9))
        samples = (pairs(field(time)) * 2**15).astype("<i2").tobytes()
        content += b"kiwi" + struct.pack("<I", 10) + stamp + b"data" + struct.pack("<I", 2048) + samples
    path.write_bytes(b"RIFF" + struct.pack("<I", len(content)) + content)


@pytest.fixture
def second():
    return np.arange(RATE) / RATE


@pytest.mark.parametrize(
    ("suffix", "number", "scale", "zero"),
    [("cu8", "u1", 128, 127.5), ("cs8", "i1", 128, 0), ("cs16", "<i2", 2**15, 0), ("cf32", "<f4", 1, 0)],
)
def test_raw_files_need_only_their_rate(tmp_path, second, suffix, number, scale, zero):
    values = pairs(field(second)) * scale + zero
    for name in "AB":
        (values if scale == 1 else values.round()).astype(number).tofile(tmp_path / f"rx_{name}.{suffix}")
    assert_received(read_recordings(tmp_path, rate=RATE), atol=6e-3 if scale == 128 else 1e-4)
    with pytest.raises(ValueError, match=rf"rx_A\.{suffix} does not state its sample rate.*--rate"):
        read_recordings(tmp_path)


@pytest.mark.parametrize(("ending", "options"), [("", {"iq": True}), ("", {"radio": True}), ("_IQ", {})])
def test_two_channels_are_i_and_q_when_asked_for_radio_or_named_so(tmp_path, second, ending, options):
    for name in "AB":
        soundfile.write(tmp_path / f"{name}{ending}.wav", pairs(field(second)), RATE)
    assert_received(read_recordings(tmp_path, **options))
    assert not read_recordings(tmp_path, iq=False, radio=True).is_iq
    assert not read_recordings(tmp_path / f"A{ending}.wav", radio=True).is_iq  # two antennas, each sampled as real


def test_receivers_on_different_centres_and_rates_are_brought_to_one_without_their_spikes(tmp_path, second):
    soundfile.write(tmp_path / "A_76500Hz_IQ.wav", pairs(field(second, 76_500) + 0.3), RATE)
    write_sigmf(tmp_path / "B", field(np.arange(2 * RATE) / (2 * RATE), 84_000), [{"frequency": 84_000}], 2 * RATE)
    recordings = read_recordings(tmp_path)
    assert (recordings.centre_frequency, recordings.sample_rate) == (77_250, RATE)
    assert_received(recordings, atol=1e-3)
    write_sigmf(tmp_path / "C", field(second), [{"frequency": 1e8}])
    with pytest.raises(ValueError, match="share no signal"):
        read_recordings(tmp_path)


def test_an_sdr_program_s_header_gives_the_start_and_the_centre(tmp_path, record):
    for name, milliseconds in [("A", 0), ("B", 250)]:
        auxi = struct.pack("<8H16xI", 2024, 5, 3, 1, 5, 30, 0, milliseconds, CENTRE)
        record(tmp_path / f"{name}.wav", gains=[1, 1], chunks={"auxi": auxi})
    recordings = read_recordings(tmp_path)
    assert (recordings.is_iq, recordings.centre_frequency, recordings.spans) == (True, CENTRE, [(0.25, 3)])


def test_sigmf_gives_starts_true_rates_gaps_and_places(tmp_path, second):
    def capture(seconds, longitude, **more):
        place = {"type": "Point", "coordinates": [longitude, 47.0, 500.0]}
        return {"datetime": f"2024-05-01T05:30:{seconds:012.9f}Z", "geolocation": place, **more}

    write_sigmf(tmp_path / "A", field(second), [capture(0, 8.0)])
    write_sigmf(tmp_path / "B", field(0.123456789 + second * RATE / 12_000.4), [capture(0.123456789, 8.1)], 12_000.4)
    with_gap = np.delete(field(second), slice(1200, 2400))
    counted = [capture(0, 8.2, global_index=7), {"sample_start": 1200, "global_index": 2407}]
    write_sigmf(tmp_path / "C", with_gap, counted)
    write_sigmf(tmp_path / "D", with_gap, [capture(0, 8.3), capture(0.2, 8.3, sample_start=1200)])
    sigmffile.fromfile(str(tmp_path / "D.sigmf-meta")).archive(tmp_path / "E.sigmf")
    recordings = read_recordings(tmp_path)
    assert_received(recordings, atol=2e-3)
    assert not recordings.read(0.1, 0.2)[2:].any()
    own = recordings.sensors.frame.from_local(recordings.positions)
    np.testing.assert_allclose(own, [[47, 8 + tenths / 10, 500] for tenths in (0, 1, 2, 3, 3)], atol=1e-6)


@pytest.mark.parametrize("lost", ["meta", "data"])
def test_half_a_sigmf_recording_is_refused(tmp_path, second, lost):
    for name in "ABC":
        write_sigmf(tmp_path / name, field(second))
    (tmp_path / f"B.sigmf-{lost}").unlink()
    with pytest.raises(ValueError, match=rf"has no B\.sigmf-{lost}.*Put the missing one beside it"):
        read_recordings(tmp_path)


def test_kiwisdr_files_are_timed_by_their_stamps_across_dropped_blocks_and_the_week_s_end(tmp_path):
    write_kiwi(tmp_path / "20240504T235940Z_77500_A_iq.wav", 0.0, 12_000.3)
    write_kiwi(tmp_path / "20240504T235941Z_77500_B_iq.wav", 0.2345678, 11_999.8, dropped=(5, 6, 9))
    recordings, zero = read_recordings(tmp_path), 1024 / 12_000.3  # the first two blocks have no true stamps
    assert (
        recordings.on_clock(np.array([-zero]))
        .item()
        .startswith(("2024-05-04T23:59:41.0000000", "2024-05-04T23:59:40.9999999"))
    )
    assert recordings.centre_frequency == CENTRE
    assert_received(recordings, 0.7, 1.8, atol=2e-3, zero=zero)
    write_kiwi(tmp_path / "20240504T235941Z_77500_C_iq.wav", 0.1, RATE, age=255)
    with pytest.raises(ValueError, match=r"C_iq\.wav has no GPS fix.*Record again"):
        read_recordings(tmp_path)


def test_real_kiwisdr_recordings_show_the_time_signal_s_second_marks_on_time(data):
    recordings = read_recordings(data / "kiwi", data / "kiwi" / "sensors.csv")
    first = 1 + float(-recordings.origin % 1)  # a whole second of UTC
    level = np.abs(recordings.read(first, first + 25)).reshape(3, 25, -1).mean(1)
    # DCF77 lowers its carrier on each second. The wave takes 0.9 to 1.4 ms to arrive, and the filters add none.
    falls = (level < level[:, 6000:].mean(1, keepdims=True) / 2).argmax(1) / recordings.sample_rate
    np.testing.assert_allclose(falls, 0.0015, atol=0.001)


@pytest.mark.parametrize(
    ("name", "options", "centre"),
    [
        (f"gqrx_20240521_100000_{CENTRE}_{RATE}_fc.raw", {}, CENTRE),
        (f"g001_{CENTRE / 1e6}M_{RATE // 1000}k.cf32", {}, CENTRE),
        (f"take_{RATE // 1000}ksps_fc32.bin", {}, None),
        ("take.iq", {"rate": RATE, "format": "cf32"}, None),
        ("take.dat", {"rate": RATE, "format": "cf32"}, None),
    ],
)
def test_raw_iq_takes_its_rate_centre_and_format_from_its_name_or_the_options(tmp_path, second, name, options, centre):
    for receiver in "AB":
        (tmp_path / receiver).mkdir()
        field(second).astype("<c8").tofile(tmp_path / receiver / name)
    recordings = read_recordings(tmp_path, **options)
    assert (recordings.sample_rate, recordings.centre_frequency) == (RATE, centre)
    assert recordings.origin == (1_716_285_600 if "gqrx" in name else None)
    assert_received(recordings)


def test_raw_iq_of_unknown_format_asks_for_it(tmp_path, second):
    for name in "AB":
        field(second).astype("<c8").tofile(tmp_path / f"{name}.iq")
    with pytest.raises(ValueError, match="--format"):
        read_recordings(tmp_path, rate=RATE)


def test_sdr_plus_plus_names_put_the_time_before_the_date(tmp_path):
    for name, late in [("A", 0), ("B", 1)]:
        (tmp_path / name).mkdir()
        signal = field(np.arange(late * RATE, 3 * RATE) / RATE)
        soundfile.write(tmp_path / name / f"baseband_{CENTRE}Hz_10-00-0{late}_03-05-2024.wav", pairs(signal), RATE)
    recordings = read_recordings(tmp_path)
    assert (recordings.origin, recordings.spans) == (1_714_730_400, [(1, 3)])
    assert_received(recordings, 1.5, 1.9)


@pytest.mark.parametrize(
    ("lost", "stated"),
    [
        (3, {"datetime": f"2024-05-01T05:30:{0.25 + 3 / RATE:012.9f}Z"}),
        (3, {"global_index": RATE // 4 + 3}),
        (RATE // 8 + 0.4, {"datetime": f"2024-05-01T05:30:{0.375 + 0.4 / RATE:012.9f}Z"}),
        (0, {"datetime": "2024-05-01T05:30:00.252713377Z"}),  # a computer's time, which jitters
    ],
)
def test_sigmf_gaps_of_any_length_are_kept(tmp_path, second, lost, stated):
    first = {"datetime": "2024-05-01T05:30:00Z", "frequency": CENTRE}
    write_sigmf(tmp_path / "A", field(second), [first])
    write_sigmf(
        tmp_path / "B", field(second + lost / RATE * (second >= 0.25)), [first, {"sample_start": RATE // 4} | stated]
    )
    assert_received(read_recordings(tmp_path), atol=2e-3)
    assert_received(read_recordings(tmp_path), 0.05, 0.2)
