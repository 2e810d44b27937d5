"""CoDraw games as one self-contained HTML page."""

import base64
import struct
from html import escape
from pathlib import Path

from torch import Tensor

from common.codraw.scenes import BOY, EXPRESSIONS, GIRL, HEIGHT, NAMES, PIECES, SUBTYPES, WIDTH, picture_name, placed
from common.errors import InputError

ClipArt = dict[str, bytes]  # PNG files by name. Without any, pieces are labelled shapes
Play = list[tuple[str, Tensor, float]]  # each message, the canvas after it, and that canvas's similarity
_SCALES, _SUN, _LAST_IN_SKY = (1, 0.7, 0.49), NAMES.index("sun"), NAMES.index("airplane")
_POSES = ("arms out", "arms up", "kicking", "running", "cross-legged", "legs out", "waving")
_FACES = ("angry", "laughing", "smiling", "sad", "surprised")
_STYLE = """body{font:15px system-ui,sans-serif;margin:24px}section{border-top:1px solid #bbb;margin-top:24px}
div{display:flex;flex-wrap:wrap;gap:12px}figure{margin:0;width:250px;overflow-wrap:anywhere}
figure svg{display:block;width:100%}small{color:#555}text{text-anchor:middle;dominant-baseline:middle}"""


def load_clip_art(folder: str | None) -> ClipArt:
    if folder is None:
        return {}
    art = {}
    for piece in range(PIECES):
        for name in (picture_name(piece, subtype) for subtype in range(SUBTYPES if piece in (BOY, GIRL) else 1)):
            try:
                art[name] = Path(folder, name).read_bytes()
            except OSError as error:
                raise InputError(f"--clip-art {folder}: cannot read {name}. Name CoDraw's Pngs folder") from error
            if len(art[name]) < 24 or not art[name].startswith(b"\x89PNG"):
                raise InputError(f"--clip-art {folder}: {name} is not a PNG file")
    return art


def _image(name: str, png: bytes) -> str:
    width, height = struct.unpack(">II", png[16:24])
    box = f'x="{-width / 2}" y="{-height / 2}" width="{width}" height="{height}"'
    return f'<image id="{name}" {box} href="data:image/png;base64,{base64.b64encode(png).decode()}"/>'


def _piece(art: ClipArt, piece: int, x: int, y: int, depth: int, flip: int, subtype: int) -> str:
    lines = [NAMES[piece]]
    if piece in (BOY, GIRL):
        lines = [f"{_FACES[subtype % EXPRESSIONS]} {NAMES[piece]}", _POSES[subtype // EXPRESSIONS]]
    body = f'<path d="M-60-36H40L68 0 40 36H-60Z" fill="hsl({piece * 47 % 360} 75% 78%)" stroke="#333" opacity=".85"/>'
    labels = "".join(
        f'<text y="{22 * n - 11 * (len(lines) - 1)}" font-size="21">{s}</text>' for n, s in enumerate(lines)
    )
    if art:
        body, labels = f'<use href="#{picture_name(piece, subtype)}"/>', ""
    scaled = f'<g transform="scale({_SCALES[depth] * (1 - 2 * flip)} {_SCALES[depth]})">{body}</g>'
    return f'<g transform="translate({x} {y})"><title>{", ".join(lines)}</title>{scaled}{labels}</g>'


def _figure(art: ClipArt, scene: Tensor, caption: str, note: str = "") -> str:
    back_to_front = sorted(placed(scene), key=lambda p: (p[0] != _SUN, p[0] > _LAST_IN_SKY, -p[3], p[0]))
    ground = f'<path d="M0 0H{WIDTH}V{HEIGHT}H0Z" fill="#cdeafe"/><path d="M0 160H{WIDTH}V{HEIGHT}H0Z" fill="#b5dc8f"/>'
    svg = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}">{ground}{"".join(_piece(art, *p) for p in back_to_front)}</svg>'
    return f"<figure>{svg}<figcaption>{escape(caption)} <small>{note}</small></figcaption></figure>"


def scene_page(games: list[tuple[str, Tensor, dict[str, Play]]], art: ClipArt) -> str:
    """A game is its name, its target, and its plays by title."""
    parts = ["" if art else "<p>A shape's size shows the piece's. It points left if the piece is mirrored.</p>"]
    for name, target, plays in games:
        parts.append(f"<section><h2>{escape(name)}</h2>{_figure(art, target, 'The target')}")
        for title, play in plays.items():
            figures = (_figure(art, canvas, message, f"{score:.2f}") for message, canvas, score in play)
            parts.append(f"<h3>{escape(title)}: similarity {play[-1][2]:.2f}</h3><div>{''.join(figures)}</div>")
        parts.append("</section>")
    body = "\n".join(parts)
    images = "".join(_image(name, png) for name, png in art.items() if f'<use href="#{name}"' in body)
    head = f'<!doctype html><meta charset="utf-8"><title>CoDraw games</title><style>{_STYLE}</style>'
    return f'{head}\n<svg width="0" height="0"><defs>{images}</defs></svg>\n{body}\n'
