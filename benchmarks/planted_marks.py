"""Marks to plant in images: each is drawn at a random place, and most at a random angle or in a random form."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

CANVAS = 512
WHITE, BLACK = (250, 250, 250, 255), (15, 15, 15, 255)


def place(rng, margin):
    return rng.uniform(margin, 1 - margin, 2) * CANVAS


def turned(rng, points, margin):
    """Points around the origin, in units of the image's side, at a random place and angle."""
    angle = rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return [tuple(point) for point in np.array(points) @ rotation * CANVAS + place(rng, margin)]


def text(draw, rng, word, height):
    font = ImageFont.load_default(height * CANVAS)
    draw.text(tuple(place(rng, 0.15)), word, WHITE, font, "mm", stroke_width=round(0.008 * CANVAS))


def letter(draw, rng):
    text(draw, rng, "R", 0.2)


def words(draw, rng):
    text(draw, rng, rng.choice(["AP", "L", "SUP"]), 0.14)


def tube(draw, rng):
    along = np.linspace(-0.3, 0.3, 30)
    curve = np.column_stack([along, rng.uniform(-1.5, 1.5) * along**2 + rng.uniform(-3, 3) * along**3])
    draw.line(turned(rng, curve, 0.3), WHITE, round(0.022 * CANVAS), joint="curve")


def ruler(draw, rng):
    ticks = [(x, y) for x in np.linspace(-0.2, 0.2, 7) for y in (-0.04, 0.01)]
    points = turned(rng, [(-0.24, -0.04), (0.24, -0.04), (0.24, 0.04), (-0.24, 0.04), *ticks], 0.25)
    draw.polygon(points[:4], (235, 235, 225, 255))
    for ends in zip(points[4::2], points[5::2], strict=True):
        draw.line(ends, BLACK, round(0.014 * CANVAS))


def sticker(draw, rng):
    draw.circle(tuple(place(rng, 0.15)), rng.uniform(0.04, 0.055) * CANVAS, (40, 90, 220, 255))


def arrow(draw, rng):
    outline = [(-0.1, -0.012), (0.03, -0.012), (0.03, -0.04), (0.1, 0), (0.03, 0.04), (0.03, 0.012), (-0.1, 0.012)]
    draw.polygon(turned(rng, outline, 0.15), BLACK)


def electrodes(draw, rng):
    for _ in range(rng.integers(1, 4)):
        draw.circle(tuple(place(rng, 0.15)), 0.045 * CANVAS, outline=(255, 255, 255, 190), width=round(0.018 * CANVAS))


def ink(draw, rng):
    along = np.linspace(0, rng.uniform(3, 5), 30)
    arc = 0.09 * np.column_stack([np.cos(along), np.sin(along)])
    draw.line(turned(rng, arc, 0.2), (130, 30, 150, 200), round(0.025 * CANVAS), joint="curve")


MARKS = {mark.__name__: mark for mark in (letter, words, tube, ruler, sticker, arrow, electrodes, ink)}
COLOURED = ("sticker", "ink")


def plant(images, name, rng):
    """uint8 images [N, H, W, C] with the mark, and its opacity [N, H, W]."""
    count, height, width, channels = images.shape
    layers = np.zeros((count, height, width, 4), np.float32)
    for layer in layers:
        canvas = Image.new("RGBA", (CANVAS, CANVAS))
        MARKS[name](ImageDraw.Draw(canvas), rng)
        layer[:] = canvas.resize((width, height), Image.Resampling.BOX)
    opacity, colour = layers[..., 3:] / 255, layers[..., :3]
    colour = colour if channels == 3 else colour.mean(3, keepdims=True)
    return (images + opacity * (colour - images)).round().astype(np.uint8), opacity[..., 0]
