"""CoDraw games as one self-contained HTML page."""

import base64
import struct
from html import escape
from pathlib import Path

from torch import Tensor

from common.codraw.scenes import BOY, EXPRESSIONS, GIRL, HEIGHT, NAMES, VARIANTS, WIDTH, picture_name, placed
from common.errors import InputError

ClipArt = dict[str, bytes]  # PNG files by name. Without any, pieces are labelled shapes
Play = list[tuple[str, Tensor, float]]  # each message, the canvas after it, and that canvas's similarity

_SCALES = (1, 0.7, 0.49)  # by depth
_SUN = NAMES.index("sun")
_LAST_IN_SKY = NAMES.index("airplane")
_POSES = ("arms out", "arms up", "kicking", "running", "cross-legged", "legs out", "waving")
_FACES = ("angry", "laughing", "smiling", "sad", "surprised")
_SKY = f'<path d="M0 0H{WIDTH}V{HEIGHT}H0Z" fill="#cdeafe"/>'
_GRASS = f'<path d="M0 160H{WIDTH}V{HEIGHT}H0Z" fill="#b5dc8f"/>'
_LEGEND = "<p>A shape's size shows the piece's. It points left if the piece is mirrored.</p>"
_STYLE = """body{font:15px system-ui,sans-serif;margin:24px}section{border-top:1px solid #bbb;margin-top:24px}
div{display:flex;flex-wrap:wrap;gap:12px}figure{margin:0;width:250px;overflow-wrap:anywhere}
figure svg{display:block;width:100%}small{color:#555}text{text-anchor:middle;dominant-baseline:middle}"""


def load_clip_art(folder: str | None) -> ClipArt:
    if folder is None:
        return {}
    art = {}
    for piece, subtype in VARIANTS:
        name = picture_name(piece, subtype)
        try:
            png = Path(folder, name).read_bytes()
        except OSError as error:
            raise InputError(f"--clip-art {folder}: cannot read {name}. Name CoDraw's Pngs folder") from error
        if len(png) < 24 or not png.startswith(b"\x89PNG"):
            raise InputError(f"--clip-art {folder}: {name} is not a PNG file")
        art[name] = png
    return art


def _image(name: str, png: bytes) -> str:
    """The picture, centred on the origin, for `<use>` elements to refer to."""
    width, height = struct.unpack(">II", png[16:24])  # from the PNG's header
    box = f'x="{-width / 2}" y="{-height / 2}" width="{width}" height="{height}"'
    data = base64.b64encode(png).decode()
    return f'<image id="{name}" {box} href="data:image/png;base64,{data}"/>'


def _label_lines(piece: int, subtype: int) -> list[str]:
    if piece not in (BOY, GIRL):
        return [NAMES[piece]]
    pose, expression = divmod(subtype, EXPRESSIONS)
    return [f"{_FACES[expression]} {NAMES[piece]}", _POSES[pose]]


def _piece(art: ClipArt, piece: int, x: int, y: int, depth: int, flip: int, subtype: int) -> str:
    lines = _label_lines(piece, subtype)
    label = ""
    if art:
        body = f'<use href="#{picture_name(piece, subtype)}"/>'
    else:
        colour = f"hsl({piece * 47 % 360} 75% 78%)"
        body = f'<path d="M-60-36H40L68 0 40 36H-60Z" fill="{colour}" stroke="#333" opacity=".85"/>'
        top = -11 * (len(lines) - 1)
        for number, line in enumerate(lines):
            label += f'<text y="{top + 22 * number}" font-size="21">{line}</text>'

    # The body is scaled and perhaps mirrored. Its label is not.
    scale = _SCALES[depth]
    scale_x = -scale if flip else scale
    scaled = f'<g transform="scale({scale_x} {scale})">{body}</g>'
    return f'<g transform="translate({x} {y})"><title>{", ".join(lines)}</title>{scaled}{label}</g>'


def _painting_order(fields: list[int]) -> tuple[bool, bool, int, int]:
    """From back to front: the sun, the rest of the sky, and then all else. Within each, the smallest come first."""
    piece, _, _, depth, _, _ = fields
    return piece != _SUN, piece > _LAST_IN_SKY, -depth, piece


def _figure(art: ClipArt, scene: Tensor, caption: str, note: str = "") -> str:
    back_to_front = sorted(placed(scene), key=_painting_order)
    pieces = "".join(_piece(art, *fields) for fields in back_to_front)
    svg = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}">{_SKY}{_GRASS}{pieces}</svg>'
    return f"<figure>{svg}<figcaption>{escape(caption)} <small>{note}</small></figcaption></figure>"


def _play(art: ClipArt, title: str, play: Play) -> str:
    figures = "".join(_figure(art, canvas, message, f"{score:.2f}") for message, canvas, score in play)
    _, _, final_score = play[-1]
    return f"<h3>{escape(title)}: similarity {final_score:.2f}</h3><div>{figures}</div>"


def scene_page(games: list[tuple[str, Tensor, dict[str, Play]]], art: ClipArt) -> str:
    """A game is its name, its target, and its plays by title."""
    parts = ["" if art else _LEGEND]
    for name, target, plays in games:
        parts.append(f"<section><h2>{escape(name)}</h2>{_figure(art, target, 'The target')}")
        parts += [_play(art, title, play) for title, play in plays.items()]
        parts.append("</section>")
    body = "\n".join(parts)

    used = [name for name in art if f'<use href="#{name}"' in body]
    images = "".join(_image(name, art[name]) for name in used)
    head = f'<!doctype html><meta charset="utf-8"><title>CoDraw games</title><style>{_STYLE}</style>'
    return f'{head}\n<svg width="0" height="0"><defs>{images}</defs></svg>\n{body}\n'
