"""An image as every process knows it: its size, a hash of its file, and where that file's bytes lie."""

import base64
import binascii
import hashlib
import io
import socket
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 128 * 2**20
MAX_ROW_IMAGES = 256
MAX_ROW_PIXELS = 400_000_000
THUMBNAIL_EDGE = 256

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION_TAG = 0x0112
_SIDEWAYS = (5, 6, 7, 8)


class BadImage(Exception):
    """Why an image cannot be used. Whoever knows where it came from says that too."""


class FileSpan(NamedTuple):
    """Bytes on the disk of the host that read the data."""

    host: str
    path: str
    offset: int
    size: int

    def read_here(self) -> bytes:
        with Path(self.path).open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


# How this process reads another host's disk, if it can. A Ray actor sets it as it starts.
REMOTE_READERS: list[Callable[[FileSpan], bytes]] = []


@dataclass(frozen=True)
class ImageFile:
    """It is small unless it holds its own bytes, as one from a tool or a client does."""

    digest: str  # of the file's bytes
    width: int  # once it is turned as its EXIF data says
    height: int
    content: bytes | FileSpan = field(compare=False, repr=False)
    thumbnail: bytes | FileSpan = field(compare=False, repr=False)  # a JPEG

    def read_bytes(self) -> bytes:
        """Raises BadImage if they are gone, or have changed."""
        if isinstance(self.content, bytes):
            return self.content
        content = _read_span(self.content)
        if _digest_of(content) != self.digest:
            raise BadImage(f"{self.content.path} has changed since the data was read")
        return content

    def read_thumbnail(self) -> bytes:
        return self.thumbnail if isinstance(self.thumbnail, bytes) else _read_span(self.thumbnail)

    def open(self) -> Any:
        """As an upright PIL image. One that needs no turning is decoded only when its pixels are asked for."""
        from PIL import Image, ImageOps

        content = self.read_bytes()
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        # Pillow decodes a PNG to look for EXIF data behind its pixels.
        if image.format != "PNG" or any(key in content for key in (b"eXIf", b"Raw profile", b"Orientation")):
            ImageOps.exif_transpose(image, in_place=True)
        return image

    def data_url(self) -> str:
        """Of a PNG or a JPEG that is upright, as not every server reads other types or EXIF data."""
        from PIL import Image

        content = self.read_bytes()
        stored = Image.open(io.BytesIO(content), formats=_FORMATS)
        kind = stored.format
        if kind not in ("PNG", "JPEG") or stored.getexif().get(_ORIENTATION_TAG, 1) != 1:
            content = _as_png(self.open())
            kind = "PNG"
        return f"data:image/{kind.lower()};base64,{base64.b64encode(content).decode()}"

    def within_reach(self) -> "ImageFile":
        """The same image for a process of this host that cannot ask another."""
        if isinstance(self.content, FileSpan) and self.content.host != socket.gethostname():
            return replace(self, content=self.read_bytes())
        return self


def check_image(content: bytes) -> ImageFile:
    """Raises BadImage unless these bytes are a whole image within the limits. Its size is judged before its pixels."""
    from PIL import Image, ImageOps

    if len(content) > MAX_IMAGE_BYTES:
        raise BadImage(f"it has {len(content):,} bytes, over the limit of {MAX_IMAGE_BYTES:,}")
    too_large = f"over the limit of {MAX_IMAGE_PIXELS:,} pixels"
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    try:
        image: Any = Image.open(io.BytesIO(content), formats=_FORMATS)
        width, height = image.size
        if width * height > MAX_IMAGE_PIXELS:
            raise BadImage(f"it is {width:,} x {height:,}, {too_large}")
        # A JPEG is then read to its end, but decoded at a fraction of its size.
        image.draft("RGB", (THUMBNAIL_EDGE, THUMBNAIL_EDGE))
        image.load()
        if image.format == "TIFF":  # Pillow has turned it already
            width, height = image.size
        elif image.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS:
            width, height = height, width
        ImageOps.exif_transpose(image, in_place=True)
        thumbnail = _as_thumbnail(image)
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"it is {too_large}") from None
    except Image.UnidentifiedImageError:
        raise BadImage(f"it is not an image of one of the types {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise BadImage(f"it is damaged ({error})") from None
    return ImageFile(_digest_of(content), width, height, content, thumbnail)


def is_pil_image(value: Any) -> bool:
    return any(kind.__name__ == "Image" and kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def inline_image(value: Any) -> ImageFile:
    """From a PIL image, a file's bytes, a data URL or base64. It reads no path, and fetches no address."""
    if isinstance(value, ImageFile):
        return value
    if is_pil_image(value):
        from PIL import ImageOps

        if value.width * value.height > MAX_IMAGE_PIXELS:
            raise BadImage(f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels")
        try:
            return check_image(_as_png(ImageOps.exif_transpose(value)))
        except (OSError, ValueError, SystemError) as error:
            raise BadImage(f"it is damaged ({error})") from None
    if isinstance(value, bytes | bytearray):
        return check_image(bytes(value))
    if not isinstance(value, str) or not is_inline_text(value):
        raise BadImage(
            f"it is {value!r:.60}, and not the image itself. Give a data URL, as data:image/png;base64,…"
        )
    encoded = value.partition(",")[2] if value[:5].lower() == "data:" else value
    try:
        # Extra padding is harmless, and some encoders leave it out.
        return check_image(base64.urlsafe_b64decode(encoded + "=="))
    except (binascii.Error, ValueError) as error:
        raise BadImage(f"its base64 cannot be read ({error})") from None


def is_inline_text(text: str) -> bool:
    """Whether it is a data URL, or starts as a PNG, a JPEG, a WebP or a GIF does in base64."""
    return text[:5].lower() == "data:" or text.startswith(("iVBORw0KGgo", "/9j/", "UklGR", "R0lGOD"))


class ImageAllowance:
    """Counts the images of one row or request against their limits."""

    def __init__(self) -> None:
        self._images = 0
        self._pixels = 0

    def expect(self, count: int) -> None:
        if self._images + count > MAX_ROW_IMAGES:
            raise BadImage(f"there are more images than the limit of {MAX_ROW_IMAGES}")

    def admit(self, image: ImageFile) -> ImageFile:
        self.expect(1)
        self._images += 1
        self._pixels += image.width * image.height
        if self._pixels > MAX_ROW_PIXELS:
            raise BadImage(f"the images together are over the limit of {MAX_ROW_PIXELS:,} pixels")
        return image


def map_images(value: Any, change: Callable[[ImageFile], Any]) -> Any:
    """A copy of nested lists and dicts with each image changed. Those without any image are not copied."""
    if isinstance(value, ImageFile):
        return change(value)
    if isinstance(value, list):
        items = [map_images(item, change) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if isinstance(value, dict):
        fields = {key: map_images(item, change) for key, item in value.items()}
        return value if all(fields[key] is old for key, old in value.items()) else fields
    return value


def _digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read_span(span: FileSpan) -> bytes:
    try:
        return span.read_here()
    except OSError as error:
        if not REMOTE_READERS:
            raise BadImage(f"{span.path} cannot be read: {error.strerror}") from None
    return REMOTE_READERS[0](span)


def _as_png(image: Any) -> bytes:
    if image.mode not in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, exif=b"")
    return file.getvalue()


def _as_thumbnail(image: Any) -> bytes:
    from PIL import Image

    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    # Pillow's own `thumbnail` can round the short side of a thin image to nothing.
    scale = min(1, THUMBNAIL_EDGE / max(image.size))
    size = tuple(max(1, round(side * scale)) for side in image.size)
    image = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2.0)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    file = io.BytesIO()
    image.save(file, "JPEG", quality=70)
    return file.getvalue()
