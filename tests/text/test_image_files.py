"""Images as people save and send them give the picture that they see, and the others a clear refusal."""

import base64
import io
import os
import urllib.parse

import numpy as np
import pytest
from PIL import Image

from sdjax.text import image_sources
from sdjax.text.image_decoding import decode
from sdjax.text.image_sources import MediaAccess
from tests.support.pictures import PNG, data_url, hosting, png_header, saved

pytestmark = pytest.mark.quick

GREY = np.kron([[0, 85, 170], [255, 170, 0]], np.ones((16, 16))).astype(np.uint8)
COLOUR = np.stack([GREY, GREY[::-1], GREY[:, ::-1]], axis=2)
PICTURE = Image.fromarray(COLOUR)


def turned(orientation, stored, form):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(Image.fromarray(stored), form, exif=exif, quality=100, subsampling=0, lossless=True)


def animated(form):
    return saved(PICTURE, form, save_all=True, append_images=[Image.new("RGB", PICTURE.size)], lossless=True)


COLOURED = {
    "bmp": lambda: saved(PICTURE, "BMP"),
    "tiff": lambda: saved(PICTURE, "TIFF"),
    "palette": lambda: saved(PICTURE.quantize()),
    "cmyk": lambda: saved(PICTURE.convert("CMYK"), "JPEG", quality=100),
    "progressive": lambda: saved(PICTURE, "JPEG", quality=100, subsampling=0, progressive=True),
    "phone upright": lambda: turned(6, np.rot90(COLOUR), "JPEG"),
    "phone upside down": lambda: turned(3, np.rot90(COLOUR, 2), "WEBP"),
    "mirrored": lambda: turned(2, COLOUR[:, ::-1], "PNG"),
    "turned left": lambda: turned(8, np.rot90(COLOUR, -1), "PNG"),
    "opened": lambda: Image.open(io.BytesIO(turned(6, np.rot90(COLOUR), "JPEG"))),
    "animated gif": lambda: animated("GIF"),
    "animated webp": lambda: animated("WEBP"),
    "trailing bytes": lambda: saved(PICTURE) + b"\r\n",
    "array": lambda: COLOUR,
    "channels first": lambda: COLOUR.transpose(2, 0, 1),
    "fractions": lambda: COLOUR / 255,
    "wide integers": lambda: COLOUR.astype(np.int64),
}
GREYS = {
    "8 bits": lambda: saved(Image.fromarray(GREY)),
    "16 bits": lambda: saved(Image.fromarray(GREY.astype(np.uint16) * 257)),
    "16 bits in 32": lambda: saved(Image.fromarray(GREY.astype(np.int32) * 257), "TIFF"),
    "floats": lambda: saved(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"),
    "ink on glass": lambda: saved(Image.fromarray(np.stack([0 * GREY] * 3 + [255 - GREY], axis=2))),
    "grey with alpha": lambda: saved(Image.fromarray(np.stack([0 * GREY, 255 - GREY], axis=2))),
    "array": lambda: GREY,
}


@pytest.mark.parametrize("name", COLOURED)
def test_a_colour_image_is_read_as_it_looks(name):
    np.testing.assert_allclose(np.asarray(decode(COLOURED[name]()), int), COLOUR, atol=2)


@pytest.mark.parametrize("name", GREYS)
def test_a_grey_image_is_read_as_it_looks(name):
    np.testing.assert_array_equal(decode(GREYS[name]()), np.stack([GREY] * 3, axis=2))


def test_a_palettes_transparent_colour_is_white():
    picture = Image.new("P", (4, 4), 0)
    picture.putpalette([255, 0, 0])
    assert decode(saved(picture, "GIF", transparency=0)).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "none of the formats"),
        (b"<svg/>", "none of the formats"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "none of the formats"),
        (PNG[: len(PNG) // 2], "broken"),
        (saved(PICTURE, "JPEG")[:-40], "broken"),
        (png_header(8193, 8192), "8193 x 8192 pixels"),
        (png_header(2**26, 1), "a side may have at most"),
        (png_header(12000, 12000), "limit of 67108864 pixels"),
        (png_header(10**6, 10**6), "limit of 67108864 pixels"),
        (np.zeros((0, 5, 3)), "no pixels"),
        (np.zeros((5, 5, 5)), "shape"),
        (np.full((5, 5), np.nan), "from 0 to 255"),
        (COLOUR / 127 - 1, "from 0 to 255"),
        (7, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_the_cause(given, message):
    with pytest.raises(ValueError, match=message):
        decode(given)


def test_base64_is_read_as_programs_write_it():
    plain = base64.b64encode(PNG).decode()
    forms = [
        plain,
        base64.encodebytes(PNG).decode(),
        f" DATA:image/jpeg;charset=utf-8;BASE64,{plain}\n",
        "data:;base64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        "data:image/png;base64," + urllib.parse.quote(plain, safe=""),
        "data:image/png," + urllib.parse.quote(PNG),
    ]
    assert [MediaAccess().read(form) for form in forms] == [PNG] * len(forms)
    for bad, message in [("data:image/png;base64,a*b=", "base64"), ("data:image/png", "comma"), ("blob:1", "scheme")]:
        with pytest.raises(ValueError, match=message):
            MediaAccess().read(bad)


def test_only_files_within_the_folder_are_read(tmp_path):
    folder = tmp_path / "open"
    inside, outside = folder / "a b.png", tmp_path / "open-not" / "b.png"
    for file in (inside, outside):
        file.parent.mkdir()
        file.write_bytes(PNG)
    (folder / "link.png").symlink_to(outside)
    os.mkfifo(folder / "pipe.png")
    access = MediaAccess(folder=folder)
    assert access.read(inside.as_uri()) == access.read(str(inside)) == access.read(inside) == PNG
    for name in (outside.as_uri(), f"file://{folder}/%2e%2e/open-not/b.png", folder / "link.png", tmp_path / "no.png"):
        with pytest.raises(ValueError, match="outside allowed_local_media_path"):
            access.read(name)
    for name in ("pipe.png", "absent.png"):
        with pytest.raises(ValueError, match="no file"):
            access.read(folder / name)
    with pytest.raises(ValueError, match="without allowed_local_media_path"):
        MediaAccess().read(inside.as_uri())


def test_only_listed_hosts_are_contacted():
    with hosting() as listed, hosting() as other:
        access = MediaAccess((listed.host,))
        assert access.read(f"{listed.url}/redirect?/image") == PNG
        for url in (f"{other.url}/image", f"{listed.url}/redirect?{other.url}/image", f"http://a@{other.host}/image"):
            with pytest.raises(ValueError, match="not in allowed_media_domains"):
                access.read(url)
        assert not other.paths
        assert MediaAccess(("127.0.0.1",)).read(f"{other.url}/image") == PNG


def test_a_fetch_is_bounded(monkeypatch):
    monkeypatch.setattr(image_sources, "MAX_BYTES", 2000)
    causes = {"absent": "status 404", "loop": "redirects", "endless": "larger than the limit", "hang-up": "fetched"}
    with hosting() as host:
        access = MediaAccess((host.host,))
        for path, cause in causes.items():
            with pytest.raises(ValueError, match=cause):
                access.read(f"{host.url}/{path}")
        monkeypatch.setattr(image_sources, "FETCH_SECONDS", 0.3)
        for path in ("held", "trickle"):
            with pytest.raises(ValueError, match="did not answer"):
                access.read(f"{host.url}/{path}")
    with pytest.raises(ValueError, match="larger than the limit"):
        access.read(data_url(bytes(2001)))
