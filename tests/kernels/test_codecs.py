"""The transforms, block top-k and the newer quantizers, fused and in torch, against the maths."""

import math

import numpy as np
import pytest
import scipy.fft
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from aggbench import codecs
from aggbench.codecs import CodecState
from aggbench.kernels import dispatch, eden
from tests.kernels.test_kernels import SHAPES, noise, on_both

SIZES = [1, 63, 64, 513, 4096, 4133, 70_001]
CODECS = {
    "fp8": codecs.FP8(),
    "codebook": codecs.Codebook(),
    "blocktopk": codecs.BlockTopK(),
    "long blocks": codecs.BlockTopK(9, 5000),
    "hadamard": codecs.Chain(codecs.Hadamard(), codecs.BlockTopK()),
    "dct": codecs.Chain(codecs.DCT(), codecs.Chain(codecs.BlockTopK(5), codecs.Half())),
    "dcttopk": codecs.DCTTopK(5),
    "large blocks": codecs.Chain(codecs.DCTTopK(40, 128), codecs.FP8()),
    **{f"eden {bits}": codecs.EDEN(bits) for bits in (1, 2, 3, 4)},
}


def round_trip(codec, data, step=0, **state):
    return codec.decode(codec.encode(data, CodecState(step=step, **state)), data)


def error(result, data):
    return float((result - data).double().norm() / data.double().norm())


@pytest.mark.parametrize("name", CODECS)
def test_either_kernel_reads_the_other_s_message_and_the_residual_is_the_rest(name):
    codec = CODECS[name]
    for size in SIZES:
        data = noise(size, seed=size)

        def send(data=data):
            residual = data.clone()
            return codec.encode_and_subtract(residual, CodecState(contractive=True)), residual

        for message, residual in (sent := on_both(send)):
            assert residual.norm() < data.norm()
            for decoded in on_both(lambda message=message, data=data: codec.decode(message, data)):
                assert_close(decoded + residual, data, atol=1e-5, rtol=0)
        # Rounding may put an element that is on an edge in the other bin.
        assert (sent[0][1] - sent[1][1]).norm() < 5e-3 * data.norm()


@pytest.mark.parametrize("name", CODECS)
def test_threads_and_scale_change_nothing(name, monkeypatch):
    codec, data = CODECS[name], noise(256, 320)
    expected = round_trip(codec, data)
    for factor in (2.0**100, 2.0**-100) if name != "dct" else ():  # Its values are float16.
        assert error(round_trip(codec, data * factor) / factor, expected) < 1e-5
    assert not round_trip(codec, 0 * data).any()
    monkeypatch.setattr("aggbench.kernels.threads._LEAST_SHARE", 1000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(round_trip(codec, data), expected)


def test_fp8_has_the_values_of_torch_s_cast():
    every = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    between = (every[1:] + every[:-1]) / 2
    edges = torch.cat([every, between, between.nextafter(every[1:]), between.nextafter(every[:-1])])
    block = torch.cat([edges, torch.zeros(512 - len(edges))])
    data = torch.cat([block, -block, noise(512 * 40) ** 5]).view(-1, 512)
    largest = data.abs().amax(1, keepdim=True)
    cast = (data * (torch.tensor(448.0) / largest)).to(torch.float8_e4m3fn).float()
    for decoded in on_both(lambda: round_trip(codecs.FP8(), data)):
        assert torch.equal(decoded, cast * (largest / 448))
    assert codecs.FP8().encode(data, CodecState())[0].nbytes == data.nbytes / 4 + 4 * len(data)


@pytest.mark.parametrize("size", [1, 2, 100, 4096])
def test_the_codebook_has_the_means_of_sparseloco_s_bins(size):
    data = (noise(size) ** 3 + 2).double().numpy()
    step = 1.5 * data.std(ddof=1) if size > 1 else 1
    bins = np.clip(np.round((data - data.mean()) / step), -2, 1)
    expected = torch.tensor([data[bins == each].mean() for each in bins]).float()
    for decoded in on_both(lambda: round_trip(codecs.Codebook(), torch.tensor(data).float())):
        assert_close(decoded, expected, atol=1e-4, rtol=1e-4)


@given(
    st.sampled_from([*SHAPES]),
    st.integers(1, 9000),
    st.sampled_from([1, 7, 64, 300, 5000]),
    st.sampled_from([1, 50, 512, 1000, 4096]),
)
def test_block_top_k_sends_the_largest_of_each_block(shape, size, k, block):
    data = SHAPES[shape](size, size)
    for decoded in on_both(lambda: round_trip(codecs.BlockTopK(k, block), data)):
        assert ((decoded == data) | (decoded == 0)).all()
        for sent, all_of_it in [*zip(decoded.split(block), data.split(block), strict=True)][-50:]:
            share = math.ceil(min(k, block) * len(sent) / block)
            expected = all_of_it.abs().sort(descending=True).values
            expected[share:] = 0
            assert torch.equal(sent.abs().sort(descending=True).values, expected)


@pytest.mark.parametrize(
    ("shape", "chunk", "sides"),
    [
        ((128, 192), 64, (64, 64)),
        ((100, 3, 7, 7), 64, (50, 49)),
        ((64, 67), 64, (64, 1)),
        ((29, 128), 64, (29, 64)),
        ((192,), 64, (1, 64)),
        ((), 64, (1, 1)),
        ((256, 16), 128, (128, 16)),
    ],
)
def test_the_dct_and_its_largest_coefficients_are_scipy_s(shape, chunk, sides):
    data, (height, width) = noise(*shape), sides
    matrix = data.reshape(shape[0] if len(shape) > 1 else 1, -1)
    blocks = [block for band in matrix.split(height) for block in band.split(width, 1)]
    expected = [scipy.fft.dctn(block.double().numpy(), norm="ortho").T.ravel() for block in blocks]
    codec = codecs.DCT(chunk)
    for message in on_both(lambda: codec.encode(data, CodecState())):
        assert_close(message[0].double(), torch.tensor(np.concatenate(expected)), atol=3e-6, rtol=0)
        assert_close(codec.decode(message, data), data, atol=3e-6, rtol=0)
    largest = [each * (abs(each) >= np.sort(abs(each))[-3:][0]) for each in expected]
    kept = codec.decode((torch.tensor(np.concatenate(largest)).float(), *message[1:]), data)
    for decoded in on_both(lambda: round_trip(codecs.DCTTopK(3, chunk), data)):
        assert_close(decoded, kept, atol=3e-6, rtol=0)


def test_the_rotation_keeps_lengths_spreads_an_outlier_and_changes_with_the_step():
    data = torch.zeros(4096 + 2048 + 64 + 5).index_fill_(0, torch.tensor([7, 5000, 6210]), 64.0)
    fused, reference = on_both(lambda: codecs.Hadamard().encode(data, CodecState())[0])
    assert_close(fused, reference)
    assert_close(fused.norm(), data.norm())
    assert fused[:6144].abs().max() < 7
    assert not torch.equal(fused, codecs.Hadamard().encode(data, CodecState(step=1))[0])


@pytest.mark.parametrize(
    ("bits", "distortion"), [(1, 0.3634), (2, 0.1175), (3, 0.03455), (4, 0.0095)]
)
def test_eden_has_lloyd_max_s_centroids_and_errors(bits, distortion):
    centroids, normal = np.array(eden.CENTROIDS[bits]), scipy.stats.norm
    edges = np.array([0, *(centroids[1:] + centroids[:-1]) / 2, np.inf])
    assert np.allclose(-np.diff(normal.pdf(edges)) / np.diff(normal.cdf(edges)), centroids, 0, 1e-5)
    data, codec = noise(200_000) ** 5, codecs.EDEN(bits)
    data = data / data.view(-1, 1000).norm(dim=1).repeat_interleave(1000)
    squared = error(round_trip(codec, data), data) ** 2
    assert squared == pytest.approx(distortion / (1 - distortion), rel=0.03)
    squared = error(round_trip(codec, data, contractive=True), data) ** 2
    assert squared == pytest.approx(distortion, rel=0.03)


def test_eden_s_bias_is_small_even_for_two_unequal_elements():
    """With one round of the transform, the smaller would never arrive. Two leave a bias of 1%."""
    data, draws = torch.zeros(1024), 1000
    data[:2] = torch.tensor([2.0, 1.0])
    mean = sum(round_trip(codecs.EDEN(1), data, step) for step in range(draws)) / draws
    assert_close(mean[:2], data[:2], atol=0.02, rtol=0)
    assert error(mean, data) ** 2 < 1.3 * 0.571 / draws


@pytest.mark.parametrize("name", CODECS)
def test_a_message_for_another_size_is_refused_and_autocast_changes_nothing(name):
    codec, data = CODECS[name], noise(64, 128)
    with pytest.raises(ValueError, match="of that size"):
        codec.decode(codec.encode(data, CodecState()), torch.zeros(64, 256))
    with dispatch.using("torch"):
        expected = round_trip(codec, data)
        with torch.autocast("cpu"):
            assert torch.equal(round_trip(codec, data), expected)
