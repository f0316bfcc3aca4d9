"""Files and texts as clients send them: each is read rightly, or refused with its cause."""

import base64
import io
import struct
import tracemalloc
import zlib

import av
import numpy as np
import PIL.Image
import pytest
import soundfile
import soxr
import transformers

from tiny_transformers import byte_tokenizer, word_pieces
from triton_builder.tasks import samples
from triton_builder.tasks.runtime.audio import Recording
from triton_builder.tasks.runtime.interfaces import BadRequest
from triton_builder.tasks.runtime.long_texts import shortened
from triton_builder.tasks.runtime.read_image import decoded_image
from triton_builder.tasks.runtime.rows import file_in
from triton_builder.tasks.runtime.whisper_features import Spectrogram

RATE = 16_000
SPEECH = samples.mono_samples(samples.SPEECH.read_bytes(), RATE)[: 4 * RATE]


class Pipe:
    """A writer cannot go back to put the length in its header."""

    def __init__(self):
        self.content = b""

    def write(self, data):
        self.content += data
        return len(data)


def encoded(container, codec, sound=SPEECH, rate=RATE, *, piped=False):
    file = Pipe() if piped else io.BytesIO()
    with av.open(file, "w", container) as writer:
        stream = writer.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(soxr.resample(sound, RATE, rate)[None], "flt", "mono")
        frame.sample_rate = rate
        writer.mux([*stream.encode(frame), *stream.encode()])
    return file.content if piped else file.getvalue()


def heard(content):
    return Recording(content, RATE).between(0, 2**40)


@pytest.mark.parametrize(
    ("container", "codec", "rate", "piped"),
    [
        ("mp3", "libmp3lame", 44_100, True),
        ("flac", "flac", RATE, True),
        ("wav", "pcm_s16le", RATE, True),
        ("wav", "pcm_u8", 22_050, False),
        ("wav", "pcm_mulaw", 8000, False),
        ("ipod", "aac", 44_100, False),
        ("webm", "libopus", 48_000, True),
        ("ogg", "libopus", 48_000, False),
    ],
)
def test_all_of_a_recording_is_heard(container, codec, rate, piped):
    sound = heard(encoded(container, codec, rate=rate, piped=piped))
    assert len(sound) == pytest.approx(len(SPEECH), abs=0.1 * RATE)
    spectra = [np.fft.rfft(one, 2**17) for one in (sound, SPEECH)]
    assert np.fft.irfft(spectra[0] * spectra[1].conj()).max() / (SPEECH @ SPEECH) == pytest.approx(1, abs=0.1)


def test_joined_mp3s_are_heard_to_the_end_even_at_two_rates():
    joined = encoded("mp3", "libmp3lame", rate=44_100) + encoded("mp3", "libmp3lame", rate=22_050)
    assert len(heard(joined)) == pytest.approx(2 * len(SPEECH), abs=0.3 * RATE)


@pytest.mark.parametrize(("container", "subtype", "channels"), [("WAV", "PCM_24", 11), ("FLAC", "PCM_16", 2)])
def test_the_samples_are_those_that_librosa_would_give(container, subtype, channels):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, [100_000, channels])
    soundfile.write(file := io.BytesIO(), noise, 44_100, subtype, format=container)
    expected = soxr.resample(soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")[0].mean(1), 44_100, RATE)
    np.testing.assert_allclose(heard(file.getvalue()), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "not a whole file in a known format"),
        (b"ffconcat version 1.0\nfile speech.flac\n", "not a whole file in a known format"),
        (encoded("ipod", "aac")[:9000], "not a whole file"),
        (encoded("flac", "flac")[:30_000], "damaged or cut short"),
        (samples.audio_file(SPEECH[:0], RATE, "WAV"), "holds no samples"),
        (samples.audio_file(SPEECH[:99], 1, "WAV"), "rate of 1 Hz"),
        (samples.audio_file(np.zeros(3601_000), 1000), "longer than the limit"),
        (encoded("wav", "pcm_f32le", SPEECH * np.nan), "NaN"),
    ],
    ids=["empty", "playlist", "half an M4A", "half a FLAC", "no samples", "slow", "long", "NaN"],
)
def test_bad_audio_is_refused_with_its_cause(content, said, monkeypatch):
    monkeypatch.chdir(samples.SPEECH.parent)
    with pytest.raises(BadRequest, match=said):
        heard(content)


@pytest.mark.parametrize("length", [100, 3 * RATE, 3 * RATE + 159, 3 * RATE + 160, 10 * RATE + 77])
def test_whispers_windows_are_those_of_the_whole_recording(length):
    extractor = transformers.WhisperFeatureExtractor(chunk_length=3)
    file = samples.audio_file(np.resize(SPEECH, length) * np.linspace(0.001, 1, length), RATE)
    options = {"truncation": False, "padding": "longest"} if length > 3 * RATE else {}
    (expected,) = extractor(heard(file), sampling_rate=RATE, **options).input_features
    list((audio := Spectrogram(file, extractor)).measure())
    assert (audio.frames, audio.seconds) == (expected.shape[1], length / RATE)
    for frame in range(0, audio.frames, 222):
        part = expected[:, frame : frame + 300]
        np.testing.assert_allclose(audio.window(frame), np.pad(part, [(0, 0), (0, 300 - part.shape[1])]), atol=1e-4)


def test_a_long_recording_is_never_held_whole():
    file, extractor = (
        samples.audio_file(np.zeros(600 * RATE), RATE),
        transformers.WhisperFeatureExtractor(chunk_length=3),
    )
    tracemalloc.start()
    list(Spectrogram(file, extractor).measure())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 600 * RATE  # a quarter of its samples


@pytest.mark.parametrize(
    "encode",
    [base64.b64encode, base64.encodebytes, lambda content: base64.urlsafe_b64encode(content).rstrip(b"=")],
    ids=["standard", "in lines", "URL-safe"],
)
def test_every_kind_of_base64(encode):
    content = np.random.default_rng(0).bytes(1000)
    assert file_in({"audio": b"data:audio/wav;base64," + encode(content)}, "audio") == content


def test_base64_with_a_stray_character_is_refused():
    with pytest.raises(BadRequest, match="not base64"):
        file_in({"audio": b"data:;base64,AAAA AAAA%2B"}, "audio")


def saved(pixels, container):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), container)
    return file.getvalue()


def colour_png_of_16_bits(value):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header, pixel = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), struct.pack(">BHHH", 0, value, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + zlib.compress(pixel), b"IEND"]))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (saved(np.full([4, 4], 0.5, np.float32), "TIFF"), "floating-point"),
        (saved(np.full([4, 4], 70_000, np.int32), "TIFF"), "32-bit"),
        (saved(np.full([4, 4], 4095, np.uint16), "PNG"), "16 bits"),
        (colour_png_of_16_bits(255), "16 bits"),
    ],
    ids=["float", "int32", "12 bits in 16", "dim colour"],
)
def test_an_image_whose_scale_is_ambiguous_is_refused(content, said):
    with pytest.raises(BadRequest, match=f"{said}.* ambiguous"):
        decoded_image(content)


def test_bright_images_of_16_bits_and_dark_ones_of_8_are_read():
    assert decoded_image(colour_png_of_16_bits(200 * 257))[0, 0].tolist() == [200, 0, 0]
    assert decoded_image(saved(np.full([4, 4], 3, np.uint8), "PNG"))[0, 0].tolist() == [3, 3, 3]


LONG = " ".join(samples.WORDS * 17)


@pytest.mark.parametrize("tokenizer", [word_pieces(), byte_tokenizer()], ids=["word pieces", "bytes"])
@pytest.mark.parametrize(
    "texts",
    [
        [LONG],
        [" " * 9000 + LONG],
        ["x" * 30_000 + LONG],
        ["short", LONG],
        [LONG, LONG[9:]],
        [LONG[9:], LONG],
        [LONG] * 2,
    ],
    ids=["long", "blank start", "one long word", "short query", "longer query", "longer text", "alike"],
)
def test_a_part_of_a_long_text_gives_the_tokens_of_the_whole(tokenizer, texts):
    starts = shortened(texts, tokenizer, 120)
    assert len(starts[-1]) < len(texts[-1])
    for limit in (119, 120):
        options = {"truncation": True, "max_length": limit}
        assert tokenizer(*starts, **options) == tokenizer(*texts, **options)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_pair_is_cut_to_little_more_than_its_tokens(side):
    tokenizer, texts = word_pieces(truncation_side=side), [f"{' ' * 9000}{LONG}{' ' * 9000}", LONG[:-9]]
    parts = shortened(texts, tokenizer, 120)
    assert max(len(tokenizer.tokenize(part)) for part in parts) < 700
    assert tokenizer(*parts, truncation=True, max_length=120) == tokenizer(*texts, truncation=True, max_length=120)
