"""CoDraw games as one self-contained HTML page."""

import base64
import struct
from html import escape
from pathlib import Path

import torch
from torch import Tensor

from common.codraw.drawer import Drawer
from common.codraw.scenes import (
    HEIGHT,
    NAMES,
    VARIANTS,
    WIDTH,
    picture_name,
    piece_name,
    placed_pieces,
    scene_similarity,
)
from common.data.batches import Example
from common.errors import InputError

ClipArt = dict[str, bytes]  # PNG files by name. If it is empty, pieces are drawn as labelled shapes

_GAMES_SHOWN = 8
_SCALES = (1, 0.7, 0.49)  # by depth
_SUN = NAMES.index("sun")
_LAST_IN_SKY = NAMES.index("airplane")
_SKY = f'<path d="M0 0H{WIDTH}V{HEIGHT}H0Z" fill="#cdeafe"/>'
_GRASS = f'<path d="M0 160H{WIDTH}V{HEIGHT}H0Z" fill="#b5dc8f"/>'
_LEGEND = "<p>Each shape is a piece, at the piece's size. A shape that points left is a mirrored piece.</p>"
_STYLE = """body{font:15px system-ui,sans-serif;margin:24px}section{border-top:1px solid #bbb;margin-top:24px}
div{display:flex;flex-wrap:wrap;gap:12px}figure{margin:0;width:250px;overflow-wrap:anywhere}
figure svg{display:block;width:100%}small{color:#555}text{text-anchor:middle;dominant-baseline:middle}"""


def load_clip_art(folder: str | None) -> ClipArt:
    if not folder:
        return {}
    art = {}
    for variant in VARIANTS:
        name = picture_name(*variant)
        file = Path(folder, name)
        png = file.read_bytes() if file.is_file() else b""
        if len(png) < 24 or not png.startswith(b"\x89PNG"):
            raise InputError(f"--clip-art {folder}: {name} is missing, or is not a PNG file")
        art[name] = png
    return art


def _image(name: str, png: bytes) -> str:
    """The picture, centred on the origin, for `<use>` elements to refer to."""
    width, height = struct.unpack(">II", png[16:24])  # from the PNG's header
    box = f'x="{-width / 2}" y="{-height / 2}" width="{width}" height="{height}"'
    return f'<image id="{name}" {box} href="data:image/png;base64,{base64.b64encode(png).decode()}"/>'


def _piece(
    art: ClipArt,
    piece: int,
    x: int,
    y: int,
    depth: int,
    flip: int,
    subtype: int,
) -> str:
    """One piece as SVG. The picture or shape is scaled and mirrored, while its label stays readable."""
    name = piece_name(piece, subtype)
    body = f'<use href="#{picture_name(piece, subtype)}"/>'
    label = ""
    if not art:
        body = f'<path d="M-60-36H40L68 0 40 36H-60Z" fill="hsl({piece * 47 % 360} 75% 78%)" stroke="#333"/>'
        for n, line in enumerate(name.split(", ")):
            label += f'<text y="{22 * n}" font-size="21">{line}</text>'
    scale = _SCALES[depth]
    scaled = f'<g transform="scale({-scale if flip else scale} {scale})">{body}</g>'
    return f'<g transform="translate({x} {y})"><title>{name}</title>{scaled}{label}</g>'


def _layer(fields: list[int]) -> tuple[bool, bool, int]:
    """The sort key for drawing from back to front: the sun, other sky pieces, then the rest, each smallest first."""
    piece, _, _, depth, *_ = fields
    return piece != _SUN, piece > _LAST_IN_SKY, -depth


def _figure(art: ClipArt, scene: Tensor, caption: str, note: str = "") -> str:
    pieces = ""
    for fields in sorted(placed_pieces(scene), key=_layer):
        pieces += _piece(art, *fields)
    svg = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}">{_SKY}{_GRASS}{pieces}</svg>'
    return f"<figure>{svg}<figcaption>{escape(caption)} <small>{note}</small></figcaption></figure>"


def games_page(games: list[Example], plays: dict[str, list[Example]], drawer: Drawer, art: ClipArt) -> str:
    """The first games, drawn message by message. `plays` maps a heading, such as "After RL", to its predictions."""
    body = "" if art else _LEGEND
    for n, game in enumerate(games[:_GAMES_SHOWN]):
        target = torch.from_numpy(game["target"])
        body += f"<section><h2>{escape(str(game['id']))}</h2>{_figure(art, target, 'The target')}\n"
        for title, predictions in plays.items():
            if n >= len(predictions):
                continue
            messages = predictions[n]["text"].split("\n")
            canvases = drawer.play([messages])[0, 1:].cpu()
            scores = scene_similarity(canvases, target[None])
            body += f"<h3>{title}: similarity {scores[-1]:.2f}</h3><div>"
            for canvas, message, score in zip(canvases, messages, scores, strict=True):
                body += _figure(art, canvas, message, f"{score:.2f}")
            body += "</div>\n"
        body += "</section>\n"

    # Each picture that is used is embedded once.
    images = "".join(_image(name, art[name]) for name in art if f'<use href="#{name}"' in body)
    head = f'<!doctype html><meta charset="utf-8"><title>CoDraw games</title><style>{_STYLE}</style>'
    return f'{head}\n<svg width="0" height="0"><defs>{images}</defs></svg>\n{body}'
