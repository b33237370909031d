"""Arrays on devices: where each one goes, and how its bytes get there and back.

`placement.py` decides, from `to=`, the template and the saved layout, and moves no data.
`layouts.py` turns shardings into the plain data that a checkpoint stores, and back. A save takes
shards to the host through `transfers.py`. A restore sends them up through `uploads.py`, or through
`transfers.py` if the host may not hold one whole. `donation.py` frees the template beforehand.
"""
