"""The code behind `certify_jamming.py` and `rome_figures.py`."""
