"""The `plot` command.

`command.py` chooses the weights or curves to draw, and reads them. `tiles.py` guesses from an
array's shape how it is best shown as an image. `figures.py` draws the result, and is the only
module that imports matplotlib, which is optional.
"""
