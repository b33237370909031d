"""How programs arrange checkpoints in a folder, whatever the format of each.

`hub_folders.py` chooses the file that is a Hugging Face folder's model, and `weight_index.py` joins
a model that is split over several. `step_names.py` tells which names are those of training steps,
and `step_folders.py` opens the newest in a folder that no manager keeps.
"""
